"""Which tokens each of a context's sequences holds.

Sequences are known by their tokens and not by the engine's slots, so neither side has to hear of
the other's evictions: what is missing here is computed again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from logprobe.adapters.llamacpp.context import Context
from logprobe.contract.rows import Ints


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of `sequence`."""

    sequence: int
    length: int
    lasts: bool = False
    """A whole sequence is continued in place, unless it is to last."""


NOTHING = Prefix(-1, 0)


class Sequences:
    """With `cuts`, any prefix of a sequence can be continued; without, only the whole of one."""

    def __init__(self, context: Context, *, cuts: bool) -> None:
        self._context = context
        self._cuts = cuts
        self._tokens: dict[int, Ints] = {}  # least recently used first
        self._used: dict[int, int] = {}
        self._salts: dict[int, str | None] = {}
        self._by_tokens: dict[tuple[str | None, bytes], int] = {}
        self.clock = 0
        """Set by the caller, in any unit of work, to tell how long a sequence has been idle."""

    def longest_prefix(self, ids: Ints, salt: str | None) -> Prefix:
        """The most of `ids` that need not be computed."""
        if (whole := self._by_tokens.get((salt, ids.tobytes()))) is not None:
            return Prefix(whole, len(ids))
        best = NOTHING
        for sequence, tokens in reversed(self._tokens.items()):
            size, known = min(len(tokens), len(ids)), best.length
            if size <= known or tokens[known] != ids[known] or self._salts[sequence] != salt:
                continue
            same = tokens[:size] == ids[:size]
            length = size if same.all() else int(np.argmin(same))
            if length > known and (length == len(tokens) or self._can_cut(sequence, length)):
                best = Prefix(sequence, length)
        return best

    def open(self, prefixes: Sequence[Prefix]) -> list[int]:
        """A sequence for each of `prefixes`, at most half as many as there are, that holds it.

        Each must then be `record`ed or `drop`ped.
        """
        busy = {prefix.sequence for prefix in prefixes}
        opened: dict[int, None] = {}
        for prefix in prefixes:
            sequence = source = prefix.sequence
            whole = 0 < prefix.length == len(self._tokens[source])
            if prefix.lasts and whole:
                self._tokens[source] = self._tokens.pop(source)  # used just now
                self._used[source] = self.clock
            if source in opened or prefix.lasts or not whole:
                sequence = self._vacant(busy)
                busy.add(sequence)
                if prefix.length:
                    self._context.share(source, sequence, None if whole else prefix.length)
            opened[sequence] = None
        for sequence in opened:
            self._forget(sequence)
        return list(opened)

    def record(self, sequence: int, ids: Ints, salt: str | None) -> None:
        self._tokens[sequence] = ids.copy()
        self._used[sequence] = self.clock
        self._salts[sequence] = salt
        self._by_tokens[salt, ids.tobytes()] = sequence

    def drop(self, sequence: int) -> None:
        self._forget(sequence)
        self._context.drop(sequence)

    def drop_oldest(self) -> bool:
        """Frees a quarter of the sequences that are not open. False if there are none."""
        oldest = list(self._tokens)[: -(-len(self._tokens) // 4)]
        for sequence in oldest:
            self.drop(sequence)
        return bool(oldest)

    def drop_idle(self, since: int) -> None:
        for sequence in [sequence for sequence, used in self._used.items() if used < since]:
            self.drop(sequence)

    def clear(self) -> None:
        for sequence in list(self._tokens):
            self._forget(sequence)
        self._context.clear()

    def _can_cut(self, sequence: int, length: int) -> bool:
        if not self._cuts:
            return False
        window = self._context.model.window
        return not window or 0 <= self._context.first_position(sequence) <= max(0, length - window)

    def _vacant(self, busy: Collection[int]) -> int:
        for sequence in range(self._context.sequences):
            if sequence not in self._tokens and sequence not in busy:
                return sequence
        oldest = next(sequence for sequence in self._tokens if sequence not in busy)
        self.drop(oldest)
        return oldest

    def _forget(self, sequence: int) -> None:
        if (tokens := self._tokens.pop(sequence, None)) is not None:
            del self._used[sequence]
            key = self._salts.pop(sequence), tokens.tobytes()
            if self._by_tokens.get(key) == sequence:
                del self._by_tokens[key]
