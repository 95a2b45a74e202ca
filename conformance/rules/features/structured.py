"""That tokens which a schema or a tool call dictates are scored like any others."""

from __future__ import annotations

from logprobe.conformance.compare import own_values_agree, same_generation
from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Level, Source, rule
from logprobe.conformance.signals import Inconclusive, expect
from logprobe.conformance.wire.replies import Route

_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": ["teal"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
_TOOL = "paint_wall"


@rule(
    "chat.structured.entries",
    "A JSON schema is refused, or the tokens that it forces have entries with finite values.",
    Source.OPENAI,
    needs=("chat.tokens.spell-text", "chat.values.own-entry"),
)
def schema(probe: Probe) -> None:
    shape = {"name": "colour", "strict": True, "schema": _SCHEMA}
    fields = {"max_tokens": 24, "response_format": {"type": "json_schema", "json_schema": shape}}
    choice = probe.generate(Route.CHAT, **fields).choice
    if not (text := choice.text.strip()):
        raise Inconclusive("the model wrote no answer within the limit")
    expect(text.startswith("{"), "JSON that follows the schema, or a refusal", text)
    expect(text in choice.spelled, f"entries that spell {text!r}", choice.tokens)
    own_values_agree(choice.entries)
    masked = choice.entries[0].values[-1:] < [-50.0] or choice.entries[0].logprob > -1e-6
    probe.convention("values", "after the grammar" if masked else "raw", ours="raw")


@rule(
    "chat.tools.entries",
    "The entries of a tool call cover all of its tokens or none, the same whole and streamed.",
    Source.CLIENTS,
    level=Level.SHOULD,
    needs=("chat.stream.same-as-whole", "chat.usage.counts"),
)
def tools(probe: Probe) -> None:
    fields = {
        "text": "Paint the wall teal.",
        "max_tokens": 64,
        "tools": [{"type": "function", "function": {"name": _TOOL, "parameters": _SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": _TOOL}},
    }
    reply = probe.generate(Route.CHAT, **fields)
    whole, made = reply.choice, reply.usage["completion_tokens"]
    if not whole.messages[0].get("tool_calls"):
        raise Inconclusive("the server made no tool call")
    count = len(whole.entries)
    answer_only = whole.spelled.strip() == whole.text.strip()
    expect(answer_only or count in (made, made - 1), f"no entries, or {made}", whole.tokens)
    probe.convention("a call's tokens", "not listed" if answer_only else "listed", ours="listed")
    streamed = probe.generate(Route.CHAT, **fields, stream=True).choice
    same_generation(probe, streamed, whole, "in the stream")
