"""Tools as a request declares them, chooses among them, and repeats their calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Tag

from logprobe.contract import RequestError
from logprobe.contract.shapes import Tool, ToolCall, ToolChoice, ToolMode
from logprobe.openai_layer.schemas.formats import JsonObject, read_object
from logprobe.openai_layer.schemas.strict import Strict, by_shape, fault

MOST_TOOLS = 128
_NO_PARAMETERS: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}


def _only_functions(kind: Any) -> Any:
    if isinstance(kind, str) and kind != "function":
        message = f"This server does not support '{kind[:60]}' tools, only functions."
        raise fault(message, "unsupported_value")
    return kind


def _describes_an_object(schema: JsonObject) -> JsonObject:
    if schema.get("type", "object") != "object":
        raise fault("A function's parameters are of the type 'object'.", "invalid_value", "type")
    return schema


def _spells_an_object(text: str) -> str:
    read_object(text := text or "{}", "A call's arguments")
    return text


def string_or_object(value: Any) -> str | None:
    return "<string>" if isinstance(value, str) else "<object>" if isinstance(value, dict) else None


FunctionType = Annotated[Literal["function"], BeforeValidator(_only_functions)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Arguments = Annotated[str, AfterValidator(_spells_an_object)]


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: Annotated[JsonObject, AfterValidator(_describes_an_object)] | None = None
    strict: bool = False
    """Enforce `parameters` also where `tool_choice` is `auto`."""

    def to_tool(self) -> Tool:
        return Tool(self.name, self.parameters or _NO_PARAMETERS, self.description, self.strict)


class ChatTool(Strict):
    type: FunctionType
    function: Function


class FunctionName(Strict):
    name: str


class NamedChoice(Strict):
    type: FunctionType
    function: FunctionName


ChatTools = Annotated[list[ChatTool], Field(max_length=MOST_TOOLS, fail_fast=True)]
ChatToolChoice = Annotated[
    Annotated[ToolMode, Tag("<string>")] | Annotated[NamedChoice, Tag("<object>")],
    by_shape(string_or_object, "'none', 'auto', 'required' or an object that names a function"),
]


class CalledFunction(Strict):
    name: str
    arguments: Arguments
    parsed_arguments: Any = None
    """Has no effect. OpenAI's SDK sends it back."""


class PastCall(Strict):
    id: str
    type: FunctionType = "function"
    function: CalledFunction
    index: int | None = None
    """Has no effect."""

    def to_call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


def declared(tools: Sequence[ChatTool]) -> tuple[Tool, ...]:
    names = [tool.function.name for tool in tools]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise RequestError(f"Two tools are named '{twice}'.", param="tools", code="invalid_value")
    return tuple(tool.function.to_tool() for tool in tools)


def chosen(
    tools: tuple[Tool, ...], choice: ToolMode | NamedChoice | None, parallel: bool
) -> ToolChoice:
    if isinstance(choice, NamedChoice):
        name = choice.function.name
        if not (named := tuple(tool for tool in tools if tool.name == name)):
            raise _no_tool(f"names '{name[:128]}', which is not among 'tools'")
        return ToolChoice("required", named, parallel=False)
    if choice == "required" and not tools:
        raise _no_tool("is 'required', but there are no 'tools'")
    if choice == "none" or not tools:
        return ToolChoice()
    return ToolChoice(choice or "auto", tools, parallel)


def _no_tool(reason: str) -> RequestError:
    return RequestError(f"'tool_choice' {reason}.", param="tool_choice", code="invalid_value")
