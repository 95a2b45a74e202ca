"""What each kernel computes, in plain torch and with no thought for speed."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from logprobe.engine_local.gpu.layer import Heads
from logprobe.engine_local.gpu.plan import Plan


def add_and_norm(state: Tensor, change: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `change` to the float32 `state`, both [n, hidden], and gives its RMS norm."""
    state += change
    return rms_norm(state, weight.shape, weight.float(), epsilon).to(change.dtype)


def gate(both: Tensor) -> Tensor:
    """Gates and values side by side, [n, 2 * inner], to [n, inner]."""
    gates, values = both.float().chunk(2, dim=1)
    return (silu(gates) * values).to(both.dtype)


def attention(qkv: Tensor, layer: Heads, plan: Plan) -> Tensor:
    """Stores the tokens' keys and values, and attends: to [n, heads * size]. May spoil `qkv`."""
    _, key_heads, size = layer.keys.shape
    rows = qkv.float().view(len(qkv), -1, size)
    queries, keys, values = rows.tensor_split([-2 * key_heads, -key_heads], dim=1)
    queries, keys = (_place(part, i, layer, plan) for i, part in enumerate([queries, keys]))
    layer.keys[plan.slots], layer.values[plan.slots] = keys.to(qkv.dtype), values.to(qkv.dtype)
    group, out = queries.shape[1] // key_heads, torch.zeros_like(queries)
    for path_start, first_token, first_depth, first, count in plan.tiles.tolist():
        for step in {query // group for query in range(first, first + count)}:
            token, depth = first_token + step, first_depth + step
            path = plan.paths[path_start : path_start + depth + 1][-layer.window :]
            seen, mixed = (
                pool[path].float().repeat_interleave(group, dim=1)
                for pool in (layer.keys, layer.values)
            )
            scores = (seen * queries[token].to(qkv.dtype)).sum(dim=2, keepdim=True) * layer.scale
            out[token] = (scores.softmax(dim=0) * mixed).sum(dim=0)
    return out.flatten(1).to(qkv.dtype)


def _place(heads: Tensor, which: int, layer: Heads, plan: Plan) -> Tensor:
    if layer.norms is not None:
        heads = rms_norm(heads, heads.shape[2:], layer.norms[which].float(), layer.epsilon)
    if not layer.rotates:
        return heads
    a, b = heads.chunk(2, dim=2)
    cos, sin = layer.cos[plan.depths, None], layer.sin[plan.depths, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)


def log_softmax(rows: Tensor) -> Tensor:
    return rows.log_softmax(dim=1)


def ranks(rows: Tensor, which: Tensor, ids: Tensor) -> Tensor:
    """The rank of `ids[i]` in `rows[which[i]]`, from 1, with ties going to the lower id."""
    order = rows[which].argsort(dim=1, descending=True, stable=True)
    return 1 + (order == ids[:, None]).int().argmax(dim=1)
