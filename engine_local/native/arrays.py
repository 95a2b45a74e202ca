"""The engine's array operations on numpy, with the slow ones done by the kernels."""

from __future__ import annotations

import numpy as np

from logprobe.contract.rows import Floats, Ints
from logprobe.engine_local.arrays import Array, Arrays
from logprobe.engine_local.native.library import Library

_MOST_BY_INSERTION = 128


class NativeArrays(Arrays):
    """The same results as `Arrays`, on all cores."""

    def __init__(self, library: Library) -> None:
        self._call = library.call

    def log_softmax(self, rows: Array) -> Array:
        out = np.empty(rows.shape, np.float32)
        self._call("log_softmax", _floats(rows), *rows.shape, out)
        return out

    def best(self, rows: Array, k: int) -> tuple[Array, Array]:
        if k > min(_MOST_BY_INSERTION, rows.shape[1]):
            return super().best(rows, k)
        ids, values = np.empty((len(rows), k), np.int64), np.empty((len(rows), k), np.float32)
        self._call("largest", _floats(rows), *rows.shape, k, ids, values)
        return ids, values

    def ranks(self, rows: Array, which: Ints, ids: Ints) -> Ints:
        rows[which, ids]  # raises where the kernel would read outside the array
        out = np.empty(len(ids), np.int64)
        places = np.array([which, ids], np.int64)
        self._call("ranks", _floats(rows), rows.shape[1], *places, len(ids), out)
        return out


def _floats(rows: Array) -> Floats:
    return np.ascontiguousarray(rows, np.float32)
