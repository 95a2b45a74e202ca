"""How long a context is, and how many nodes the cache holds."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch

from logprobe.contract import LoadError
from logprobe.engine_local.tree import HOST_BYTES_PER_SLOT

_log = logging.getLogger("logprobe.engine")

_CPU_CACHE_GB = 4.0
_GPU_SHARE = 0.8
_MOST_SLOTS = 2**21
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True)
class Room:
    context_length: int
    slots: int


@dataclass(frozen=True)
class Budget:
    """`firm` says that the user chose `context_length`, so it must not be shortened."""

    context_length: int
    firm: bool
    cache_bytes: int

    def room(self, bytes_per_slot: int) -> Room:
        bytes_per_slot += HOST_BYTES_PER_SLOT
        slots = min(self.cache_bytes // bytes_per_slot, max(_MOST_SLOTS, self.context_length))
        if slots >= self.context_length:
            return Room(self.context_length, slots)
        needed = f"{self.context_length * bytes_per_slot / 2**30:.3g} GB"
        if self.firm or slots < 2:
            raise LoadError(
                f"A context of {self.context_length} tokens needs a cache of {needed}: "
                "raise --cache-gb or lower --max-model-len."
            )
        _log.warning(
            "The context is cut to %d tokens; all of it needs --cache-gb %s.", slots, needed
        )
        return Room(slots, slots)


def plan_budget(model: Any, max_model_len: int | None, cache_gb: float | None) -> Budget:
    limit = _longest_context(model.config.get_text_config())
    if max_model_len is not None and limit is not None and max_model_len > limit:
        raise LoadError(f"--max-model-len is {max_model_len}, but this model allows only {limit}.")
    if cache_gb is None and model.device.type == "cuda":
        cache_bytes = _GPU_SHARE * torch.cuda.mem_get_info(model.device)[0]
    else:
        cache_bytes = (_CPU_CACHE_GB if cache_gb is None else cache_gb) * 2**30
    context = max_model_len or limit or _UNSTATED_CONTEXT
    return Budget(context, max_model_len is not None, int(cache_bytes))


def _longest_context(config: Any) -> int | None:
    """The most tokens for which a position's row does not depend on what follows it.

    Dynamic RoPE starts to rescale every position past `max_position_embeddings`, and LongRoPE
    past the length that the model was first trained on.
    """
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
    limits = [getattr(config, name, None) for name in names]
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if kind.get("rope_type") == "longrope":
            limits.append(kind.get("original_max_position_embeddings"))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)
