"""Checks the messages that a Python caller gives, and turns them into a chat prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from logprobe.contract import ChatPrompt, Message, RequestError
from logprobe.contract.jobs import Image

_ROLES = ("system", "user", "assistant")


def chat_prompt(messages: Sequence[Mapping[str, Any]]) -> ChatPrompt:
    if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
        raise RequestError(
            "The context must be a text, or a list of messages that each have just a 'content' "
            f"and a 'role' among {', '.join(_ROLES)}.",
            param="context",
        )
    return ChatPrompt(messages=tuple(_message(m["role"], m["content"]) for m in messages))


def _is_message(value: object) -> bool:
    keys = {"role", "content"}
    return isinstance(value, Mapping) and value.keys() == keys and value["role"] in _ROLES


def _message(role: str, content: object) -> Message:
    parts = tuple(map(_part, content if isinstance(content, list | tuple) else [content]))
    texts = [part for part in parts if isinstance(part, str)]
    return Message(role, "\n".join(texts), parts=parts if len(texts) < len(parts) else ())


def _part(part: object) -> str | Image:
    if isinstance(part, str):
        return part
    if isinstance(part, bytes | Path):
        return Image(part if isinstance(part, bytes) else part.read_bytes())
    raise RequestError(
        f"A message holds texts, and images as a Path or bytes, not a {type(part).__name__}.",
        param="context",
    )
