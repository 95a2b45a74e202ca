"""Where a context ends and its candidates begin, in the model's own tokens."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from logprobe.contract.backend import Backend
from logprobe.contract.errors import RequestError, UnsupportedError
from logprobe.contract.jobs import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from logprobe.contract.likelihood.replies import SAMPLE, open_replies, unplaceable
from logprobe.contract.sequences import shared_length as shared_length
from logprobe.contract.tokenizer import Tokenizer

Candidate = str | Sequence[int]


@dataclass(frozen=True)
class Joint:
    """A context with one candidate. The last `ending` ids close the candidate."""

    ids: tuple[int, ...]
    ending: int = 0


@dataclass(frozen=True)
class PlainPrompt(TextPrompt):
    """Text whose only control tokens are the `controls`, as (start, end). Needs a tokenizer."""

    controls: tuple[tuple[int, int], ...] = ()


async def join(
    backend: Backend,
    context: Prompt,
    candidates: Sequence[Candidate],
    *,
    end: str = "",
    end_of_turn: bool,
) -> tuple[tuple[int, ...], list[Joint]]:
    """The context's own ids, and those of the context with each candidate."""
    if isinstance(context, ChatPrompt):
        return await _join_replies(backend, context, candidates, end_of_turn)
    own = await _open_ids(backend, context)

    async def followed_by(text: str) -> tuple[int, ...]:
        if isinstance(context, TextPrompt):
            return await _open_ids(backend, replace(context, text=context.text + text))
        return own + await _mid_text_ids(backend, text)

    end_ids = await _mid_text_ids(backend, end) if end else ()
    joints = []
    for candidate in candidates:
        if isinstance(candidate, str):
            bare = await followed_by(candidate)
            ids = await followed_by(candidate + end) if end else bare
        else:
            bare = (*own, *candidate)
            ids = bare + end_ids
        joints.append(Joint(ids, len(ids) - shared_length(bare, ids)))
    return own, joints


async def _join_replies(
    backend: Backend, context: ChatPrompt, candidates: Sequence[Candidate], end_of_turn: bool
) -> tuple[tuple[int, ...], list[Joint]]:
    replies = await open_replies(partial(_open_ids, backend), backend.tokenizer, context)
    own = replies.own

    async def reply(text: str, *, closed: bool) -> tuple[int, ...]:
        if (ids := await replies.ids(text, closed=closed)) is not None:
            return ids
        if text not in candidates:
            raise unplaceable()
        index = candidates.index(text)
        raise RequestError(
            f"The chat template cannot write candidate {index} without changing the prompt.",
            param=f"candidates[{index}]",
        )

    tail: tuple[int, ...] = ()  # all that the template writes after a reply
    if end_of_turn:
        sample = await reply(SAMPLE, closed=True)
        tail = sample[shared_length(await reply(SAMPLE, closed=False), sample) :]
        if not tail:
            raise UnsupportedError(
                "This model's chat template does not end a turn, so set 'end_of_turn' to false.",
                param="end_of_turn",
            )
    joints = []
    for candidate in candidates:
        if isinstance(candidate, str):
            ids = await reply(candidate, closed=end_of_turn)
        else:
            ids = (*own, *candidate, *tail)
        said = len(ids) - len(tail)
        if isinstance(candidate, str) and ids[said:] != tail:  # it merged with the reply's end
            said = shared_length(await reply(candidate, closed=False), ids)
        ending = _through_end_token(backend, ids[said:])
        joints.append(Joint(ids[: said + ending], ending))
    return own, joints


def _through_end_token(backend: Backend, tail: Sequence[int]) -> int:
    """How much of `tail` the model writes. What follows its end token is the template's."""
    if (tokenizer := backend.tokenizer) is not None:
        # A publisher may list only the end of the text as an end token, and not that of the turn.
        ends = tokenizer.end_ids.union(tokenizer.controls.values())
        return next((i for i, token in enumerate(tail, 1) if token in ends), len(tail))
    if tail[1:]:
        raise UnsupportedError(
            "This model does not say which token ends a turn, so set 'end_of_turn' to false.",
            param="end_of_turn",
        )
    return len(tail)


async def _open_ids(backend: Backend, prompt: Prompt) -> tuple[int, ...]:
    """The ids of `prompt`, without the end-of-text token that some tokenizers append."""
    if isinstance(prompt, TokenPrompt):
        return prompt.ids
    if isinstance(prompt, PlainPrompt) and backend.tokenizer is not None:
        return await asyncio.to_thread(_plain_ids, backend.tokenizer, prompt)
    ids = tuple(map(int, await backend.tokenize(prompt)))
    if prompt.add_special_tokens and backend.tokenizer is not None:
        return ids[: len(ids) - len(backend.tokenizer.suffix_ids)]
    return ids


def _plain_ids(tokenizer: Tokenizer, prompt: PlainPrompt) -> tuple[int, ...]:
    parts: list[str | int] = []
    done = 0
    for start, end in prompt.controls:
        parts += [prompt.text[done:start], tokenizer.controls[prompt.text[start:end]]]
        done = end
    ids = tuple(tokenizer.encode_parts([p for p in (*parts, prompt.text[done:]) if p != ""]))
    prefix = tuple(tokenizer.prefix_ids) if prompt.add_special_tokens else ()
    return ids if ids[: len(prefix)] == prefix else prefix + ids


async def _mid_text_ids(backend: Backend, text: str) -> tuple[int, ...]:
    """The ids of `text` alone, without the space that SentencePiece puts at the start of one."""
    alone = await _open_ids(backend, TextPrompt(text, False))
    tokenizer = backend.tokenizer
    if tokenizer is not None and b"".join(tokenizer.pieces[i] for i in alone) == text.encode():
        return alone
    lead = await _open_ids(backend, TextPrompt("\n", False))
    led = await _open_ids(backend, TextPrompt("\n" + text, False))
    return led[len(lead) :] if led[: len(lead)] == lead else alone
