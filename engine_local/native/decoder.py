"""Runs a Llama-family model on the kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence

import numpy as np

from logprobe.contract.rows import Floats, Ints
from logprobe.engine_local.budget import Budget
from logprobe.engine_local.llama import Linear, LlamaLayer, LlamaWeights
from logprobe.engine_local.native.arrays import NativeArrays
from logprobe.engine_local.native.library import address, load_library
from logprobe.engine_local.native.matrices import Matrices, Matrix, reserve
from logprobe.engine_local.packing import not_finite, pack, wanted_slots
from logprobe.engine_local.probe import UnfitError
from logprobe.engine_local.runner import Runner, Segment, Step

_MULTIPLE = 32
"""Two of the widest vectors."""
_MOST_HEAD_SIZE = 256
_LOGITS_BYTES = 12 * 2**20
_LEAST_HEAD_ROWS = 48
_WARM_BYTES = 192 * 2**20


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Layer(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "attention_norm query_norm key_norm mlp_norm"),
        *_fields(Matrix, "qkv out gate_up down"),
        *_fields(ctypes.c_void_p, "keys values"),
        *_fields(ctypes.c_int64, "window rotates"),
    )


class _Decoder(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        *_fields(ctypes.c_void_p, "final_norm cos sin"),
        *_fields(ctypes.c_int64, "layer_count hidden heads key_heads head_size slots"),
        *_fields(ctypes.c_float, "epsilon scale"),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "depths slots paths path_starts token_starts state scratch"),
        *_fields(ctypes.c_int64, "tokens segments stride"),
    )


class NativeRunner(Runner):
    """Takes float32 `weights`, and keeps only their embedding. Raises `UnfitError`."""

    def __init__(self, weights: LlamaWeights[Floats], budget: Budget, threads: int) -> None:
        hidden, inner, size = weights.hidden_size, weights.inner_size, weights.head_size
        if any(n % _MULTIPLE for n in (hidden, inner, size)) or size > _MOST_HEAD_SIZE:
            raise UnfitError("its sizes are not ones that the kernels take")
        self._library = load_library()
        self._library.call("use_threads", threads)
        self.arrays = NativeArrays(self._library)
        self.vocab_size = len(weights.head.weight)
        cache = budget.cache_size(4 * weights.numbers_per_slot)
        self.context_length, self.slots = cache.context_length, cache.slots
        self.head_rows = max(_LEAST_HEAD_ROWS, _LOGITS_BYTES // (4 * self.vocab_size))
        self._embedding = weights.embedding
        self._hidden = reserve(self.slots * hidden).reshape(self.slots, hidden)
        # An odd number of cache lines, or the rows of a tile would all compete for one cache set.
        self._stride = max(hidden, inner, (weights.heads + 2 * weights.key_heads) * size) + 16
        self._logits = reserve(self.head_rows * self.vocab_size, huge_pages=True)
        self._scratch = reserve(2 * self.step_tokens * self._stride, huge_pages=True)
        self._pools = [reserve(2 * weights.key_heads * self.slots * size) for _ in weights.layers]
        self._matrices = matrices = Matrices(self._library)
        layers = map(self._layer, weights.layers, self._pools)
        self._decoder = _Decoder(
            (_Layer * len(weights.layers))(*layers),
            *map(matrices.vector, (weights.final_norm, weights.cos, weights.sin)),
            *(len(weights.layers), hidden, weights.heads, weights.key_heads, size, self.slots),
            *(weights.epsilon, weights.scale),
        )
        self._head = matrices.matrix(weights.head.weight, weights.head.bias)
        self._touch(min(self.slots, _WARM_BYTES // (4 * weights.numbers_per_slot)))

    def run(self, step: Step) -> Iterator[tuple[Ints, Floats]]:
        if step.segments:
            self._compute(step.segments)
        for slots in wanted_slots(step, self.head_rows):
            if (count := len(slots) * self.vocab_size) > len(self._logits):
                self._logits = reserve(count, huge_pages=True)
            logits = self._logits[:count].reshape(len(slots), -1)
            yield slots, self._matrices.multiply(self._head, self._hidden[slots], logits)

    def _touch(self, slots: int) -> None:
        """A page's first use is slow, above all in a virtual machine, so load pays for some."""
        self._hidden[:slots] = self._logits[:] = self._scratch[:] = 0
        for pool in self._pools:
            pool.reshape(2 * self._decoder.key_heads, self.slots, -1)[:, :slots] = 0

    def _compute(self, segments: Sequence[Segment]) -> None:
        batch = pack(segments)
        state = self._embedding[batch.ids]
        if (count := 2 * len(state) * self._stride) > len(self._scratch):
            self._scratch = reserve(count, huge_pages=True)
        plan = batch.depths, batch.slots, batch.paths, batch.path_starts, batch.token_starts
        addresses = map(address, (*plan, state, self._scratch))
        sizes = len(state), len(segments), self._stride
        if self._library.call("decode", self._decoder, _Batch(*addresses, *sizes)):
            raise MemoryError
        if not np.isfinite(state).all():
            raise not_finite()
        self._hidden[batch.slots] = state

    def _layer(self, layer: LlamaLayer[Floats], pool: Floats) -> _Layer:
        norms = layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm
        return _Layer(
            *map(self._matrices.vector, norms),
            self._fuse(layer.query, layer.key, layer.value),
            self._fuse(layer.out),
            self._fuse(layer.gate, layer.up, interleave=True),
            self._fuse(layer.down),
            *map(address, np.split(pool, 2)),
            layer.window or self.context_length,
            layer.rotates,
        )

    def _fuse(self, *linears: Linear[Floats], interleave: bool = False) -> Matrix:
        def join(parts: list[Floats]) -> Floats:
            if not interleave:
                return np.concatenate(parts)
            rest = parts[0].shape[1:]
            runs = [part.reshape(-1, self._library.lanes, *rest) for part in parts]
            return np.stack(runs, axis=1).reshape(-1, *rest)

        biases = [linear.bias for linear in linears if linear.bias is not None]
        weight = join([linear.weight for linear in linears])
        return self._matrices.matrix(weight, join(biases) if biases else None)
