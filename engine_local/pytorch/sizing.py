"""How long a transformers model's context is, and how much memory its cache may take."""

from __future__ import annotations

from typing import Any

import torch

from logprobe.engine_local.budget import Budget

_GPU_SHARE = 0.8


def plan_budget(model: Any, max_model_len: int | None, cache_gb: float | None) -> Budget:
    if cache_gb is None and model.device.type == "cuda":
        cache_gb = _GPU_SHARE * torch.cuda.mem_get_info(model.device)[0] / 2**30
    return Budget.plan(_longest_context(model.config.get_text_config()), max_model_len, cache_gb)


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
