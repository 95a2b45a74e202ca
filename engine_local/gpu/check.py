"""The check at load of each kernel against its twin. It also compiles all that a step can need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe.engine_local.gpu import kernels, twins
from logprobe.engine_local.gpu.layer import Heads
from logprobe.engine_local.gpu.plan import Layout, cut_tiles
from logprobe.engine_local.llama import LlamaWeights
from logprobe.engine_local.packing import pack
from logprobe.engine_local.probe import UnfitError
from logprobe.engine_local.runner import Segment

_DEPTH = 100
"""More than a block of keys."""


def check_kernels(
    weights: LlamaWeights[Tensor], layers: Sequence[Heads], tile_sizes: Sequence[int]
) -> None:
    """On random numbers in the model's shapes. Raises `UnfitError`."""
    device, dtype = weights.embedding.device, weights.embedding.dtype
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    state, change = noise(3, weights.hidden_size).float(), noise(3, weights.hidden_size)
    _compare("add_and_norm", state, change, weights.final_norm, weights.epsilon)
    _compare("gate", noise(3, 2 * weights.inner_size))
    rows = (4 * noise(3, len(weights.head.weight))).float().round()
    _compare("log_softmax", rows)
    ids = torch.tensor([0, rows.shape[1] // 2, rows.shape[1] - 1], device=device)
    _compare("ranks", rows, torch.tensor([2, 0, 0], device=device), ids)

    depth = min(_DEPTH, len(weights.cos))
    slots = np.random.default_rng(0).permutation(2 * depth)
    branch = np.append(slots[: depth - 1], slots[-1])
    segments = [
        Segment(path, path, start)
        for path, start in [(slots[:depth], depth // 2), (branch, depth - 1)]
    ]
    batch, size = pack(segments), weights.head_size
    for layer in {(layer.rotates, layer.window): layer for layer in layers}.values():
        for tile_size in tile_sizes:
            tiles = cut_tiles(batch, weights.heads // weights.key_heads, tile_size)
            layout = Layout(len(batch.ids), len(tiles), tile_size)
            plan = layout.read(torch.from_numpy(layout.write(batch, tiles, 0)).to(device))
            keys, values = (noise(len(slots), weights.key_heads, size) for _ in range(2))
            qkv = noise(len(batch.ids), (weights.heads + 2 * weights.key_heads) * size)
            _compare("attention", qkv, replace(layer, keys=keys, values=values), plan)


def _compare(name: str, *arguments: Any) -> None:
    ours, plain = (getattr(home, name)(*map(_copy, arguments)) for home in (kernels, twins))
    tolerance = 5e-2 if ours.element_size() == 2 else 1e-4 * ours.is_floating_point()
    if not torch.allclose(ours.double(), plain.double(), rtol=tolerance, atol=tolerance):
        raise UnfitError(f"the kernel {name} differs from plain torch")


def _copy(argument: Any) -> Any:
    if isinstance(argument, Heads):
        return replace(argument, keys=argument.keys.clone(), values=argument.values.clone())
    return argument.clone() if isinstance(argument, Tensor) else argument
