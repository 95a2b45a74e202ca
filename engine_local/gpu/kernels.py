"""Launches the Triton programs. Each function does what its namesake in twins.py does.

All tensors are contiguous and on the current device.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from logprobe.engine_local.gpu import programs
from logprobe.engine_local.gpu.layer import Heads
from logprobe.engine_local.gpu.plan import Plan

_GATE_BLOCK = 1024
_ROW_BLOCK = 4096


def add_and_norm(state: Tensor, change: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, size = torch.empty_like(change), state.shape[1]
    programs.add_and_norm[(len(state),)](
        state, change, weight, out, epsilon, size, next_power_of_2(size), num_warps=8
    )
    return out


def gate(both: Tensor) -> Tensor:
    size = both.shape[1] // 2
    out = both.new_empty(len(both), size)
    programs.gate[len(both), cdiv(size, _GATE_BLOCK)](both, out, size, _GATE_BLOCK)
    return out


def attention(qkv: Tensor, layer: Heads, plan: Plan) -> Tensor:
    _, key_heads, size = layer.keys.shape
    heads = qkv.shape[1] // size - 2 * key_heads
    normed = layer.norms is not None
    programs.place_heads[len(qkv), heads + key_heads](
        *(qkv, layer.keys, layer.values, layer.norms if normed else qkv, layer.cos, layer.sin),
        *(plan.depths, plan.slots, layer.epsilon, heads, key_heads, size, normed, layer.rotates),
        num_warps=1,
    )
    out = qkv.new_empty(len(qkv), heads * size)
    block = 64 if size * qkv.element_size() <= 256 else 32  # what fits in shared memory
    programs.attend[len(plan.tiles), key_heads](
        *(qkv, layer.keys, layer.values, out, plan.tiles, plan.paths, layer.scale, layer.window),
        *(heads // key_heads, key_heads, size, plan.tile_size, block),
        num_stages=2,
    )
    return out


def log_softmax(rows: Tensor) -> Tensor:
    out = torch.empty_like(rows)
    programs.log_softmax[(len(rows),)](rows, out, rows.shape[1], _ROW_BLOCK, num_warps=16)
    return out


def ranks(rows: Tensor, which: Tensor, ids: Tensor) -> Tensor:
    out = torch.empty_like(ids)
    programs.ranks[(len(ids),)](rows, which, ids, out, rows.shape[1], _ROW_BLOCK, num_warps=16)
    return out
