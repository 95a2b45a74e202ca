"""A task's state as it goes through the engine."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

import numpy as np

from logprobe.contract import Rows, Task
from logprobe.contract.rows import Ints

NO_SLOTS: Ints = np.empty(0, np.int64)


class Stream:
    """Holds tokens and progress, so that it can give up its path and take it again later."""

    def __init__(self, request: int, index: int, task: Task) -> None:
        self.request = request
        self.index = index
        self.task = task
        self.ids: Ints = np.array(task.ids, np.int64)
        """The prompt, and the reply so far."""
        self.path = NO_SLOTS
        """The pinned slots of `ids`; empty while the stream waits."""
        self.seed = secrets.randbits(64) if task.sampling.seed is None else task.sampling.seed
        self.last_row = len(task.ids) - 1
        """The rows from `next_row` up to here score the prompt."""
        self.next_row = self.last_row if task.prompt_logprobs is None else task.score_from - 1
        self.prompt_rows: list[Rows] = []
        self.computed = 0
        """Tokens that were computed for this stream and not found in the tree."""

    @property
    def generated(self) -> int:
        return len(self.ids) - len(self.task.ids)


@dataclass(eq=False)
class Work:
    """A stream's part in one step. Nothing reaches the stream unless the whole step succeeds."""

    stream: Stream
    computed: int
    rows_until: int
    """The step scores the prompt's rows from `stream.next_row` up to here."""
    uncached: Ints
    """Those of them that need the head."""
    ends_prompt: bool
    """After this step every token of the stream is computed and scored."""
    prompt_rows: list[tuple[Ints, Rows]] = field(default_factory=list)
    """Positions and their rows, for a readout that the row cache does not serve."""
    token: int | None = None
    token_row: Rows | None = None

    @property
    def samples(self) -> bool:
        return self.ends_prompt and self.stream.task.max_tokens > 0
