"""Takes from each chunk of a step's logits what the row cache and the lanes need."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from logprobe.contract import Readout
from logprobe.contract.rows import Ints
from logprobe.engine_local.arrays import Array, Arrays
from logprobe.engine_local.lane import NO_SLOTS, Turn
from logprobe.engine_local.reductions import normalize, read, temper
from logprobe.engine_local.row_cache import RowCache
from logprobe.engine_local.sampler import distributions, draw
from logprobe.engine_local.scheduler import samples_from_cache

_SAMPLED_NUMBERS = 2**22


class StepReader:
    """Lives for one step. Results go to the row cache where it serves, and else to the turns."""

    def __init__(self, arrays: Arrays, cache: RowCache, turns: Sequence[Turn]) -> None:
        self._arrays = arrays
        self._cache = cache
        self._scoring: list[tuple[Turn, Readout]] = []
        self._sampling: dict[int, list[Turn]] = {}
        edges = [np.stack([NO_SLOTS] * 3)]
        for turn in turns:
            lane, at = turn.lane, turn.uncached
            readout = lane.task.prompt_logprobs
            if len(at) and readout is not None:
                if cache.serves(readout):
                    edges.append(np.stack([lane.path[at], lane.path[at + 1], lane.ids[at + 1]]))
                else:
                    self._scoring.append((turn, readout))
            if turn.samples and not samples_from_cache(lane, cache):
                self._sampling.setdefault(int(lane.path[-1]), []).append(turn)
        joined = np.concatenate(edges, axis=1)
        distinct = np.unique(joined[1], return_index=True)[1]
        self._parents, self._children, self._ids = joined[:, distinct]

    def take(self, slots: Ints, logits: Array) -> None:
        """`logits`, [n, vocab], are the rows of `slots`."""
        arrays = self._arrays
        logprobs = normalize(arrays, logits)
        edges, which = _locate(self._parents, slots)
        self._cache.store(arrays, slots, logprobs, which, self._children[edges], self._ids[edges])
        self._score(slots, logits)
        found = [
            (t, i) for i, slot in enumerate(slots.tolist()) for t in self._sampling.get(slot, ())
        ]
        # Many choices of one prompt sample from one row, and each needs a copy of it.
        batch = max(1, _SAMPLED_NUMBERS // logits.shape[1])
        for first in range(0, len(found), batch):
            turns, places = zip(*found[first : first + batch], strict=True)
            self._sample(turns, logits, np.array(places))

    def _score(self, slots: Ints, logits: Array) -> None:
        """A prompt is never sampled, so its processed rows are its raw ones."""
        for turn, readout in self._scoring:
            here, which = _locate(turn.lane.path[turn.uncached], slots)
            if len(here):
                positions = turn.uncached[here]
                rows = self._in_mode([turn] * len(which), readout, logits, which)
                scores = read(self._arrays, rows, turn.lane.ids[positions + 1], readout)
                turn.prompt_rows.append((positions, scores))

    def _sample(self, turns: Sequence[Turn], logits: Array, which: Ints) -> None:
        arrays, lanes = self._arrays, [turn.lane for turn in turns]
        processed = distributions(arrays, logits[arrays.put(which)], lanes)
        tokens = draw(arrays, processed, lanes)
        alike: dict[Readout, list[int]] = {}
        for place, turn in enumerate(turns):
            turn.token = int(tokens[place])
            if (asked := turn.lane.task.logprobs) is not None:
                alike.setdefault(asked, []).append(place)
        for readout, places in alike.items():
            some = [turns[place] for place in places]
            if readout.logprobs_mode == "processed_logprobs":
                rows = processed[arrays.put(np.array(places))]
            else:
                rows = self._in_mode(some, readout, logits, which[places])
            scores = read(arrays, rows, tokens[places], readout)
            for index, turn in enumerate(some):
                turn.token_row = scores[index : index + 1]

    def _in_mode(
        self, turns: Sequence[Turn], readout: Readout, logits: Array, which: Ints
    ) -> Array:
        rows = logits[self._arrays.put(which)]
        if readout.logprobs_mode == "raw_logits":
            return rows
        scaled = readout.logprobs_mode == "scaled_logprobs"
        return temper(
            self._arrays, rows, [t.lane.task.sampling.temperature * scaled for t in turns]
        )


def _locate(wanted: Ints, slots: Ints) -> tuple[Ints, Ints]:
    """The indexes into `wanted` of those that are among `slots`, and their indexes there."""
    order = np.argsort(slots)
    places = order[np.minimum(np.searchsorted(slots, wanted, sorter=order), len(slots) - 1)]
    found = np.flatnonzero(slots[places] == wanted)
    return found, places[found]
