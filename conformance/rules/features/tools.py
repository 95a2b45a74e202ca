"""That calls which are required are made, and that entries say which part they belong to."""

from __future__ import annotations

from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Source, rule
from logprobe.conformance.rules.features.formats import parsed
from logprobe.conformance.signals import Inconclusive, expect, expect_equal
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import Choice, Route

_PARAMETERS = {
    "type": "object",
    "properties": {"n": {"type": "integer", "enum": [7]}},
    "required": ["n"],
    "additionalProperties": False,
}
_FIELDS: dict[str, Json] = {
    "text": "Roll.",
    "max_tokens": 96,
    "tools": [
        {
            "type": "function",
            "function": {"name": "roll", "parameters": _PARAMETERS, "strict": True},
        }
    ],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}


def _call(probe: Probe, **fields: Json) -> Choice:
    choice = probe.generate(Route.CHAT, **_FIELDS, **fields).choice
    if choice.finish == "length":
        raise Inconclusive("the model did not finish its call within the limit")
    return choice


@rule(
    "chat.tools.required",
    "A call that is required is made, with valid arguments, whole and streamed.",
    Source.OPENAI,
    needs=("chat.stream.same-as-whole",),
)
def required(probe: Probe) -> None:
    for choice in (_call(probe), _call(probe, stream=True)):
        calls = [call for message in choice.messages for call in message.get("tool_calls") or ()]
        opening = [call.get("type") for call in calls if call.get("id")]
        expect_equal(opening, ["function"], "the types of the calls that have an id")
        expect_equal({call.get("index", 0) for call in calls}, {0}, "the call's `index`")
        name, arguments = (
            "".join((call.get("function") or {}).get(key) or "" for call in calls)
            for key in ("name", "arguments")
        )
        expect_equal((name, parsed(arguments)), ("roll", {"n": 7}), "the call")
        expect_equal(choice.finish, "tool_calls", "finish_reason")


@rule(
    "chat.tools.parts",
    "Each entry's `part` says whether it spells reasoning, the answer or a tool call.",
    Source.LOGPROBE,
    needs=("chat.tools.required", "chat.tokens.spell-text"),
)
def parts(probe: Probe) -> None:
    choice = _call(probe)
    whole, streamed = (
        [entry.get("part") for each in reply.each("logprobs") for entry in each["content"] or ()]
        for reply in (choice, _call(probe, stream=True))
    )
    expect_equal(set(streamed), set(whole), "the parts in the stream")
    (message,), (logprobs,) = choice.messages, choice.each("logprobs")
    labelled = list(zip(logprobs["content"], choice.entries, strict=True))
    for part, text in {
        "reasoning": message.get("reasoning_content"),
        "answer": message.get("content"),
        "tool_call": message["tool_calls"][0]["function"]["arguments"],
    }.items():
        spelled = b"".join(entry.piece for sent, entry in labelled if sent.get("part") == part)
        expect((text or "").encode() in spelled, f"{part} entries that spell {text!r}", spelled)
