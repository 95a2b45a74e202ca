"""The engine's synchronous core: `add`, `step`, `cancel`."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from logprobe.contract import (
    Capabilities,
    ContextLengthError,
    LogprobeError,
    ModelError,
    Output,
    RequestError,
    Rows,
    Task,
)
from logprobe.engine_local.reader import StepReader
from logprobe.engine_local.runner import Runner, Step
from logprobe.engine_local.scheduler import Scheduler
from logprobe.engine_local.stream import Work

_log = logging.getLogger("logprobe.engine")


class Engine:
    """Computes every distinct token once, however many tasks share it. Not thread-safe."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.capabilities = Capabilities(
            context_length=runner.context_length,
            vocab_size=runner.vocab_size,
            images=runner.takes_images,
            token_masks=True,
            runner=runner.name,
            runner_note=runner.note,
            repeatable=runner.repeatable,
        )
        self.tokens_computed = 0
        """Tokens that went through the model, since the start."""
        self.rows_computed = 0
        """Rows that went through the head, since the start."""
        self._scheduler = Scheduler(runner)
        self._numbers = itertools.count()
        self._suspects: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._scheduler)

    @property
    def pinned_slots(self) -> int:
        return self._scheduler.tree.pinned

    def gauges(self) -> dict[str, int]:
        return self._scheduler.gauges()

    def add(self, tasks: Sequence[Task]) -> int:
        """Queues the tasks of one request, and gives the number that `step` will know it by."""
        for task in tasks:
            self._check(task)
        request = next(self._numbers)
        self._scheduler.add(request, tasks)
        return request

    def cancel(self, request: int) -> None:
        """Drops what is left of a request. One that is over is no error."""
        self._scheduler.cancel(request)

    def pause(self, request: int, paused: bool) -> None:
        """Sets a request aside, or takes it up again. Meanwhile it does not make `busy` true."""
        self._scheduler.pause(request, paused)

    def step(self) -> list[tuple[int, Output | LogprobeError]]:
        """Runs one forward, and gives its news by request. An error ends its request."""
        step, works = self._scheduler.plan(self._suspects.pop() if self._suspects else None)
        try:
            self._compute(step, works)
        except Exception as error:
            return [] if self.runner.shrink(error) else self._fail(works, error)
        for segment in step.segments:
            self._scheduler.tree.ready[segment.path[segment.start :]] = True
        outputs = [(work.stream.request, self._advance(work)) for work in works]
        return [(request, output) for request, output in outputs if output is not None]

    def run(self, tasks: Sequence[Task]) -> list[Output]:
        """Serves one request on an idle engine, and gives each task's outputs as one."""
        if self.busy:
            raise RuntimeError("The engine is serving other requests, whose outputs would be lost.")
        request = self.add(tasks)
        parts: list[list[Output]] = [[] for _ in tasks]
        try:
            while self.busy:
                for _, output in self.step():
                    if isinstance(output, LogprobeError):
                        raise output
                    parts[output.task].append(output)
        finally:
            self.cancel(request)
        return [join_outputs(outputs) for outputs in parts]

    def _check(self, task: Task) -> None:
        if not 1 <= task.score_from <= len(task.ids):
            raise RequestError(
                "The prompt needs a token before any that is scored.", param="prompt"
            )
        if task.images:
            self.capabilities.check_images("prompt")
        self.capabilities.check_ids((min(task.ids), max(task.ids)), "prompt")
        if len(task.ids) + task.max_tokens > self.runner.context_length:
            raise ContextLengthError(
                f"The model's context is {self.runner.context_length} tokens.", param="prompt"
            )

    def _compute(self, step: Step, works: Sequence[Work]) -> None:
        if not (step.segments or step.reads):
            return
        reader = StepReader(self.runner.arrays, self._scheduler.tree.rows, works)
        rows = 0
        for slots, logits in self.runner.run(step):
            if logits.shape != (len(slots), self.runner.vocab_size):
                raise ModelError(f"The model gave logits of the shape {tuple(logits.shape)}.")
            reader.take(slots, logits)
            rows += len(slots)
        self.runner.arrays.get()
        if rows != sum(len(read.positions) for read in step.reads):
            raise ModelError("The model did not give the rows that it was asked for.")
        self.rows_computed += rows
        redone = self.runner.redone
        for work in works if len(redone) else ():
            own = np.isin(redone, work.stream.path)
            work.computed = min(work.computed + int(own.sum()), len(work.stream.path))
            redone = redone[~own]

    def _fail(
        self, works: Sequence[Work], error: Exception
    ) -> list[tuple[int, Output | LogprobeError]]:
        requests = list(dict.fromkeys(work.stream.request for work in works))
        if len(requests) > 1:
            # Nothing of the step was published, so each can try alone: only the culprit fails.
            self._suspects = requests
            return []
        if not isinstance(error, LogprobeError):
            _log.error("A step failed.", exc_info=error)
            error = ModelError(
                f"The model failed with {type(error).__name__}; see the server's log."
            )
        self.cancel(requests[0])
        return [(requests[0], error)]

    def _advance(self, work: Work) -> Output | None:
        stream, task = work.stream, work.stream.task
        self.tokens_computed += work.computed
        stream.computed += work.computed
        self._collect_prompt_rows(work)
        if not work.ends_prompt:
            return None
        prompt_rows, cached = None, 0
        if stream.generated == 0:
            cached = max(0, len(task.ids) - stream.computed)
            if task.prompt_logprobs is not None:
                prompt_rows, stream.prompt_rows = Rows.join(stream.prompt_rows), []
        ids, rows = self._next_token(work) if work.samples else ([], None)
        stream.ids = np.append(stream.ids, np.array(ids, np.int64))
        finish: Literal["stop", "length"] | None = None
        if task.end_ids.intersection(ids):
            finish = "stop"
        elif stream.generated >= task.max_tokens:
            finish = "length"
        if finish:
            self._scheduler.finish(stream)
        return Output(
            task=stream.index,
            ids=ids,
            rows=rows,
            prompt_rows=prompt_rows,
            cached_tokens=cached,
            finish=finish,
        )

    def _collect_prompt_rows(self, work: Work) -> None:
        stream, cache = work.stream, self._scheduler.tree.rows
        first, until, readout = stream.next_row, work.rows_until, stream.task.prompt_logprobs
        if readout is None or until == first:
            return
        if cache.serves(readout):
            after = slice(first + 1, until + 1)
            rows = cache.rows(
                stream.path[first:until], stream.path[after], stream.ids[after], readout.k
            )
        else:
            positions, parts = zip(*work.prompt_rows, strict=True)
            rows = Rows.join(parts)[np.argsort(np.concatenate(positions))]
        stream.prompt_rows.append(rows)
        stream.next_row = until

    def _next_token(self, work: Work) -> tuple[list[int], Rows | None]:
        if work.token is not None:
            return [work.token], work.token_row
        cache, tip, readout = (
            self._scheduler.tree.rows,
            work.stream.path[-1:],
            work.stream.task.logprobs,
        )
        row = cache.best(tip, 0 if readout is None else readout.k)
        return row.ids.tolist(), None if readout is None else row


def join_outputs(outputs: Sequence[Output]) -> Output:
    """Folds the outputs of one task into one."""
    rows = [output.rows for output in outputs if output.rows is not None]
    return Output(
        task=outputs[0].task,
        ids=[token for output in outputs for token in output.ids],
        rows=Rows.join(rows) if rows else None,
        prompt_rows=outputs[0].prompt_rows,
        cached_tokens=outputs[0].cached_tokens,
        finish=outputs[-1].finish,
    )
