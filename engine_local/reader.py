"""Takes from each chunk of a step's logits what the row cache and the streams need."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from logprobe.contract import Readout
from logprobe.contract.rows import Ints
from logprobe.engine_local.arrays import Array, Arrays
from logprobe.engine_local.reductions import normalize, read, temper
from logprobe.engine_local.row_cache import RowCache
from logprobe.engine_local.sampler import distributions, draw
from logprobe.engine_local.scheduler import samples_from_cache
from logprobe.engine_local.stream import NO_SLOTS, Work

_SAMPLED_NUMBERS = 2**22


class StepReader:
    """Lives for one step. Results go to the row cache where it serves, and else to each `Work`."""

    def __init__(self, arrays: Arrays, cache: RowCache, works: Sequence[Work]) -> None:
        self._arrays = arrays
        self._cache = cache
        self._scoring: list[tuple[Work, Readout]] = []
        self._sampling: dict[int, list[Work]] = {}
        edges = [np.stack([NO_SLOTS] * 3)]
        for work in works:
            stream, at = work.stream, work.uncached
            readout = stream.task.prompt_logprobs
            if len(at) and readout is not None:
                if cache.serves(readout):
                    edges.append(
                        np.stack([stream.path[at], stream.path[at + 1], stream.ids[at + 1]])
                    )
                else:
                    self._scoring.append((work, readout))
            if work.samples and not samples_from_cache(stream, cache):
                self._sampling.setdefault(int(stream.path[-1]), []).append(work)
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
            works, places = zip(*found[first : first + batch], strict=True)
            self._sample(works, logits, np.array(places))

    def _score(self, slots: Ints, logits: Array) -> None:
        """A prompt is never sampled, so its processed rows are its raw ones."""
        for work, readout in self._scoring:
            here, which = _locate(work.stream.path[work.uncached], slots)
            if len(here):
                positions = work.uncached[here]
                rows = self._in_mode([work] * len(which), readout, logits, which)
                scores = read(self._arrays, rows, work.stream.ids[positions + 1], readout)
                work.prompt_rows.append((positions, scores))

    def _sample(self, works: Sequence[Work], logits: Array, which: Ints) -> None:
        arrays, streams = self._arrays, [work.stream for work in works]
        processed = distributions(arrays, logits[arrays.put(which)], streams)
        tokens = draw(arrays, processed, streams)
        alike: dict[Readout, list[int]] = {}
        for place, work in enumerate(works):
            work.token = int(tokens[place])
            if (asked := work.stream.task.logprobs) is not None:
                alike.setdefault(asked, []).append(place)
        for readout, places in alike.items():
            some = [works[place] for place in places]
            if readout.logprobs_mode == "processed_logprobs":
                rows = processed[arrays.put(np.array(places))]
            else:
                rows = self._in_mode(some, readout, logits, which[places])
            scores = read(arrays, rows, tokens[places], readout)
            for index, work in enumerate(some):
                work.token_row = scores[index : index + 1]

    def _in_mode(
        self, works: Sequence[Work], readout: Readout, logits: Array, which: Ints
    ) -> Array:
        rows = logits[self._arrays.put(which)]
        if readout.logprobs_mode == "raw_logits":
            return rows
        scaled = readout.logprobs_mode == "scaled_logprobs"
        return temper(
            self._arrays, rows, [t.stream.task.sampling.temperature * scaled for t in works]
        )


def _locate(wanted: Ints, slots: Ints) -> tuple[Ints, Ints]:
    """The indexes into `wanted` of those that are among `slots`, and their indexes there."""
    order = np.argsort(slots)
    places = order[np.minimum(np.searchsorted(slots, wanted, sorter=order), len(slots) - 1)]
    found = np.flatnonzero(slots[places] == wanted)
    return found, places[found]
