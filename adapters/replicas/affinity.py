"""Chooses the replica that is likeliest to have a prompt's start in its cache."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

from logprobe.contract import ChatPrompt, Job, TextPrompt
from logprobe.contract.jobs import images_of

_SLACK = 4
"""A replica is overloaded once it has this many requests more than twice the idlest one's."""
_REMEMBERED = 100_000
_WORTHWHILE = 0.2
"""The least part of a prompt that must match. Nearly all prompts share their first few words."""


class Affinity:
    """Remembers where each prefix went last, as hashes at lengths that grow by a quarter."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, int] = OrderedDict()
        self._turns = itertools.count()
        self._last_turn: dict[int, int] = {}

    def choose(self, job: Job, loads: Mapping[int, int]) -> int:
        """One of the keys of `loads`, which counts the requests under way at each live replica."""
        marks = list(_marks(job))
        homes = (self._homes.get(mark) for part, mark in reversed(marks) if part >= _WORTHWHILE)
        chosen = next((home for home in homes if home in loads), None)
        if chosen is None or loads[chosen] >= 2 * min(loads.values()) + _SLACK:
            chosen = min(loads, key=lambda each: (loads[each], self._last_turn.get(each, -1)))
            self._last_turn[chosen] = next(self._turns)
        for _, mark in marks:
            self._homes[mark] = chosen
            self._homes.move_to_end(mark)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        return chosen


def _marks(job: Job) -> Iterator[tuple[float, int]]:
    """For ever longer prefixes, their part of the whole and their hash."""
    units = _units(job)
    mark, start = hash((job.cache_salt, *(image.digest for image in images_of(job.prompt)[:1]))), 0
    while start < len(units):
        end = min(len(units), start + max(8, start // 4))
        mark, start = hash((mark, units[start:end])), end
        yield end / len(units), mark


def _units(job: Job) -> Sequence[object]:
    prompt = job.prompt
    if isinstance(prompt, ChatPrompt):
        return "".join(f"{message.role[:1]}{message.content}" for message in prompt.messages)
    return prompt.text if isinstance(prompt, TextPrompt) else tuple(prompt.ids)
