"""Reduced rows by slot: what lets the prefix cache answer for prompt logprobs."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from logprobe.contract import Readout, Rows
from logprobe.contract.rows import Ints
from logprobe.engine_local.arrays import Array, Arrays
from logprobe.engine_local.reductions import first_ranks, pick, top

WIDTH = 20
"""Alternatives kept for a row: the most that OpenAI's clients ask for."""


class RowCache:
    """For a node, the best tokens of its own row, and its own score in its parent's row."""

    def __init__(self, slots: int, vocab_size: int) -> None:
        self._width = min(WIDTH, vocab_size)
        self._has_top = np.zeros(slots, bool)
        self._top_ids = np.zeros((slots, self._width), np.int32)
        self._top_values = np.zeros((slots, self._width), np.float32)
        self._rank = np.zeros(slots, np.int64)  # 0 until the node is scored
        self._value = np.zeros(slots, np.float32)

    def serves(self, readout: Readout) -> bool:
        return (
            readout.logprobs_mode == "raw_logprobs"
            and not readout.logprob_token_ids
            and readout.k <= self._width
        )

    def forget(self, slots: Ints) -> None:
        self._has_top[slots] = False
        self._rank[slots] = 0

    def has_top(self, slot: int) -> bool:
        return bool(self._has_top[slot])

    def best(self, slots: Ints, k: int) -> Rows:
        """Reports the likeliest token after each of `slots`, which `has_top`."""
        # Such a token is in the list, so no child's score is used and any slot can stand for it.
        return self.rows(slots, slots, self._top_ids[slots, 0].astype(np.int64), k)

    def knows(self, parents: Ints, children: Ints, ids: Ints) -> NDArray[np.bool_]:
        """Which of the tokens `ids`, at the slots `children`, can be reported without the head."""
        known: NDArray[np.bool_] = self._rank[children] > 0
        rest = np.flatnonzero(~known & self._has_top[parents])
        known[rest] = (self._top_ids[parents[rest]] == ids[rest, None]).any(axis=1)
        return known

    def store(
        self, arrays: Arrays, slots: Ints, logprobs: Array, which: Ints, children: Ints, ids: Ints
    ) -> None:
        """Reduces the rows of `slots`, [n, vocab]. `children[i]` follows `slots[which[i]]`."""
        top_ids, top_values = top(arrays, logprobs, self._width)
        # A list stays as it was first computed, so a repeated request repeats its floats.
        new = ~self._has_top[slots]
        self._top_ids[slots[new]], self._top_values[slots[new]] = top_ids[new], top_values[new]
        self._has_top[slots] = True
        self._value[children], self._rank[children] = pick(arrays, logprobs, which, ids, top_ids)

    def rows(self, parents: Ints, children: Ints, ids: Ints, k: int) -> Rows:
        """Reports tokens that the cache `knows`."""
        top_ids, top_values = self._top_ids[parents].astype(np.int64), self._top_values[parents]
        # A child may have been scored by a later run of the head, which rounds differently. The
        # list decides: a token in it has that very float, and a token outside it is no better.
        values = np.minimum(self._value[children], top_values[:, -1])
        ranks = np.maximum(self._rank[children], self._width + 1)
        found, places = np.nonzero(top_ids == ids[:, None])
        values[found], ranks[found] = top_values[found, places], places + 1
        return Rows(ids, values, ranks, top_ids[:, :k], top_values[:, :k], first_ranks(len(ids), k))
