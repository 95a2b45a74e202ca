"""That the Responses API gives what chat gives."""

from __future__ import annotations

from dataclasses import replace

from logprobe.conformance.probe import QUESTION, K, Probe
from logprobe.conformance.rule import Source, rule
from logprobe.conformance.signals import Inconclusive, expect, expect_equal
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import Route

_PATH = "/v1/responses"
_LIMIT = 16
"""The least that OpenAI takes."""
_FIELDS = {
    "input": QUESTION,
    "max_output_tokens": _LIMIT,
    "temperature": 0,
    "store": False,
    "include": ["message.output_text.logprobs"],
    "top_logprobs": K,
}


def _answer(response: Json) -> tuple[str, list[Json]]:
    messages = [item for item in response["output"] if item["type"] == "message"]
    parts = [part for item in messages for part in item["content"] if part["type"] == "output_text"]
    if not (text := "".join(part["text"] for part in parts)):
        raise Inconclusive("the model wrote no answer within the limit")
    return text, [entry for part in parts for entry in part.get("logprobs") or ()]


@rule(
    "responses.entries",
    "A response's entries spell its text, with k alternatives each and the values of chat.",
    Source.OPENAI,
    needs=("chat.tokens.spell-text", "chat.values.own-entry"),
)
def entries(probe: Probe) -> None:
    text, listed = _answer(probe.post(_PATH, **_FIELDS))
    spelled = bytes(byte for entry in listed for byte in entry["bytes"]).decode(errors="replace")
    expect(text.strip() in spelled, f"entries that spell {text!r}", spelled)
    expect_equal({len(entry["top_logprobs"]) for entry in listed}, {K}, "alternatives an entry")
    first = probe.generate(Route.CHAT).choice.entries[0]
    if first.token == listed[0]["token"]:
        probe.close(listed[0]["logprob"], first.logprob, "the first token, as in chat")


@rule(
    "responses.stream",
    "Events are numbered in order, and their deltas add up to the last one's text and entries.",
    Source.OPENAI,
    needs=("responses.entries",),
)
def stream(probe: Probe) -> None:
    exchange = probe.send(_PATH, {"model": probe.server.model, **_FIELDS, "stream": True})
    exchange.require_success()
    # This stream ends with an event of its own, and need not say `[DONE]`.
    frames = exchange.data.rstrip().removesuffix(b"data: [DONE]")
    events = replace(exchange, data=frames + b"\n\ndata: [DONE]\n\n").events()
    kinds = [event["type"] for event in events]
    ends = kinds[-1:] in (["response.completed"], ["response.incomplete"])
    expect(kinds[:1] == ["response.created"] and ends, "a response's start and its end", kinds)
    numbers = [event["sequence_number"] for event in events]
    expect_equal(numbers, sorted(set(numbers)), "sequence numbers")
    text, listed = _answer(events[-1]["response"])
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    expect_equal("".join(event["delta"] for event in deltas), text, "the deltas' text")
    sent = [entry["logprob"] for event in deltas for entry in event.get("logprobs") or ()]
    expect_equal(sent, [entry["logprob"] for entry in listed], "the deltas' values")


@rule(
    "responses.unknown-state",
    "A `previous_response_id` that the server does not know is refused.",
    Source.OPENAI,
    needs=("responses.entries",),
)
def unknown_state(probe: Probe) -> None:
    body = {"model": probe.server.model, **_FIELDS, "previous_response_id": "resp_0"}
    probe.send(_PATH, body).require_refusal("a response that was never made")
