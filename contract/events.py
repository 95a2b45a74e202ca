"""What a backend answers: for each job one `Started`, any number of `Generated`, one `Finished`.

`job` is the job's index. The events of different jobs may interleave in any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from logprobe.contract.rows import Rows

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
Part = Literal["reasoning", "answer", "tool_call"]


@dataclass(frozen=True, kw_only=True)
class Started:
    """The prompt has been read.

    `text` is a text prompt as sent, or an id prompt spelled out. It is empty for a chat, and may
    be for ids of which only an end is scored, with no echo and no reply.
    `offsets` says where each token starts in it, in code points, if the job asked for `echo`.
    `rows` holds the scores that `prompt_logprobs` asked for, one for each index into `ids` that
    `scored` lists; the other tokens, such as the first, have none. Nor have those at
    `image_positions`, which stand for parts of an image.
    """

    job: int
    text: str = ""
    ids: Sequence[int] = ()
    offsets: Sequence[int] = ()
    rows: Rows | None = None
    scored: Sequence[int] = ()
    image_positions: Sequence[int] = ()
    pieces: Sequence[bytes] = field(default=(), repr=False)
    """Each token's own bytes, by id."""


@dataclass(frozen=True, kw_only=True)
class Generated:
    """Text that is final, with the tokens that spell it.

    Every sampled token is sent once. The last `hidden` of `ids` put no byte into the text: they
    are an end token, or lie within a stop string. `offsets` count code points from the start of
    the completion. `rows` has one row for each of `ids`, if the job asked for `logprobs`.

    Where a chat's reply can hold more than an answer, `part` says what the text and the tokens
    belong to. Markup, such as `<think>`, then has tokens and no text. A call's first event names
    the tool in `calls`, and the call's text is its arguments.
    """

    job: int
    text: str
    ids: Sequence[int] = ()
    offsets: Sequence[int] = ()
    hidden: int = 0
    rows: Rows | None = None
    pieces: Sequence[bytes] = field(default=(), repr=False)
    """Each token's own bytes, by id. A backend that has no ids numbers the tokens as it likes."""
    part: Part | None = None
    calls: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finished:
    """The job is over. `cached_tokens` are those of its prompt that were not computed for it."""

    job: int
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    weights_version: str | None = None
    """What the server behind a proxy calls the weights that it used, where it tells."""


Event = Started | Generated | Finished
