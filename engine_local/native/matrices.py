"""Weight matrices in the layout that the kernels multiply by."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import numpy as np

from logprobe.contract.rows import Floats
from logprobe.engine_local.native.library import Library, address

_ARENA_BYTES = 2**28
_WRITE = 0


class Matrix(ctypes.Structure):
    """As in kernels/matmul.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "bias")),
        *((name, ctypes.c_int64) for name in ("outputs", "inputs", "narrow")),
    )


def reserve(count: int, *, huge_pages: bool = False) -> Floats:
    """Page-aligned zeros that take memory only once they are written."""
    memory = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.float32)


class Matrices:
    """Owns a model's weights, laid end to end in the order of use, on huge pages."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._arenas: list[Floats] = []
        self._free: Floats = np.empty(0, np.float32)

    def vector(self, values: Floats | None, padding: int = 0) -> int | None:
        """The address of a copy of `values`, followed by `padding` zeros."""
        if values is None:
            return None
        copy = self._take(values.size + padding)
        copy[: values.size] = values.ravel()
        return address(copy)

    def matrix(self, weight: Floats, bias: Floats | None = None) -> Matrix:
        """Packs `weight`, [outputs, inputs]."""
        weight = np.ascontiguousarray(weight, np.float32)
        outputs, inputs = weight.shape
        narrow = not np.bitwise_or.reduce(weight.view(np.uint32), axis=None) & 0xFFFF
        padding = -outputs % (2 * self._library.lanes)
        panels = self._take((outputs + padding) * inputs // (2 if narrow else 1))
        matrix = Matrix(address(panels), self.vector(bias, padding), outputs, inputs, narrow)
        self._library.call("pack", matrix, weight)
        return matrix

    def multiply(self, matrix: Matrix, rows: Floats, out: Floats) -> Floats:
        """Writes `rows`, [n, inputs], times `matrix` to `out`, [n, outputs]."""
        if (rows.shape[1], out.shape) != (matrix.inputs, (len(rows), matrix.outputs)):
            raise ValueError(f"Cannot multiply {rows.shape} into {out.shape}.")
        self._library.call(
            "multiply", matrix, rows, matrix.inputs, len(rows), out, matrix.outputs, _WRITE
        )
        return out

    def _take(self, count: int) -> Floats:
        count += -count % 16  # whole cache lines
        if count > len(self._free):
            self._free = reserve(max(count, _ARENA_BYTES // 4), huge_pages=True)
            self._arenas.append(self._free)
        taken, self._free = self._free[:count], self._free[count:]
        return taken
