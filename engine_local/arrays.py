"""The few array operations that differ between numpy and torch.

The reductions and the sampler are written once, over these and over what both libraries spell
alike. Rows stay on the model's device; only their summaries come to the host.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe.contract.rows import Floats, Ints

Array = Any
"""A numpy array or a torch tensor."""


class Arrays:
    """The operations on numpy. A subclass has them on torch."""

    xp: Any = np

    def put(self, host: NDArray[Any]) -> Array:
        return host

    def send(self) -> None:
        """Transfers all that was `put` to the device, at once."""

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def log_softmax(self, rows: Array) -> Array:
        """[n, vocab] to [n, vocab]. A row that holds NaN or +inf comes out as all NaN."""
        with np.errstate(invalid="ignore"):
            shifted = rows - rows.max(axis=-1, keepdims=True)
            shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
        return shifted

    def descending(self, rows: Array) -> Array:
        return np.sort(rows)[:, ::-1]

    def largest(self, rows: Array, k: int) -> tuple[Ints, Floats]:
        """The ids and values, each [n, k], of each row's k largest, in any order."""
        ids = np.argpartition(rows, -k, axis=-1)[:, -k:]
        return ids, np.take_along_axis(rows, ids, axis=-1)

    def ranks(self, rows: Array, which: Ints, ids: Ints) -> Ints:
        """The rank of `ids[i]` in `rows[which[i]]`, from 1, with ties going to the lower id."""
        ranks = np.empty(len(ids), np.int64)
        for i, (index, token) in enumerate(zip(which.tolist(), ids.tolist(), strict=True)):
            row = rows[index]
            before = np.count_nonzero(row[:token] >= row[token])
            ranks[i] = 1 + before + np.count_nonzero(row[token:] > row[token])
        return ranks

    def gumbel(self, seed: tuple[int, ...], size: int) -> Array:
        """Finite Gumbel noise, [size], that depends on `seed` alone."""
        waits = np.random.default_rng(seed).standard_exponential(size).astype(np.float32)
        return -np.log(np.maximum(waits, np.float32(1e-30)))
