"""Chooses the fastest runner that gives a model's own numbers."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from logprobe.contract import LoadError
from logprobe.engine_local.budget import Budget
from logprobe.engine_local.fallback import first_that_serves
from logprobe.engine_local.native.decoder import NativeRunner
from logprobe.engine_local.probe import UnfitError
from logprobe.engine_local.pytorch.llama_weights import is_llama, read_llama
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.pytorch.plain_forward import PlainForward
from logprobe.engine_local.pytorch.plain_runner import PlainRunner
from logprobe.engine_local.pytorch.sizing import plan_budget
from logprobe.engine_local.pytorch.tree_runner import TreeRunner, layer_windows
from logprobe.engine_local.runner import Runner


@torch.inference_mode()
def build_runner(
    model: Any, *, max_model_len: int | None = None, cache_gb: float | None = None
) -> Runner:
    """A checked runner for a transformers causal model, which it takes over. Raises `LoadError`."""
    plain = PlainForward(model)
    network, budget = Network(model), plan_budget(model, max_model_len, cache_gb)

    def own_forward(keep_state: bool) -> Runner:
        plain.reset()
        return PlainRunner(network, budget, keep_state=keep_state)

    candidates: dict[str, Callable[[], Runner]] = {}
    if is_llama(model) and model.device.type == "cuda":
        candidates["gpu-kernels"] = lambda: gpu_runner(network, budget)
    elif is_llama(model) and model.dtype == torch.float32:
        candidates["cpu-kernels"] = lambda: cpu_runner(network, budget)
    candidates |= {
        "torch-tree": lambda: TreeRunner(network, budget),
        "torch-cache": lambda: own_forward(keep_state=True),
        "torch-plain": lambda: own_forward(keep_state=False),
    }
    name = type(model).__name__
    try:
        return first_that_serves(name, candidates, plain.check)
    except UnfitError as error:
        raise LoadError(f"{name} does not score as a causal language model: {error}.") from error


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
