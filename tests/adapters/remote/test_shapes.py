"""Formats, tools and embeddings through proxies."""

import json
from contextlib import ExitStack, contextmanager

import pytest
from jsonschema import ValidationError, validate

from logprobe.adapters import load_backend
from logprobe.conformance.wire.hosting import hosted
from logprobe.openai_layer import create_app
from support import upstream_model as lm
from support.faults.applications import ToyEmbedder
from support.relay import relay_to
from support.schemas import json_schema
from support.speakers import CITY, TOOLS, speaker, tagged
from support.upstreams import Vllm, events
from support.wire import CHAT, HELLO, Client


@contextmanager
def proxy_for(backend, *ignored):
    with ExitStack() as stack:
        url = stack.enter_context(hosted(create_app({"toy": backend})))
        relay = stack.enter_context(relay_to(url))
        proxy = load_backend(relay.plant(lambda call: call.forward(*ignored)), backend="openai")
        client = stack.enter_context(Client(proxy))
        stack.callback(client.portal.call, proxy.aclose)
        yield client


def test_a_host_gets_schemas_and_tools_and_their_logprobs_are_refused():
    thought = "<think>Hm</think>"
    with proxy_for(speaker("thinker", f"{thought}{tagged()}\n{tagged()}")) as client:
        body = {"messages": HELLO, "temperature": 0}
        choice = client.choice(CHAT, **body, tools=TOOLS)
        shaped = {"response_format": json_schema(CITY)}
        validate(json.loads(client.choice(CHAT, **body, **shaped)["message"]["content"]), CITY)
        assert client.refusal(CHAT, **body, **shaped, logprobs=True)[:2] == (400, "response_format")
        assert client.refusal(CHAT, **body, tools=TOOLS, logprobs=True)[:2] == (400, "logprobs")
        assert client.refusal(CHAT, **body, logprobs=True)[:2] == (400, "logprobs")  # it reasons
        message = choice["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}
        usage = client.whole(CHAT, messages=[*HELLO, message, result], max_tokens=1)["usage"]
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    assert [made["function"] for made in message["tool_calls"]] == [call, call]
    assert (message["reasoning_content"], choice["finish_reason"]) == ("Hm", "tool_calls")
    assert usage["prompt_tokens"] > len(thought + 2 * tagged())


def test_a_host_that_ignores_them_gets_none():
    ignored = ("response_format", "tools", "tool_choice")
    with proxy_for(speaker("hermes", "Hello"), *ignored) as client:
        for fields in ({"tools": TOOLS}, {"response_format": json_schema(CITY)}):
            assert client.refusal(CHAT, messages=HELLO, **fields)[:2] == (400, *fields)


@pytest.mark.parametrize("fields", [{}, {"dimensions": 3, "encoding_format": "base64"}])
def test_embeddings(fields):
    body = {"input": ["a cat", "a dog"], **fields}
    with proxy_for(ToyEmbedder()) as client:
        got = client.post("/v1/embeddings", json=body).json()
        assert client.refusal(CHAT, messages=HELLO)[:2] == (400, "model")
    assert got == Client(ToyEmbedder()).post("/v1/embeddings", json=body).json()


CALL = '{"name": "weather", "arguments": {"at": {"city": "Oslo"}}}'


class MaskingVllm(Vllm):
    """Obeys a format, and reports each token that it forces as certain."""

    def post_v1_completions(self, body):
        if not (asked := body.get("structured_outputs")):
            return super().post_v1_completions(body)
        if "json" in asked:
            validate(json.loads(CALL), asked["json"])
            with pytest.raises(ValidationError):
                validate(json.loads(CALL.replace("city", "town")), asked["json"])
        ids = [*lm.encode(asked.get("choice", [CALL])[0], False), lm.END]
        certain = {"top_logprobs": [{f"token_id:{token}": 0.0} for token in ids]}
        choice = {"token_ids": ids, "logprobs": certain, "finish_reason": "stop"}
        return events([{"choices": [choice]}])


def test_vllm_gets_the_format_and_its_values_are_raw_all_the_same(behind):
    client, _ = behind(MaskingVllm)
    body = {"messages": HELLO, "logprobs": True, "return_token_ids": True}
    nested = {"properties": {"at": {"$ref": "#/$defs/place"}}, "$defs": {"place": CITY}}
    tools = [TOOLS[1], {"type": "function", "function": {"name": "weather", "parameters": nested}}]
    for fields in (
        {"structured_outputs": {"choice": ["Paris"]}},
        {"tools": tools, "tool_choice": "required"},
    ):
        reply = client.whole(CHAT, **body, **fields)
        ids, (choice,) = reply["prompt_token_ids"], reply["choices"]
        for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
            assert entry["logprob"] == pytest.approx(lm.true_row(ids)[token], abs=1e-4)
            ids.append(token)
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"at": {"city": "Oslo"}}'}


def test_a_vllm_that_ignores_formats_gets_none(behind):
    client, _ = behind(Vllm)
    refusal = client.refusal(CHAT, messages=HELLO, structured_outputs={"regex": "a"})
    assert refusal[:2] == (400, "structured_outputs")
