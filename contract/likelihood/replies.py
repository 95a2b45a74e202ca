"""A reply as the chat template writes it, after the very prompt that generation would see.

A finished chat need not start with its own generation prompt: a template may write the system
message into the last turn only, or open a reasoning block only when it asks for a reply. The reply
is then put after the generation prompt.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from logprobe.contract.errors import UnsupportedError
from logprobe.contract.jobs import ChatPrompt, Message
from logprobe.contract.sequences import shared_length as shared_length
from logprobe.contract.tokenizer import Tokenizer

Ids = tuple[int, ...]
Encode = Callable[[ChatPrompt], Awaitable[Ids]]

SAMPLE = "a"
_MARK = "zqxjv"


@dataclass(frozen=True)
class Replies:
    """`own` is the prompt. `stale` is what a finished chat has in its place, where they differ.

    `ending` closes a reply where the template writes nothing until the next turn.
    """

    encode: Encode
    tokenizer: Tokenizer | None
    chat: ChatPrompt
    own: Ids
    stale: bytes | None = None
    ending: Ids = ()

    async def ids(self, text: str, *, closed: bool) -> Ids | None:
        """The prompt with the reply `text`, or None if that reply changes what is before it."""
        ids = await self.encode(_with_reply(self.chat, text, closed=closed))
        ids += self.ending if closed else ()
        if self.tokenizer is None:
            kept = self.chat.continue_final_message or _nearly_starts(ids, self.own)
        elif self.stale is None:
            kept = _nearly_starts(ids, self.own) or _spells_on(self.tokenizer, ids, self.own)
        else:
            return _grafted(self.tokenizer, self.own, self.stale, ids)
        return ids if kept else None


async def open_replies(encode: Encode, tokenizer: Tokenizer | None, chat: ChatPrompt) -> Replies:
    """A last message of the assistant's is a prefill. Raises `UnsupportedError`.

    Otherwise a reply follows the model's reasoning, which is left empty.
    """
    prefill = chat.messages[-1].role == "assistant"
    chat = replace(
        chat, add_generation_prompt=not prefill, continue_final_message=prefill, skip_reasoning=True
    )
    own = await encode(chat)
    sample = await encode(_with_reply(chat, SAMPLE, closed=False))
    ending = await _ending(encode, tokenizer, chat, sample) if tokenizer else ()
    replies = Replies(encode, tokenizer, chat, own, ending=ending)
    if tokenizer is None:
        if prefill or sample[: len(own)] == own:
            return replies
        # An empty reply has nothing to merge with the prompt's last token.
        if (await encode(_with_reply(chat, "", closed=True)))[: len(own)] == own:
            return replies
    elif _spells_on(tokenizer, sample, own):
        return replies
    elif not prefill and (lead := await _lead(encode, tokenizer, chat)) is not None:
        written, end = _spell(tokenizer, sample), lead + SAMPLE.encode()
        if written.endswith(end) and _extended(tokenizer, own, b"") == own:
            return replace(replies, stale=written.removesuffix(end))
    raise unplaceable()


def unplaceable() -> UnsupportedError:
    return UnsupportedError(
        "This model's chat template writes a finished reply after another prompt than the one "
        "that asks for it, so where a reply starts is not known. Send the prompt as text, or end "
        "the messages with a prefill.",
        param="prompt",
    )


async def _ending(encode: Encode, tokenizer: Tokenizer, chat: ChatPrompt, sample: Ids) -> Ids:
    """The end token with which the next turn starts, if a finished chat has none, as in GLM's."""
    closed = _with_reply(chat, SAMPLE, closed=True)
    if await encode(closed) != sample:
        return ()
    turns = (Message("user", "Hi"), Message("assistant", _MARK), Message("user", "Hi"))
    after = _spell(tokenizer, await encode(replace(closed, messages=turns)))
    after = after.partition(_MARK.encode())[2].lstrip()
    return tuple(end for end in tokenizer.end_ids if after.startswith(tokenizer.pieces[end]))[:1]


async def _lead(encode: Encode, tokenizer: Tokenizer, chat: ChatPrompt) -> bytes | None:
    """What the template writes before a reply and the generation prompt does not."""
    *earlier, last = (replace(message, parts=()) for message in chat.messages)
    probe = replace(chat, messages=(*earlier, replace(last, content=_MARK)))
    asked = _spell(tokenizer, await encode(probe))
    written = _spell(tokenizer, await encode(_with_reply(probe, SAMPLE, closed=False)))
    if not (_MARK.encode() in asked and _MARK.encode() in written):
        return None
    asked, written = (text.rpartition(_MARK.encode())[2] for text in (asked, written))
    written = written.removesuffix(SAMPLE.encode())
    return written.removeprefix(asked) if written.startswith(asked) else b""


def _grafted(tokenizer: Tokenizer, own: Ids, stale: bytes, ids: Ids) -> Ids | None:
    """`ids` with `own` in place of the `stale` that they start with."""
    if not _spell(tokenizer, ids).startswith(stale):
        return None
    controls = set(tokenizer.controls.values())
    stop = size = 0
    while stop < len(ids) and (size < len(stale) or ids[stop] not in controls):
        size += len(tokenizer.pieces[ids[stop]])
        stop += 1
    head = _extended(tokenizer, own, _spell(tokenizer, ids[:stop]).removeprefix(stale))
    return None if head is None else head + ids[stop:]


def _extended(tokenizer: Tokenizer, own: Ids, more: bytes) -> Ids | None:
    """`own` and `more` tokenised together, from the last control token, which no merge crosses."""
    controls = set(tokenizer.controls.values())
    start = max((i for i, token in enumerate(own) if token in controls), default=-1)
    anchor, kept = (own[start : start + 1], own[:start]) if start >= 0 else ((), ())
    data = _spell(tokenizer, own[start + 1 :]) + more
    text = data.decode(errors="replace")
    for each in (text, text.removeprefix(" ")):  # SentencePiece may put that space back
        ids = tuple(tokenizer.encode_parts([*anchor, each] if each else anchor))
        if _spell(tokenizer, ids[len(anchor) :]) == data:
            return kept + ids
    return None


def _nearly_starts(ids: Ids, own: Ids) -> bool:
    return shared_length(own, ids) >= len(own) - 1


def _spells_on(tokenizer: Tokenizer, ids: Ids, own: Ids) -> bool:
    same = shared_length(own, ids)
    return _spell(tokenizer, ids[same:]).startswith(_spell(tokenizer, own[same:]))


def _spell(tokenizer: Tokenizer, ids: Ids) -> bytes:
    return b"".join(tokenizer.pieces[token] for token in ids)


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
