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
from logprobe.engine_local.sampler import distribution, draw
from logprobe.engine_local.scheduler import samples_from_cache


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
        for turn, readout in self._scoring:
            here, which = _locate(turn.lane.path[turn.uncached], slots)
            if len(here):
                positions = turn.uncached[here]
                rows = self._in_mode(turn, readout, logits, logprobs, which)
                scores = read(arrays, rows, turn.lane.ids[positions + 1], readout)
                turn.prompt_rows.append((positions, scores))
        for index, slot in enumerate(slots.tolist()):
            for turn in self._sampling.get(slot, ()):
                self._sample(turn, logits, logprobs, index)

    def _sample(self, turn: Turn, logits: Array, logprobs: Array, index: int) -> None:
        arrays, lane = self._arrays, turn.lane
        processed = distribution(arrays, logits[index], lane.task, lane.ids)
        turn.token = draw(arrays, processed, lane.seed, lane.generated)
        if (readout := lane.task.logprobs) is not None:
            if readout.logprobs_mode == "processed_logprobs":
                rows = processed[None]
            else:
                rows = self._in_mode(turn, readout, logits, logprobs, np.array([index]))
            turn.token_row = read(arrays, rows, np.array([turn.token]), readout)

    def _in_mode(
        self, turn: Turn, readout: Readout, logits: Array, logprobs: Array, which: Ints
    ) -> Array:
        """A prompt is never sampled, so its processed rows are its raw ones."""
        index = self._arrays.put(which)
        temperature = turn.lane.task.sampling.temperature
        if readout.logprobs_mode == "raw_logits":
            return logits[index]
        if readout.logprobs_mode == "scaled_logprobs" and temperature not in (0, 1):
            return temper(self._arrays, logits[index], temperature)
        return logprobs[index]


def _locate(wanted: Ints, slots: Ints) -> tuple[Ints, Ints]:
    """The indexes into `wanted` of those that are among `slots`, and their indexes there."""
    order = np.argsort(slots)
    places = order[np.minimum(np.searchsorted(slots, wanted, sorter=order), len(slots) - 1)]
    found = np.flatnonzero(slots[places] == wanted)
    return found, places[found]
