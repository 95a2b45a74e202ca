"""Copies a model's weights into the layout of kernels/matrix.h, a range of rows at a time."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from logprobe.contract.rows import Floats
from logprobe.engine_local.core.runner import UnfitError
from logprobe.engine_local.models.ops import Linear
from logprobe.engine_local.models.quantised import QuantisedWeight
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.runners.cpu import coding
from logprobe.engine_local.runners.cpu.declarations import address, constant, structure
from logprobe.engine_local.runners.cpu.library import Library
from logprobe.engine_local.runners.cpu.memory import Arena

_NUMBERS_AT_A_TIME = 2**20
_MOST_INPUTS = 2**16
"""So that one tile's rows fit in a thread's workspace."""


class Matrices:
    """Lays weights in `arena` in the order in which they are asked for, each once."""

    def __init__(self, library: Library, arena: Arena, threads: int, dtype: torch.dtype) -> None:
        self._library = library
        self._arena = arena
        self._threads = threads
        self._rounds = dtype == torch.bfloat16
        self._arithmetic = library.call("bfloat16_arithmetic") if self._rounds else 0
        self._packed: dict[Hashable, Any] = {}
        self._base: Matrices | None = None

    def share(self, base: Matrices) -> None:
        """Uses the matrices that `base` has laid, and so keeps its memory alive."""
        self._base = base
        self._packed |= base._packed

    def vector(self, values: Weight | Tensor | None) -> Floats | None:
        """A flat copy in float32."""
        if values is None:
            return None
        tensor = values.read() if isinstance(values, Weight) else values
        copy = self._arena.take(tensor.numel())
        copy[:] = tensor.detach().to("cpu", torch.float32).numpy().ravel()
        return copy

    def matrix(self, *linears: Linear, gated: bool = False) -> Any:
        """One matrix with the outputs of all in turn or, if `gated`, of a gate and its values.

        The layers must be `alike`.
        """
        key = gated, tuple(linear.weight.key for linear in linears)
        if key not in self._packed:
            self._packed[key] = self._pack([linear.weight for linear in linears], gated)
        matrix = type(self._packed[key]).from_buffer_copy(self._packed[key])
        if any(linear.bias is not None for linear in linears):
            matrix.bias = address(self._biases(linears, gated))
        return matrix

    def ungated(self, *linears: Linear, gated: bool = False) -> Any:
        """Like `matrix`, but a product with it leaves gates and values apart, in its own order."""
        matrix = self.matrix(*linears, gated=gated)
        if gated:
            matrix.outputs = 2 * (matrix.outputs + -matrix.outputs % self._library.lanes)
            matrix.gated = False
        return matrix

    def by_output(self, parts: Sequence[Tensor], gated: bool) -> Floats:
        """A number for each output of some layers, in the order of their matrix."""
        lanes = self._library.lanes
        if gated:
            halves = [_padded(part, lanes).reshape(-1, lanes) for part in parts]
            flat = torch.stack(halves, dim=1)
        else:
            flat = _padded(torch.cat([part.float() for part in parts]), 2 * lanes)
        return np.asarray(self.vector(flat))

    def _pack(self, weights: Sequence[Weight], gated: bool) -> Any:
        if (inputs := weights[0].shape[1]) > _MOST_INPUTS:
            raise UnfitError(f"it has a matrix of more than {_MOST_INPUTS} inputs")
        sizes = [weight.shape[0] for weight in weights]
        outputs = sizes[0] if gated else sum(sizes)
        matrix = structure("Matrix", outputs=outputs, inputs=inputs, gated=gated)
        if all(map(coding.packed_layout, weights)):
            coded = cast(Sequence[QuantisedWeight], weights)
            coding.describe(matrix, coded[0].stored, self._arena, self._library)
            ranges = [map(coding.arrays, w.codes(_rows_at_a_time(w))) for w in coded]
        else:
            dtype = self._type_for(weights)
            matrix.type, matrix.arithmetic = constant(coding.TYPES[dtype]), self._arithmetic
            ranges = [map(functools.partial(_float_arrays, dtype), _ranges(w)) for w in weights]
        matrix.panels = address(self._arena.take(self._library.call("matrix_bytes", matrix) // 4))
        for index, own_ranges in enumerate(ranges):
            first, half = (0, index) if gated else (sum(sizes[:index]), 0)
            for arrays in own_ranges:
                place = {"first": first, "count": len(arrays["rows"]), "half": half}
                packing = structure("Packing", matrix=ctypes.addressof(matrix), **arrays, **place)
                self._library.call("pack_rows", self._threads, packing)
                first += packing.count
        return matrix

    def _type_for(self, weights: Sequence[Weight]) -> torch.dtype:
        """The stored type, or bfloat16 where that is asked for or loses nothing."""
        stored = {weight.dtype for weight in weights}
        if stored == {torch.float16} and self._arithmetic == constant("IN_FLOAT32"):
            return torch.float16
        if self._rounds or all(map(_is_exact_in_bfloat16, weights)):
            return torch.bfloat16
        return torch.float32

    def _biases(self, linears: Sequence[Linear], gated: bool) -> Floats:
        parts = [
            linear.bias.read().cpu() if linear.bias else torch.zeros(linear.weight.shape[0])
            for linear in linears
        ]
        return self.by_output(parts, gated)


def alike(*linears: Linear) -> bool:
    """Whether they can share a matrix: all are quantised in one way, or none is."""
    return len({coding.packed_layout(linear.weight) for linear in linears}) == 1


def _padded(values: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(values.float(), (0, -len(values) % multiple))


def _rows_at_a_time(weight: Weight) -> int:
    return max(32, _NUMBERS_AT_A_TIME // weight.shape[1] // 32 * 32)


def _ranges(weight: Weight) -> Iterator[Tensor]:
    return (rows.detach().cpu() for rows in weight.ranges(_rows_at_a_time(weight)))


def _float_arrays(dtype: torch.dtype, rows: Tensor) -> dict[str, Any]:
    return {"rows": coding.as_bytes(rows.to(dtype))}


def _is_exact_in_bfloat16(weight: Weight) -> bool:
    """True of many float32 checkpoints. Of the others, only the first range is read."""
    return weight.dtype == torch.bfloat16 or not any(
        np.bitwise_or.reduce(rows.float().numpy().view(np.uint32), axis=None) & 0xFFFF
        for rows in _ranges(weight)
    )
