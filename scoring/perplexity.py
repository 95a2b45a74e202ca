"""How likely a whole text is, however long."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from logprobe.contract import (
    ZERO_PROBABILITY,
    Backend,
    Job,
    ModelError,
    Readout,
    RequestError,
    Started,
    TextPrompt,
    Tokenizer,
    TokenPrompt,
    UnsupportedError,
)
from logprobe.contract.audit import score_prompts
from logprobe.contract.special_tokens import added_around

_WINDOWS_AT_ONCE = 4


@dataclass(frozen=True)
class TextScore:
    """`logprob` is the sum, in nats, over the `tokens` that were scored."""

    logprob: float
    tokens: int
    perplexity: float
    bits_per_byte: float


@dataclass(frozen=True)
class _Tokens:
    """`lead` opens every window and is not scored. With none, `own[0]` cannot be scored."""

    lead: Sequence[int]
    own: Sequence[int]


async def score_text(backend: Backend, text: str) -> TextScore:
    """Scores each token once. Raises `RequestError` for a text that has none to score."""
    if not text:
        raise RequestError("The text is empty.", param="prompt")
    tokens = await _tokenize(backend, text)
    jobs = _jobs(backend, text, tokens)
    logprob, count, size = 0.0, 0, len(text.encode())
    while batch := list(itertools.islice(jobs, _WINDOWS_AT_ONCE)):
        for scored in await score_prompts(backend, batch):
            values = scored.rows.logprobs.astype(np.float64)
            if (values <= ZERO_PROBABILITY).any():
                raise ModelError(
                    "The model gave a token of the text probability zero, or none at all."
                )
            if len(values) and not count and not (tokens and tokens.lead):
                size -= _unscored_bytes(scored.started, text.encode())
            logprob += float(values.sum())
            count += len(values)
    if not (count and size):
        raise RequestError("The text has no token that this model can score.", param="prompt")
    if -logprob / count > math.log(np.finfo(np.float64).max):
        raise ModelError("The text is too unlikely for its perplexity to be a number.")
    return TextScore(logprob, count, math.exp(-logprob / count), -logprob / math.log(2) / size)


def windows(count: int, room: int, first: int) -> Iterator[tuple[int, int, int]]:
    """Covers the tokens from `first` to `count` with spans of at most `room`.

    Gives (start, score from, end). Each span after the first is full, and at least half of it is
    context that was scored before.
    """
    done = first
    while done < count:
        end = min(count, room if done == first else done + max(1, room // 2))
        yield max(0, end - room), done, end
        done = end


async def _tokenize(backend: Backend, text: str) -> _Tokens | None:
    """None where the backend takes only text."""
    if not backend.capabilities.token_ids:
        return None
    if (tokenizer := backend.tokenizer) is not None:
        return _Tokens(_lead(tokenizer), await asyncio.to_thread(_plain_ids, tokenizer, text))
    try:
        own = await backend.tokenize(TextPrompt(text, add_special_tokens=False))
        whole = await backend.tokenize(TextPrompt(text))
    except UnsupportedError:
        return None
    added = added_around(own, whole)
    return _Tokens(added[0] if added else (), own)


def _lead(tokenizer: Tokenizer) -> Sequence[int]:
    """What a text's first token is conditioned on: the BOS, or else the end of another text."""
    spellings = (tokenizer.special_tokens.get(role, "") for role in ("bos_token", "eos_token"))
    known = [tokenizer.controls[each] for each in spellings if each in tokenizer.controls]
    return tokenizer.prefix_ids or known[:1]


def _plain_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """A control token's spelling in the data is text like any other."""
    ids = tokenizer.encode(text)
    if set(tokenizer.controls.values()).isdisjoint(ids):
        return ids
    try:
        return tokenizer.encode_parts([text])
    except UnsupportedError as error:  # this text's fault, and no reason to give up on the others
        raise RequestError(error.message, param="prompt") from error


def _jobs(backend: Backend, text: str, tokens: _Tokens | None) -> Iterator[Job]:
    if tokens is None:
        yield Job(prompt=TextPrompt(text), max_tokens=0, prompt_logprobs=Readout())
        return
    lead, own = tokens.lead, tokens.own
    context = backend.capabilities.context_length
    room = len(own) if context is None else max(1, context - len(lead))
    for start, first, end in windows(len(own), room, first=0 if lead else 1):
        yield Job(
            prompt=TokenPrompt((*lead, *own[start:end])),
            max_tokens=0,
            prompt_logprobs=Readout(),
            score_from=len(lead) + first - start,
        )


def _unscored_bytes(started: Started, data: bytes) -> int:
    """A first token that is the text's own has no score, so its bytes have no share in the bits."""
    piece = started.pieces[started.ids[0]]
    spellings = (piece, piece.removeprefix(b" "))  # SentencePiece adds a space
    return next((len(each) for each in spellings if data.startswith(each)), 0)
