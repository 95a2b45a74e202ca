"""How a model's chat template writes tool calls and reasoning, and what it is given to render."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from logprobe.contract import ChatPrompt, LogprobeError, Message, RequestError, Tokenizer
from logprobe.contract.shapes import Tool, ToolCall

THINK, END_THINK = "<think>", "</think>"

Json = dict[str, Any]


@dataclass(frozen=True)
class CallSyntax:
    """A call is `opener {"name": NAME, key: ARGUMENTS} closer`.

    One without a closer is the whole reply, and may leave its opener out.
    """

    opener: str
    key: str
    closer: str = ""

    def write(self, call: ToolCall) -> str:
        body = _dump({"name": call.name, self.key: _arguments(call)})
        return f"{self.opener}\n{body}\n{self.closer}" if self.closer else body


HERMES = CallSyntax("<tool_call>", "arguments", "</tool_call>")
LLAMA = CallSyntax("<|python_tag|>", "parameters")
MARKUP = (THINK, END_THINK, HERMES.opener, HERMES.closer, LLAMA.opener)

_TOOL = Tool("look_up", {"type": "object", "properties": {}}, "Is this shown")
_CALL = ToolCall("a1b2c3d4e", _TOOL.name, '{"word": "pear"}')
_RESULT = "A sweet fruit"
_SAMPLE = (
    Message("user", "Hi"),
    Message("assistant", "", tool_calls=(_CALL,)),
    Message("tool", _RESULT, tool_call_id=_CALL.id),
)


@dataclass(frozen=True)
class ChatStyle:
    """`own_syntax` is None where the template knows no tools, or writes calls in another way."""

    own_syntax: CallSyntax | None = None
    reasons: bool = False

    @property
    def syntax(self) -> CallSyntax:
        return self.own_syntax or HERMES

    @staticmethod
    def of(tokenizer: Tokenizer) -> ChatStyle:
        """Renders a call to see, since templates that share a tag differ in what it holds."""
        if (template := tokenizer.chat_template) is None:
            return ChatStyle()
        try:
            text = tokenizer.render_chat(
                [_as_dict(message) for message in _SAMPLE],
                add_generation_prompt=True,
                continue_final_message=False,
                variables={"tools": [_TOOL.declaration()]},
            )
        except LogprobeError:
            text = ""
        complete = _RESULT in text and str(_TOOL.description) in text
        written = (s for s in (HERMES, LLAMA) if _squeezed(s.write(_CALL)) in _squeezed(text))
        return ChatStyle(next(written, None) if complete else None, THINK in template)


def template_input(prompt: ChatPrompt, style: ChatStyle) -> tuple[list[Json], list[Json]]:
    """The messages and the tools, in transformers' form."""
    if "tools" in prompt.chat_template_kwargs:
        message = "'tools' cannot be set as a template variable."
        raise RequestError(message, param="chat_template_kwargs")
    tools = [tool.declaration() for tool in prompt.tools]
    if style.own_syntax:
        return [_as_dict(message) for message in prompt.messages], tools
    messages = list(_calls_as_text(prompt.messages))
    return [_as_dict(message) for message in _tools_as_text(messages, tools)], []


def _calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Results that follow one another make one turn, since many templates insist on turns."""
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            texts = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            yield Message("user", "\n".join(texts))
            continue
        for message in run:
            if calls := "\n".join(map(HERMES.write, message.tool_calls)):
                message = message.extended("\n" * bool(message.content) + calls)
            yield replace(message, tool_calls=())


def _tools_as_text(messages: list[Message], tools: Sequence[Json]) -> list[Message]:
    """They go into the first message, since not every template has a system role."""
    if not tools:
        return messages
    listed = "\n".join(_dump(tool["function"]) for tool in tools)
    example = HERMES.write(ToolCall("", "NAME", '{"PARAMETER": "VALUE"}'))
    text = f"You can call these functions:\n{listed}\nWrite each call like this:\n{example}\n\n"
    first, *rest = messages
    parts = (text, *first.parts) if first.parts else ()
    return [replace(first, content=text + first.content, parts=parts), *rest]


def _as_dict(message: Message) -> Json:
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in message.parts
    ]
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _arguments(c)}}
        for c in message.tool_calls
    ]
    # Templates test whether a key is there, so none is given without a value.
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning or None,
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in optional.items() if value is not None}
    return {"role": message.role, "content": parts or message.content, **given}


def _arguments(call: ToolCall) -> Any:
    return json.loads(call.arguments)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _squeezed(text: str) -> str:
    return "".join(text.split())
