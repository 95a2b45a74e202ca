"""Chooses the fastest runner that gives a model's own numbers."""

from __future__ import annotations

import functools
import gc
import logging
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
import torch

from logprobe.contract import LoadError
from logprobe.contract.rows import Floats
from logprobe.engine_local.budget import Budget
from logprobe.engine_local.native.decoder import NativeRunner
from logprobe.engine_local.probe import UnfitError, misfit, row_errors
from logprobe.engine_local.pytorch.llama_weights import is_llama, read_llama
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.pytorch.plain_runner import PlainRunner
from logprobe.engine_local.pytorch.sizing import plan_budget
from logprobe.engine_local.pytorch.tree_runner import (
    TreeRunner,
    layer_windows,
    text_attention,
    using_attention,
)
from logprobe.engine_local.runner import Runner

_log = logging.getLogger("logprobe.engine")

_R = TypeVar("_R", bound=Runner)


@torch.inference_mode()
def build_runner(
    model: Any, *, max_model_len: int | None = None, cache_gb: float | None = None
) -> Runner:
    """A checked runner for a transformers causal model, which it takes over. Raises `LoadError`."""
    trial = Trial(model)
    network, budget = Network(model), plan_budget(model, max_model_len, cache_gb)
    candidates: dict[str, Callable[[], Runner]] = {}
    if is_llama(model) and model.device.type == "cuda":
        candidates["The GPU kernels"] = lambda: gpu_runner(network, budget)
    elif is_llama(model) and model.dtype == torch.float32:
        candidates["The CPU kernels"] = lambda: cpu_runner(network, budget)
    candidates |= {
        "The prefix tree": lambda: TreeRunner(network, budget),
        "The model's own cache": lambda: PlainRunner(network, budget, keep_state=True),
        "A plain forward": lambda: PlainRunner(network, budget, keep_state=False),
    }
    if runner := trial.first_that_fits(candidates):
        return runner
    raise LoadError(
        f"{type(model).__name__} does not score as a causal language model: {trial.reason}."
    )


def cpu_runner(network: Network, budget: Budget) -> Runner:
    """Unchecked."""
    length = budget.context_length
    weights = read_llama(
        network.model, layer_windows(network, length), length, lambda t: t.detach().numpy()
    )
    return NativeRunner(weights, budget, torch.get_num_threads())


def gpu_runner(network: Network, budget: Budget) -> Runner:
    """Checked kernel by kernel, but not as a whole."""
    if find_spec("triton") is None:
        raise UnfitError("triton is not installed")
    from logprobe.engine_local.gpu.decoder import GpuRunner

    length = budget.context_length
    weights = read_llama(network.model, layer_windows(network, length), length, lambda t: t)
    return GpuRunner(network, weights, budget)


class Trial:
    """Holds runners to the plain forward of one model."""

    def __init__(self, model: Any) -> None:
        self._model = model.eval()
        config = model.config.get_text_config()
        if getattr(config, "attn_logit_softcapping", None):
            text_attention(model, "eager")  # the fused kernel drops the cap without a word
        self._own_attention = config._attn_implementation
        self.reason = ""
        """Why the last runner was turned down."""

    def logprobs(self, rows: slice = slice(None), **inputs: torch.Tensor) -> Floats:
        """Some rows of a plain forward."""
        with using_attention(self._model, self._own_attention):
            logits = self._model(**inputs, use_cache=False).logits[0, rows]
        return np.asarray(logits.float().log_softmax(dim=-1).cpu())

    def first_that_fits(
        self, candidates: Mapping[str, Callable[[], _R]], *more: Callable[[_R], Floats]
    ) -> _R | None:
        """Tries each on text, and on `more` ways to find its errors. Logs why one fails."""
        model = self._model

        @functools.cache
        def reference(ids: tuple[int, ...]) -> Floats:
            return self.logprobs(input_ids=torch.tensor([ids], device=model.device))

        def checked(runner: _R) -> _R:
            _require_close(row_errors(runner, reference), model.dtype)
            for find in more:
                _require_close([find(runner)], model.dtype)
            return runner

        for name, make in candidates.items():
            try:
                return checked(make())
            except LoadError:
                raise
            except Exception as error:
                unfit = isinstance(error, UnfitError)
                self.reason = str(error) if unfit else f"it fails with {error!r}"
                _log.warning("%s cannot serve %s: %s.", name, type(model).__name__, self.reason)
            text_attention(model, self._own_attention)
            gc.collect()  # the next candidate needs the memory of this one's cache
            torch.cuda.empty_cache()
        return None


def _require_close(errors: list[Floats], dtype: torch.dtype) -> None:
    if (error := misfit(errors, exact=dtype == torch.float32)) is not None:
        raise UnfitError(f"its scores were off by {error:.2g}")
