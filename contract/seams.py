"""Where a context ends and its candidates begin, in the model's own tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from logprobe.contract.backend import Backend
from logprobe.contract.errors import UnsupportedError
from logprobe.contract.jobs import ChatPrompt, Message, Prompt, TextPrompt, TokenPrompt

Candidate = str | Sequence[int]


@dataclass(frozen=True)
class Joint:
    """A context with one candidate. The last `ending` ids close the turn."""

    ids: tuple[int, ...]
    ending: int = 0


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items two sequences have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


async def join(
    backend: Backend, context: Prompt, candidates: Sequence[Candidate], *, end_of_turn: bool
) -> tuple[tuple[int, ...], list[Joint]]:
    """The context's own ids, and those of the context with each candidate."""
    if isinstance(context, ChatPrompt):
        return await _join_replies(backend, _opened(context), candidates, end_of_turn)
    own = await _open_ids(backend, context)
    joints = []
    for candidate in candidates:
        if not isinstance(candidate, str):
            ids = (*own, *candidate)
        elif isinstance(context, TextPrompt):
            ids = await _open_ids(backend, replace(context, text=context.text + candidate))
        else:
            ids = own + await _mid_text_ids(backend, candidate)
        joints.append(Joint(ids))
    return own, joints


async def _join_replies(
    backend: Backend, context: ChatPrompt, candidates: Sequence[Candidate], end_of_turn: bool
) -> tuple[tuple[int, ...], list[Joint]]:
    async def reply(text: str, *, closed: bool) -> tuple[int, ...]:
        return await _open_ids(backend, _with_reply(context, text, closed=closed))

    own = await _open_ids(backend, context)
    tail: tuple[int, ...] = ()  # all that the template writes after a reply
    if end_of_turn:
        sample = await reply("a", closed=True)
        tail = sample[shared_length(await reply("a", closed=False), sample) :]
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


def _opened(chat: ChatPrompt) -> ChatPrompt:
    """The chat up to where the reply goes on: a last message of the assistant's is a prefill."""
    prefill = chat.messages[-1].role == "assistant"
    return replace(chat, add_generation_prompt=not prefill, continue_final_message=prefill)


def _with_reply(chat: ChatPrompt, text: str, *, closed: bool) -> ChatPrompt:
    if chat.continue_final_message:
        messages = (*chat.messages[:-1], chat.messages[-1].extended(text))
    else:
        messages = (*chat.messages, Message("assistant", text))
    return replace(
        chat,
        messages=messages,
        add_generation_prompt=False,
        continue_final_message=not closed,
    )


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
    ids = tuple(map(int, await backend.tokenize(prompt)))
    if prompt.add_special_tokens and backend.tokenizer is not None:
        return ids[: len(ids) - len(backend.tokenizer.suffix_ids)]
    return ids


async def _mid_text_ids(backend: Backend, text: str) -> tuple[int, ...]:
    """The ids of `text` alone, without the space that SentencePiece puts at the start of one."""
    alone = await _open_ids(backend, TextPrompt(text, False))
    tokenizer = backend.tokenizer
    if tokenizer is not None and b"".join(tokenizer.pieces[i] for i in alone) == text.encode():
        return alone
    lead = await _open_ids(backend, TextPrompt("\n", False))
    led = await _open_ids(backend, TextPrompt("\n" + text, False))
    return led[len(lead) :] if led[: len(lead)] == lead else alone
