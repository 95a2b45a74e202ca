"""Which streams hold slots, and what each step computes."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from logprobe.contract import Task
from logprobe.engine_local.row_cache import RowCache
from logprobe.engine_local.runner import Read, Runner, Segment, Step
from logprobe.engine_local.sampler import takes_best
from logprobe.engine_local.stream import NO_SLOTS, Stream, Work
from logprobe.engine_local.tree import PrefixTree, tree_keys

_STREAMS_PER_REQUEST = 256
"""Bounds the planning that one request adds to a step."""
_ROWS_PER_TOKEN = 4
"""Running the head alone on this many cached nodes counts as computing one token."""
_CHUNKS_ALONE, _CHUNKS_IN_COMPANY = 2, 8
"""One prompt takes at most a half of a step, since a newcomer must wait for the step to end, and
an eighth beside a request that is itself that short, since its answer waits for the rest."""


@dataclass(eq=False)
class _Request:
    waiting: deque[Stream]
    running: list[Stream] = field(default_factory=list)


class Scheduler:
    """Continuous batching over the prefix tree.

    A stream is admitted when its whole prompt fits, and its nodes enter the tree at once, so that
    siblings find them before they are computed. When a reply outgrows the room, the newest stream
    gives up its slots and waits; the oldest therefore always advances.
    """

    def __init__(self, runner: Runner) -> None:
        self.tree = PrefixTree(runner.slots, runner.vocab_size)
        self._runner = runner
        self._requests: dict[int, _Request] = {}
        self._paused: dict[int, _Request] = {}
        self._admitted: dict[Stream, None] = {}  # oldest first
        self._claimed = np.zeros(runner.slots, bool)  # by a segment of the step being planned
        self._read = np.zeros(runner.slots, bool)  # by a read of the step being planned

    def __bool__(self) -> bool:
        return bool(self._requests)

    def add(self, request: int, tasks: Sequence[Task]) -> None:
        streams = deque(Stream(request, index, task) for index, task in enumerate(tasks))
        if streams:
            self._requests[request] = _Request(streams)

    def gauges(self) -> dict[str, int]:
        requests = (*self._requests.values(), *self._paused.values())
        return {
            "choices_running": len(self._admitted),
            "choices_waiting": sum(len(request.waiting) for request in requests),
            "cache_slots": self.tree.slots,
            "cache_slots_pinned": self.tree.pinned,
        }

    def pause(self, request: int, paused: bool) -> None:
        """A paused request holds no slots. It goes on later from what the cache has kept."""
        if paused and request in self._requests:
            for stream in self._requests[request].running[::-1]:
                self._unseat(stream)
            self._paused[request] = self._requests.pop(request)
        elif not paused and request in self._paused:
            self._requests[request] = self._paused.pop(request)

    def cancel(self, request: int) -> None:
        self._paused.pop(request, None)
        if request in self._requests:
            for stream in list(self._requests[request].running):
                self._release(stream)
            del self._requests[request]

    def finish(self, stream: Stream) -> None:
        self._release(stream)
        request = self._requests[stream.request]
        if not (request.running or request.waiting):
            del self._requests[stream.request]

    def plan(self, only: int | None = None) -> tuple[Step, list[Work]]:
        """The next step, of all requests or of `only` one."""
        self._seat_new_tokens()
        self._admit()
        requests = [r for key, r in self._requests.items() if r.running and only in (None, key)]
        # Each request gets an equal share of the step; what a small one leaves goes to the rest.
        backlogs = {request: self._backlog(request) for request in requests}
        requests.sort(key=backlogs.__getitem__)
        segments: list[Segment] = []
        reads: list[Read] = []
        works: list[Work] = []
        budget = self._runner.step_tokens
        chunk = -(-budget // _CHUNKS_IN_COMPANY)
        if len(requests) < 2 or backlogs[requests[0]] > chunk:
            chunk = -(-budget // _CHUNKS_ALONE)
        for place, request in enumerate(requests):
            left = share = max(0, -(-budget // (len(requests) - place)))
            for stream in request.running:
                left -= self._add_work(stream, min(max(left, 0), chunk), segments, reads, works)
            budget -= share - left
        for segment in segments:
            self._claimed[segment.path[segment.start :]] = False
        for read in reads:
            self._read[read.path[read.positions]] = False
        return Step(segments, reads), works

    def _add_work(
        self,
        stream: Stream,
        budget: int,
        segments: list[Segment],
        reads: list[Read],
        works: list[Work],
    ) -> int:
        """Gives the work's cost, in tokens."""
        path, ids, rows = stream.path, stream.ids, self.tree.rows
        # Ancestors are computed before their descendants, so the covered nodes are a prefix.
        start = int(np.count_nonzero(self.tree.ready[path] | self._claimed[path]))
        decoding = stream.generated > 0 and start >= len(path) - 1
        whole = decoding or (budget > 0 and not self._runner.reuses_prefixes)
        end = len(path) if whole else min(len(path), start + budget)
        images = stream.task.images
        if end > start and any(image.start < end and start < image.end for image in images):
            # A token of an image may see those after it, so none can wait for a later step.
            end = max(end, images[-1].end)

        until = max(stream.next_row, min(end, stream.last_row))
        uncached = paid = np.arange(stream.next_row, until)
        readout = stream.task.prompt_logprobs
        if len(uncached) and readout is not None and rows.serves(readout):
            uncached = uncached[~rows.knows(path[uncached], path[uncached + 1], ids[uncached + 1])]
            paid = uncached[~self._read[path[uncached]]]  # a sibling pays for the others
        if len(paid) > (most := max(budget * _ROWS_PER_TOKEN, end - start)):
            until, paid = int(paid[most]), paid[:most]
            uncached = uncached[uncached < until]

        ends_prompt = end == len(path) and until == stream.last_row
        if end == start and until == stream.next_row and not ends_prompt:
            return 0
        computed = end - start
        if computed:
            shown = tuple(image for image in images if image.end <= end)
            segments.append(Segment(path[:end], ids[:end], start, shown, stream.task.cache_salt))
            self._claimed[path[start:end]] = True
            if not (decoding or self._runner.reuses_prefixes):
                computed = end
        work = Work(stream, computed, until, uncached, ends_prompt)

        wanted = uncached
        if work.samples and not (samples_from_cache(stream, rows) and rows.has_top(path[-1])):
            wanted = np.append(wanted, len(path) - 1)
        if len(wanted := wanted[~self._read[path[wanted]]]):
            reads.append(Read(path, ids, wanted, stream.task.cache_salt))
            self._read[path[wanted]] = True
        works.append(work)
        return max(computed, len(paid) // _ROWS_PER_TOKEN)

    def _backlog(self, request: _Request) -> int:
        return sum(
            int(np.count_nonzero(~self.tree.ready[stream.path])) for stream in request.running
        )

    def _seat_new_tokens(self) -> None:
        for stream in list(self._admitted):
            if stream in self._admitted and stream.task.halt.is_set:
                self.finish(stream)
            while stream in self._admitted and len(stream.path) < len(stream.ids):
                path = self.tree.extend(stream.path, stream.ids[len(stream.path) :].tolist())
                if path is not None:
                    stream.path = path
                else:
                    self._unseat(next(reversed(self._admitted)))

    def _admit(self) -> None:
        for request in sorted(self._requests.values(), key=lambda request: len(request.running)):
            while request.waiting and len(request.running) < _STREAMS_PER_REQUEST:
                if len(self._admitted) == self._runner.most_streams:
                    return
                stream = request.waiting[0]
                keys = tree_keys(stream.ids, stream.task.images)
                # One spare slot for each running stream, or the newcomer would be the next to go.
                path = self.tree.extend(NO_SLOTS, keys, len(self._admitted), stream.task.cache_salt)
                if path is None:
                    return  # nobody overtakes, so a long prompt cannot starve
                stream.path = path
                request.running.append(request.waiting.popleft())
                self._admitted[stream] = None

    def _unseat(self, stream: Stream) -> None:
        self._release(stream)
        self._requests[stream.request].waiting.appendleft(stream)

    def _release(self, stream: Stream) -> None:
        self.tree.release(stream.path)
        stream.path = NO_SLOTS
        self._requests[stream.request].running.remove(stream)
        del self._admitted[stream]


def samples_from_cache(stream: Stream, rows: RowCache) -> bool:
    """Whether the stream's next token, and all that is reported of it, is in a reduced row."""
    readout = stream.task.logprobs
    return takes_best(stream.task, stream.generated) and (readout is None or rows.serves(readout))
