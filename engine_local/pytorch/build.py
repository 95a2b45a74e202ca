"""Chooses the fastest runner that gives a model's own numbers."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from logprobe.contract import LoadError
from logprobe.contract.rows import Floats
from logprobe.engine_local.native.decoder import NativeRunner
from logprobe.engine_local.probe import UnfitError, misfit, row_errors
from logprobe.engine_local.pytorch.llama_weights import is_llama, read_llama
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.pytorch.plain_runner import PlainRunner
from logprobe.engine_local.pytorch.sizing import plan_budget
from logprobe.engine_local.pytorch.tree_runner import TreeRunner, _survey
from logprobe.engine_local.runner import Runner

_log = logging.getLogger("logprobe.engine")


@torch.inference_mode()
def build_runner(
    model: Any, *, max_model_len: int | None = None, cache_gb: float | None = None
) -> Runner:
    """A checked runner for a transformers causal model, which it takes over. Raises `LoadError`."""
    model.eval()
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the fused kernel drops the cap without a word
    own_attention = model.config._attn_implementation
    network = Network(model)
    budget = plan_budget(model, max_model_len, cache_gb)

    @functools.cache
    def reference(ids: tuple[int, ...]) -> Floats:
        with _attention(model, own_attention):
            batch = torch.tensor([ids], device=model.device)
            logits = model(input_ids=batch, use_cache=False).logits[0]
        return np.asarray(logits.float().log_softmax(dim=-1).cpu())

    def native() -> Runner:
        with _attention(model, "logprobe_tree"):
            windows = [shape.window for shape in _survey(network, budget.context_length)]
        weights = read_llama(model, windows, budget.context_length, lambda t: t.detach().numpy())
        return NativeRunner(weights, budget, torch.get_num_threads())

    candidates: dict[str, Callable[[], Runner]] = {}
    if is_llama(model) and (model.device.type, model.dtype) == ("cpu", torch.float32):
        candidates["The CPU kernels"] = native
    candidates |= {
        "The prefix tree": lambda: TreeRunner(network, budget),
        "The model's own cache": lambda: PlainRunner(network, budget, keep_state=True),
        "A plain forward": lambda: PlainRunner(network, budget, keep_state=False),
    }
    for name, make in candidates.items():
        try:
            runner = make()
            require_close(row_errors(runner, reference), model.dtype)
            return runner
        except LoadError:
            raise
        except Exception as error:
            reason = (
                str(error) if type(error).__name__ == "UnfitError" else f"it fails with {error!r}"
            )
            _log.warning("%s cannot serve %s: %s.", name, type(model).__name__, reason)
        _switch(model, own_attention)
    raise LoadError(f"{type(model).__name__} does not score as a causal language model: {reason}.")


def require_close(errors: Floats, dtype: torch.dtype) -> None:
    if (error := misfit(errors, exact=dtype == torch.float32)) is not None:
        raise UnfitError(f"its scores were off by {error:.2g}")


@contextmanager
def _attention(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    _switch(model, name)
    try:
        yield
    finally:
        _switch(model, before)


def _switch(model: Any, name: str) -> None:
    if model.config._attn_implementation != name:
        model.set_attn_implementation(name)
