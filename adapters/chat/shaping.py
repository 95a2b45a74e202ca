"""Decides how a job's format and tools are enforced, and how its reply is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, get_args

from logprobe.adapters.chat.reply_parser import Layout
from logprobe.adapters.chat.style import END_THINK, THINK, ChatStyle
from logprobe.adapters.constraints import grammars
from logprobe.contract import (
    Capabilities,
    ChatPrompt,
    Job,
    RequestError,
    Tokenizer,
    UnsupportedError,
)
from logprobe.contract.shapes import Format, FormatKind, JsonFormat, Schema, ToolChoice, ToolMode
from logprobe.contract.token_model import Grammar

if TYPE_CHECKING:
    from logprobe.adapters.constraints.masks import Masks

_TAIL_TOKENS = 16


@dataclass(frozen=True)
class Shape:
    """`layout` is None for a reply that is all answer. The rest is for the job's tasks."""

    layout: Layout | None
    grammar: Callable[[], Grammar | None] = lambda: None
    format: Format | None = None


class Shaper:
    """Uses token masks where the model takes them, and otherwise the model's own formats."""

    def __init__(self, tokenizer: Tokenizer, style: ChatStyle, model: Capabilities) -> None:
        self._tokenizer, self._style = tokenizer, style
        self._masked = bool(model.token_masks and tokenizer.end_ids and find_spec("llguidance"))
        self.formats = frozenset[FormatKind](
            get_args(FormatKind) if self._masked else model.formats
        )
        modes: dict[ToolMode, bool] = {
            "none": tokenizer.chat_template is not None,
            "auto": style.own_syntax is not None,
            "required": tokenizer.chat_template is not None and "json" in self.formats,
        }
        self.tool_choices = frozenset(mode for mode, served in modes.items() if served)

    def shape(self, job: Job, prompt_ids: Sequence[int]) -> Shape:
        """Raises `RequestError`."""
        choice, syntax = job.tool_choice, self._style.syntax
        layout = Layout(
            thinking=self._thinking(job, prompt_ids),
            syntax=syntax,
            tools=tuple(tool.name for tool in choice.among),
        )
        if job.format and choice.mode == "auto" and not (self._masked and syntax.closer):
            raise UnsupportedError(
                "This model cannot choose between a tool call and an answer in a format, so set "
                "'tool_choice' to 'none' or 'required'.",
                param="tool_choice",
                code="unsupported_value",
            )
        if job.format or choice.mode != "none":
            self._check_ending(job)
        shape = self._by_masks(job, layout) if self._masked else _by_format(job, layout)
        return shape if layout.tools or layout.thinking != "no" else replace(shape, layout=None)

    def _by_masks(self, job: Job, layout: Layout) -> Shape:
        choice = job.tool_choice
        if not (job.format or layout.tools):
            return Shape(layout)
        ends = self._tokenizer.end_ids.union(job.sampling.stop_token_ids)
        # Each is compiled alone first, so that a refusal names the one at fault.
        if job.format:
            self._masks.compile(grammars.alone(grammars.format_rule(job.format)), ends, "format")
        try:
            source = grammars.reply_grammar(layout, job.format, choice)
            param = "tools" if layout.tools else "format"
            return Shape(layout, self._masks.compile(source, ends, param))
        except RequestError:
            for tool in choice.among:
                param = f"tools.{tool.name}"
                rule = grammars.json_rule(grammars.arguments_schema(tool, choice), param)
                self._masks.compile(grammars.alone(rule), ends, param)
            raise

    @cached_property
    def _masks(self) -> Masks:
        from logprobe.adapters.constraints.masks import Masks

        return Masks(self._tokenizer)

    def _check_ending(self, job: Job) -> None:
        """A reply in a format ends when it is whole, and only then."""
        sampling, tokenizer = job.sampling, self._tokenizer
        textless = tokenizer.end_ids.union(tokenizer.controls.values())
        for name, conflicts in (
            ("ignore_eos", sampling.ignore_eos),
            ("min_tokens", sampling.min_tokens),
            ("stop_token_ids", not textless.issuperset(sampling.stop_token_ids)),
        ):
            if conflicts:
                message = f"This '{name}' cannot go with a format or with tool calls."
                raise RequestError(message, param=name, code="invalid_parameter_combination")

    def _thinking(self, job: Job, prompt_ids: Sequence[int]) -> Literal["no", "may", "open"]:
        prompt = job.prompt
        if not (self._style.reasons and isinstance(prompt, ChatPrompt)):
            return "no"
        if prompt.continue_final_message and (begun := prompt.messages[-1].content):
            return "open" if begun.rfind(THINK) > begun.rfind(END_THINK) else "no"
        pieces = [self._tokenizer.pieces[token] for token in prompt_ids[-_TAIL_TOKENS:]]
        tail = b"".join(pieces).decode(errors="replace").rstrip()
        return "open" if tail.endswith(THINK) else "no" if tail.endswith(END_THINK) else "may"


def _by_format(job: Job, layout: Layout) -> Shape:
    """A format binds a reply from its first token, so it leaves no room for reasoning or tags."""
    choice = job.tool_choice
    if choice.mode == "required":
        bare = replace(layout, thinking="no", syntax=replace(layout.syntax, closer=""))
        return Shape(bare, format=JsonFormat(_call_schema(choice, layout.syntax.key)))
    if job.format:
        return Shape(replace(layout, thinking="no"), format=job.format)
    if any(tool.strict for tool in choice.among):
        message = "This model can keep to a 'strict' tool only in a call that is required."
        raise UnsupportedError(message, param="tools")
    if layout.tools and layout.syntax.closer and not choice.parallel:
        message = "This model can be held to one call only where a call is required."
        raise UnsupportedError(message, param="parallel_tool_calls")
    return Shape(layout)


def _call_schema(choice: ToolChoice, key: str) -> dict[str, Any]:
    calls, definitions = [], {}
    for index, tool in enumerate(choice.among):
        schema = _moved(grammars.arguments_schema(tool, choice), f"#/$defs/tool{index}")
        definitions[f"tool{index}"] = schema
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": tool.name}, key: {"$ref": f"#/$defs/tool{index}"}},
                "required": ["name", key],
                "additionalProperties": False,
            }
        )
    return {"$defs": definitions, "anyOf": calls}


def _moved(schema: Schema, root: str) -> Any:
    """A schema whose references to its own parts hold where it now lies, at `root`."""

    def move(part: dict[str, Any]) -> dict[str, Any]:
        own = isinstance(target := part.get("$ref"), str) and target.partition("/")[0] == "#"
        return part | {"$ref": root + part["$ref"][1:]} if own else part

    return grammars.map_schemas(schema, move)
