"""That a reply keeps to the format that was asked for, or the request is refused."""

from __future__ import annotations

import json
import re

from logprobe.conformance.compare import same_generation
from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Source, on_both_routes, rule
from logprobe.conformance.signals import Inconclusive, expect, expect_equal
from logprobe.conformance.wire.replies import Route

_ENTRIES = ("chat.structured.entries",)


def _format(schema: object) -> dict[str, object]:
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}


def _holding(value: object) -> dict[str, object]:
    closed = {"required": ["a"], "additionalProperties": False}
    return _format({"type": "object", "properties": {"a": value}, **closed})


def parsed(text: str) -> object:
    """The value that `text` spells, or the text itself where that is no JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


@rule(
    "chat.structured.emoji",
    "A schema is kept, and the entries' bytes spell its JSON, whole and streamed, emoji included.",
    Source.OPENAI,
    needs=(*_ENTRIES, "chat.stream.same-as-whole"),
)
def emoji(probe: Probe) -> None:
    fields = {"max_tokens": 32, "response_format": _holding({"type": "string", "enum": ["🦙é"]})}
    whole = probe.generate(Route.CHAT, **fields).choice
    if whole.finish == "length":
        raise Inconclusive("the model did not finish within the limit")
    expect_equal(parsed(whole.text), {"a": "🦙é"}, "the only value that the schema allows")
    expect(whole.text.strip() in whole.spelled, f"entries that spell {whole.text!r}", whole.tokens)
    streamed = probe.generate(Route.CHAT, **fields, stream=True).choice
    same_generation(probe, streamed, whole, "in the stream")


@rule(
    "chat.structured.keywords",
    "A schema's keyword is enforced or refused, and never skipped.",
    Source.OPENAI,
    needs=_ENTRIES,
)
def keywords(probe: Probe) -> None:
    # Only `uniqueItems` makes this impossible, so a server that writes any value skipped it.
    equal_items = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2}
    fields = {"max_tokens": 24, "response_format": _holding(equal_items | {"uniqueItems": True})}
    exchange = probe.attempt(Route.CHAT, **fields)
    exchange.require_refusal("a schema that no value satisfies")
    if probe.strict:
        expect("uniqueItems" in exchange.summary, "the keyword's name", exchange.summary)


@on_both_routes(
    "*.structured.choice-and-regex",
    "`structured_outputs` holds a reply to one of the choices, or to the pattern.",
    Source.VLLM,
    needs=("*.values.own-entry",),
)
def choice_and_regex(probe: Probe, route: Route) -> None:
    for asked, pattern in (({"choice": ["qx", "zv"]}, "qx|zv"), ({"regex": "q[0-9]z"}, "q[0-9]z")):
        choice = probe.generate(route, structured_outputs=asked).choice
        if not choice.text and choice.finish == "length":
            raise Inconclusive("the model wrote no answer within the limit")
        expect(re.fullmatch(pattern, choice.text), f"a text that matches {pattern}", choice.text)


@rule(
    "chat.structured.raw-values",
    "A format does not change the values or the alternatives that are reported.",
    Source.LOGPROBE,
    needs=(*_ENTRIES, "chat.structured.choice-and-regex"),
)
def raw_values(probe: Probe) -> None:
    free, bound = (
        probe.generate(Route.CHAT, **fields).choice.entries[0].values
        for fields in ({}, {"structured_outputs": {"choice": ["qx", "zv"]}})
    )
    expect_equal(len(bound), len(free), "the number of alternatives")
    for got, wanted in zip(bound, free, strict=True):
        probe.close(got, wanted, "an alternative to the first token")
