"""Reads a chat's reply as it grows, and says of each character which part it belongs to."""

from __future__ import annotations

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from logprobe.adapters.chat.style import END_THINK, HERMES, THINK, CallSyntax
from logprobe.contract.events import Part

T = TypeVar("T")
Reading = Generator[None, None, T]
"""Pauses whenever it needs more text."""
Words = Sequence[str]
"""Literal texts, each of which may follow white space."""

_SPACE = re.compile(r"[ \t\r\n]*")
_UNDECIDED = -1


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a reply may hold. `thinking` is "open" where the prompt has written `<think>`."""

    thinking: Literal["no", "may", "open"] = "no"
    syntax: CallSyntax = HERMES
    tools: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Section:
    """The reasoning, a stretch of the answer, or one call of the tool `calls`."""

    part: Part
    calls: str | None = None


class ReplyParser:
    """Its verdicts do not depend on how the text is cut into pieces.

    Whatever looks like a call and is not one, of a tool that was offered, stays in the answer.
    """

    def __init__(self, layout: Layout) -> None:
        self.marks: list[tuple[Section, str]] = []
        """For each character that is settled, its section, and itself unless it is markup."""
        self.section = Section("reasoning" if layout.thinking == "open" else "answer")
        self.whole_calls = 0
        self._layout = layout
        self._rest = ""
        self._ended = False
        self._reading = self._reply()

    def feed(self, text: str, *, last: bool = False) -> None:
        self._rest += text
        self._ended = last
        next(self._reading, None)

    def _reply(self) -> Reading[None]:
        layout, syntax = self._layout, self._layout.syntax
        if layout.thinking == "open":
            yield from self._reasoning(0)
        elif layout.thinking == "may" and (size := (yield from self._ahead([THINK]))):
            yield from self._reasoning(size)
        if layout.tools and not syntax.closer:
            _ = (yield from self._call([syntax.opener])) or (yield from self._call([]))
        tagged = bool(layout.tools and syntax.closer)
        while (yield from self._more()):
            if tagged and (yield from self._call([syntax.opener])):
                continue
            if self.section.part != "answer":
                self.section = Section("answer")
            self._take(max(1, _spaces(self._rest, 0)) if tagged else len(self._rest))

    def _reasoning(self, opener: int) -> Reading[None]:
        self.section = Section("reasoning")
        self._skip(opener)
        yield from self._skip_all("\n")
        while (yield from self._more()):
            if size := (yield from self._ahead([END_THINK])):
                self._skip(size)
                yield from self._skip_all("\n")
                return
            self._take(max(1, _spaces(self._rest, 0)))

    def _call(self, opener: Words) -> Reading[bool]:
        syntax, start = self._layout.syntax, [*opener, "{", '"name"', ":"]
        if not (yield from self._ahead(start)):
            return False
        for name in self._layout.tools:
            head = [*start, f'"{name}"', ",", f'"{syntax.key}"', ":", "{"]
            if size := (yield from self._ahead(head)):
                self.section = Section("tool_call", name)
                self._skip(size - 1)
                self.whole_calls += yield from self._arguments()
                for word in filter(None, ("}", syntax.closer)):
                    self._skip((yield from self._ahead([word], or_its_start=True)))
                if not (yield from self._ahead([syntax.opener])):
                    yield from self._skip_all(" \t\r\n")
                return True
        return False

    def _arguments(self) -> Reading[bool]:
        """Takes one JSON object, and says whether it came to its end."""
        depth, quoted, escaped = 0, False, False
        while (yield from self._more()):
            character = self._rest[0]
            self._take(1)
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                continue
            quoted = character == '"'
            depth += (character == "{") - (character == "}")
            if not depth:
                return True
        return False

    def _ahead(self, words: Words, *, or_its_start: bool = False) -> Reading[int]:
        """How many characters `words` take up, if they come next, and otherwise 0."""
        while (size := _match(self._rest, words)) == _UNDECIDED:
            if self._ended:
                return len(self._rest) if or_its_start else 0
            yield
        return size

    def _more(self) -> Reading[bool]:
        while not (self._rest or self._ended):
            yield
        return bool(self._rest)

    def _skip_all(self, characters: str) -> Reading[None]:
        while (yield from self._more()) and self._rest[0] in characters:
            self._skip(1)

    def _take(self, size: int) -> None:
        self.marks += [(self.section, character) for character in self._rest[:size]]
        self._rest = self._rest[size:]

    def _skip(self, size: int) -> None:
        self.marks += [(self.section, "")] * size
        self._rest = self._rest[size:]


def _match(text: str, words: Words) -> int:
    at = 0
    for word in words:
        at = _spaces(text, at)
        if not text.startswith(word, at):
            return _UNDECIDED if word.startswith(text[at : at + len(word)]) else 0
        at += len(word)
    return at


def _spaces(text: str, start: int) -> int:
    """Where the white space at `start` ends."""
    found = _SPACE.match(text, start)
    return found.end() if found else start
