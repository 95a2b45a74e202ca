"""What a server that speaks in token ids must supply. `TokenProxy` does the rest."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Literal

from logprobe.adapters.remote.failures import gave_up
from logprobe.adapters.remote.rows import Row
from logprobe.adapters.remote.traits import Traits
from logprobe.adapters.remote.upstream import CONNECTIONS, Upstream
from logprobe.contract import Readout, Task, Tokenizer
from logprobe.contract.shapes import ChoiceFormat, RegexFormat


@dataclass(frozen=True)
class Burst:
    """Some generated tokens, with a row for each if the task has `logprobs`."""

    ids: Sequence[int]
    rows: Sequence[Row] = ()
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int = 0


@dataclass(frozen=True)
class Scores:
    """The raw rows of a prompt. `following` is the likeliest next token, if it came free."""

    rows: Sequence[Row]
    cached_tokens: int = 0
    following: Burst | None = None


class TokenDialect(ABC):
    """Its constructor asks the upstream about itself. Its methods run within `reading`."""

    upstream: Upstream
    model: str
    tokenizer: Tokenizer
    traits: Traits
    places = CONNECTIONS

    @abstractmethod
    def generate(self, task: Task) -> AsyncGenerator[Burst, None]:
        """May run past the task's `end_ids`, and report values as the sampler left them."""

    @abstractmethod
    async def score(self, task: Task, start: int, readout: Readout) -> Scores:
        """The rows of `task.ids[start:]`, of which there is one at least. `start` is not 0."""

    def check(self, task: Task) -> None:  # noqa: B027 (most servers take any ids)
        """Refuses what this server alone cannot do, before any of a request is sent."""


def as_regex(format: RegexFormat | ChoiceFormat) -> str:
    """For a server without choices. `re.escape` also escapes what other engines do not allow."""
    if isinstance(format, RegexFormat):
        return format.pattern
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in format.choices)
    return f"({'|'.join(escaped)})"


def finish_of(reason: object, *stops: str) -> Literal["stop", "length"] | None:
    if reason is None:
        return None
    if reason == "length":
        return "length"
    if reason in ("stop", *stops):
        return "stop"
    raise gave_up()
