"""Writes what a reply may be as a grammar, in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from logprobe.adapters.chat.reply_parser import Layout
from logprobe.adapters.chat.style import END_THINK, THINK
from logprobe.contract import RequestError
from logprobe.contract.shapes import ChoiceFormat, Format, JsonFormat, Schema, Tool, ToolChoice

# Forcing would allow only the tokenizer's own spelling of a fixed text, and not all that fit.
_PREAMBLE = '%llguidance {"no_forcing": true}'
# A weak model that may write white space without end does so. These replace a schema's own
# options, one of which switches checks off.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,24}"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "default", "enum", "examples")
# llguidance's own formats allow 29 February in any year, a year 0, and a 60th second.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = rf"({_YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DAY}", "time": f"^{_TIME}", "date-time": f"^{_DAY}.{_TIME}"}
_EXACT = 2**53
"""llguidance reads each number as a float64, which holds every integer up to here."""
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_TERMINALS = r"""
ANY: /(?s:.*)/
SPACE: /[ \t\r\n]*/
GAP: /[ \n]{0,2}/
BREAK: /\n{0,2}/
"""


def json_rule(schema: Schema, param: str = "format") -> str:
    """Raises a `RequestError` for `param`."""
    exact = map_schemas(schema, lambda part: _on_calendar(_without_loss(part, param)))
    return "%json " + json.dumps({**exact, "x-guidance": _JSON_OPTIONS})


def map_schemas(node: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Applies `change` to a schema and to each that it holds, and leaves its data alone."""
    if isinstance(node, list):
        return [map_schemas(item, change) for item in node]
    if not isinstance(node, Mapping):
        return node
    mapped = dict(node)
    for key, value in node.items():
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            mapped[key] = {name: map_schemas(item, change) for name, item in value.items()}
        elif key not in _DATA:
            mapped[key] = map_schemas(value, change)
    return change(mapped)


def _without_loss(schema: dict[str, Any], param: str) -> dict[str, Any]:
    """llguidance would skip keywords newer than the schema's draft, and round large integers."""
    for keyword in ("const", "enum"):
        if _rounds(schema.get(keyword)):
            message = f"This cannot be enforced: '{keyword}' holds a number beyond 2^53."
            raise RequestError(message, param=param, code="unsupported_value")
    kept = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    if "#" in str(schema.get("$id"))[:-1]:
        del kept["$id"]  # an anchor of the older drafts, which the newest would take for a base
    for keyword, sign in _INWARDS.items():
        if isinstance(bound := schema.get(keyword), int) and _EXACT < abs(bound) < 2**64:
            kept[keyword] = math.nextafter(bound, sign * math.inf)
    return kept


def _rounds(data: Any) -> bool:
    if isinstance(data, Mapping | list):
        return any(map(_rounds, data.values() if isinstance(data, Mapping) else data))
    return isinstance(data, int | float) and abs(data) > _EXACT


def _on_calendar(schema: dict[str, Any]) -> dict[str, Any]:
    kind, others = schema.get("format"), schema.get("allOf", [])
    if isinstance(kind, str) and kind in _CALENDAR and isinstance(others, list):
        return schema | {"allOf": [*others, {"pattern": _CALENDAR[kind]}]}
    return schema


def format_rule(format: Format) -> str:
    if isinstance(format, JsonFormat):
        return json_rule(format.schema)
    if isinstance(format, ChoiceFormat):
        # One terminal, or a choice that is the start of another could be cut off by it.
        return f"CHOICE\nCHOICE: {' | '.join(map(_literal, format.choices))}"
    from llguidance import regex_to_lark

    if (len(format.pattern) - len(format.pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise RequestError("The regex ends in a lone backslash.", param="format")
    return f"/{regex_to_lark(format.pattern, 'dw')}/"


def alone(rule: str) -> str:
    """The grammar of one rule."""
    return f"{_PREAMBLE}\nstart: {rule}"


def arguments_schema(tool: Tool, choice: ToolChoice) -> Schema:
    """As with OpenAI, a call that the model makes of its own accord is bound only if `strict`."""
    bound = tool.strict or choice.mode == "required"
    return {**(tool.parameters if bound else {}), "type": "object"}


def reply_grammar(layout: Layout, format: Format | None, choice: ToolChoice) -> str:
    """A whole reply: its reasoning, and then an answer, calls, or both."""
    # Only line breaks go with the reasoning. A space would start the answer, outside its format.
    thought = {"no": "", "may": "(thought BREAK)?", "open": "thought BREAK"}[layout.thinking]
    opening = f"SPACE {_literal(THINK)} " * (layout.thinking == "may")
    rules = [
        f"{thought} body",
        f"thought[lazy]: {opening}ANY {_literal(END_THINK)}",
        f"PROSE: ANY & ~({opening}ANY)" if opening else "PROSE: ANY",
        *_body(layout, format, choice),
    ]
    return alone("\n".join(rules)) + _TERMINALS


def _body(layout: Layout, format: Format | None, choice: ToolChoice) -> Iterator[str]:
    opener = _literal(layout.syntax.opener)
    if choice.mode == "none":
        yield f"body: {format_rule(format)}" if format else "body: PROSE"
        return
    yield from _calls(layout, choice)
    calls = f"{opener} calls" if layout.syntax.closer else "calls"
    if choice.mode == "required":
        yield f"body: {calls}"
    elif format:
        yield f"body: answer | {calls}\nanswer: {format_rule(format)}"
    elif layout.syntax.closer:
        yield f"body: PROSE | lead calls\nlead[lazy]: PROSE {opener}"
    else:
        heads = " | ".join(f"HEAD_{index}" for index in range(len(choice.among)))
        yield f"body: ANSWER | calls\nANSWER: PROSE & ~(({heads}) ANY)"


def _calls(layout: Layout, choice: ToolChoice) -> Iterator[str]:
    """`calls` starts after the first opener, where the syntax needs one."""
    syntax, opener = layout.syntax, _literal(layout.syntax.opener)
    # Where the head alone tells a call from an answer, it takes all that the parser would.
    space = "SPACE" if choice.mode == "auto" and not syntax.closer else '" "?'
    lead = "GAP" if syntax.closer else f"{space} ({opener} {space})?"
    for index, tool in enumerate(choice.among):
        words = ["{", '"name"', ":", f'"{tool.name}"', ",", f'"{syntax.key}"', ":"]
        yield f"HEAD_{index}: {lead} {f' {space} '.join(map(_literal, words))} {space}"
        rule = json_rule(arguments_schema(tool, choice), f"tools.{tool.name}")
        yield f"arguments_{index}: {rule}"
    each = " | ".join(f"HEAD_{index} arguments_{index}" for index in range(len(choice.among)))
    yield f"call: ({each}) TAIL"
    yield 'TAIL: "}"' + f" GAP {_literal(syntax.closer)}" * bool(syntax.closer)
    yield f"NEXT: GAP {opener}"
    yield "calls: call" + " (NEXT call)*" * bool(choice.parallel and syntax.closer)


def _literal(text: str) -> str:
    # Lark's strings are JSON's, but its lexer refuses a bare DEL.
    return re.sub("\x7f", r"\\u007f", json.dumps(text, ensure_ascii=False))
