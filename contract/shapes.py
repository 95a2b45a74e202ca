"""What a reply can be held to: a format for its text, and tools that it may call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

FormatKind = Literal["json", "regex", "choice"]
ToolMode = Literal["none", "auto", "required"]
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class JsonFormat:
    """JSON that is valid under `schema`. `strict` is the client's own, for a hosted API."""

    kind: ClassVar[FormatKind] = "json"
    schema: Schema
    strict: bool | None = None


@dataclass(frozen=True)
class RegexFormat:
    """A text that `pattern` matches from end to end."""

    kind: ClassVar[FormatKind] = "regex"
    pattern: str


@dataclass(frozen=True)
class ChoiceFormat:
    """Exactly one of `choices`."""

    kind: ClassVar[FormatKind] = "choice"
    choices: tuple[str, ...]


Format = JsonFormat | RegexFormat | ChoiceFormat


@dataclass(frozen=True)
class Tool:
    """A function. `strict` holds its arguments to `parameters` even in a call that is optional."""

    name: str
    parameters: Schema
    description: str | None = None
    strict: bool = False

    def declaration(self) -> dict[str, Any]:
        """In OpenAI's form, which chat templates read too."""
        described = {} if self.description is None else {"description": self.description}
        function = {"name": self.name, **described, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    """A call that was made earlier in a chat. `arguments` is the text of a JSON object."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ToolChoice:
    """Whether the reply calls tools. `among` are those of the prompt's that it may call."""

    mode: ToolMode = "none"
    among: tuple[Tool, ...] = ()
    parallel: bool = True
