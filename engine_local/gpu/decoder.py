"""Runs a Llama-family model on fused projections and the Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from logprobe.engine_local.arrays import Array
from logprobe.engine_local.budget import Budget
from logprobe.engine_local.gpu import graphs, kernels
from logprobe.engine_local.gpu.check import check_kernels
from logprobe.engine_local.gpu.layer import Heads
from logprobe.engine_local.gpu.plan import Layout, Plan, cut_tiles
from logprobe.engine_local.llama import Linear, LlamaLayer, LlamaWeights
from logprobe.engine_local.packing import Packed
from logprobe.engine_local.probe import UnfitError
from logprobe.engine_local.pytorch.arrays import TorchArrays
from logprobe.engine_local.pytorch.hidden_runner import HiddenRunner
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.runner import Segment

_HEAD_SIZES = (32, 64, 128, 256)
_TILE_SIZE = 64


class TritonArrays(TorchArrays):
    """Reduces rows without making a temporary of their size."""

    def log_softmax(self, rows: Array) -> Array:
        with torch.cuda.device_of(rows):
            return kernels.log_softmax(rows.contiguous())

    def ranks(self, rows: Array, which: Array, ids: Array) -> Array:
        with torch.cuda.device_of(rows):
            return kernels.ranks(rows.contiguous(), which, ids)


@dataclass(frozen=True)
class _Layer:
    source: LlamaLayer[Tensor]
    qkv: Linear[Tensor]
    gate_up: Linear[Tensor]
    heads: Heads


class GpuRunner(HiddenRunner):
    """The residual stream is float32, whatever the weights are. Raises `UnfitError`."""

    def __init__(self, network: Network, weights: LlamaWeights[Tensor], budget: Budget) -> None:
        if weights.head_size not in _HEAD_SIZES:
            raise UnfitError("its head size is not one that the kernels take")
        super().__init__(
            network, budget.cache_size(weights.numbers_per_slot * network.dtype.itemsize)
        )
        self.arrays = TritonArrays(network.device)
        self._weights, self._group = weights, weights.heads // weights.key_heads
        self._layers = [self._layer(layer) for layer in weights.layers]
        with torch.cuda.device_of(weights.embedding):
            heads = [layer.heads for layer in self._layers]
            check_kernels(weights, heads, (graphs.TILE_SIZE, _TILE_SIZE))
            self._graphs = graphs.Graphs(self._forward, self._group, self.slots, network.device)

    def forward(self, segments: Sequence[Segment], batch: Packed) -> Tensor:
        with torch.cuda.device_of(self._weights.embedding):
            if (hidden := self._graphs.run(batch)) is not None:
                return hidden
            tiles = cut_tiles(batch, self._group, _TILE_SIZE)
            layout = Layout(len(batch.slots), len(tiles), _TILE_SIZE)
            return self._forward(layout.read(self.arrays.put(layout.write(batch, tiles, 0))))

    def _forward(self, plan: Plan) -> Tensor:
        epsilon = self._weights.epsilon
        change = embedding(plan.ids, self._weights.embedding)
        state = torch.zeros_like(change, dtype=torch.float32)
        for layer in self._layers:
            rows = kernels.add_and_norm(state, change, layer.source.attention_norm, epsilon)
            rows = kernels.attention(_apply(layer.qkv, rows), layer.heads, plan)
            change = _apply(layer.source.out, rows)
            rows = kernels.add_and_norm(state, change, layer.source.mlp_norm, epsilon)
            change = _apply(layer.source.down, kernels.gate(_apply(layer.gate_up, rows)))
        return kernels.add_and_norm(state, change, self._weights.final_norm, epsilon)

    def _layer(self, layer: LlamaLayer[Tensor]) -> _Layer:
        weights = self._weights
        # One more slot, for the tokens that pad a graph's batch.
        shape = self.slots + 1, weights.key_heads, weights.head_size
        norms = [norm for norm in (layer.query_norm, layer.key_norm) if norm is not None]
        heads = Heads(
            keys=weights.embedding.new_empty(shape),
            values=weights.embedding.new_empty(shape),
            norms=torch.stack(norms) if norms else None,
            cos=weights.cos,
            sin=weights.sin,
            rotates=layer.rotates,
            window=layer.window or self.context_length,
            epsilon=weights.epsilon,
            scale=weights.scale,
        )
        qkv, gate_up = _fuse(layer.query, layer.key, layer.value), _fuse(layer.gate, layer.up)
        return _Layer(layer, qkv, gate_up, heads)


def _apply(layer: Linear[Tensor], rows: Tensor) -> Tensor:
    return linear(rows, layer.weight, layer.bias)


def _fuse(*layers: Linear[Tensor]) -> Linear[Tensor]:
    """The model's own weights become views of the fused one, so that no memory is added."""
    with torch.inference_mode(False), torch.no_grad():
        weight = torch.cat([layer.weight for layer in layers])
        for layer, view in zip(layers, weight.split([len(x.weight) for x in layers]), strict=True):
            layer.weight.data = view
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return Linear(weight, torch.cat(biases) if biases else None)
