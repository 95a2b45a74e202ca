"""The requests that the clients of docs/clients.md were seen to send, and what they read."""

import json

import pytest

from support.speakers import speaking
from support.wire import CHAT, HELLO

ANSWER = {
    "properties": {"answer": {"enum": ["yes", "no"], "title": "Answer", "type": "string"}},
    "required": ["answer"],
    "title": "A",
    "type": "object",
    "additionalProperties": False,
}
CALL = {"type": "function", "id": "call_1", "function": {"name": "A", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "ok"}


def test_langchain_reads_entries_and_a_schema_s_answer(client):
    body = {"model": "toy", "stream": False, "messages": HELLO, "max_completion_tokens": 80}
    shape = {"type": "json_schema", "json_schema": {"schema": ANSWER, "name": "A", "strict": True}}
    choice = client.choice(
        CHAT, **body, temperature=0.0, logprobs=True, top_logprobs=2, response_format=shape
    )
    assert json.loads(choice["message"]["content"])["answer"] in ("yes", "no")
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {2}


def test_langchain_names_a_tool_that_has_an_empty_description(client):
    tool = {"type": "function", "function": {"name": "A", "description": "", "parameters": ANSWER}}
    named = {"type": "function", "function": {"name": "A"}}
    message = client.choice(CHAT, messages=HELLO, tools=[tool], tool_choice=named, seed=0)[
        "message"
    ]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["A"]


@pytest.mark.parametrize(
    "turns",
    [
        [{"content": None, "role": "assistant", "tool_calls": [CALL]}, RESULT],
        [{"role": "assistant", "tool_calls": [CALL]}, RESULT | {"name": "A"}],
    ],
    ids=["langchain", "litellm"],
)
def test_a_result_comes_back_without_the_tools(client, turns):
    reply = client.whole(CHAT, messages=HELLO + turns, max_tokens=1, return_token_ids=True)
    seen = client.post("/detokenize", json={"tokens": reply["prompt_token_ids"]}).json()["prompt"]
    assert '"name": "A"' in seen and "\nok\n" in seen


def test_litellm_streams_entries_without_alternatives(client):
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 3, "logprobs": True}
    scored = [chunk["choices"][0]["logprobs"] for chunk in client.chunks(CHAT, **body)]
    assert [e["top_logprobs"] for each in scored if each for e in each["content"]] == [[]] * 3


def test_inspect_reads_prompt_logprobs_at_the_top_with_the_actual_token_first(client):
    body = {"logprobs": True, "max_tokens": 1, "top_logprobs": 2, "prompt_logprobs": 1}
    first, *rest = client.whole(CHAT, messages=HELLO, **body)["prompt_logprobs"]
    ids = client.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    assert first is None and [int(next(iter(row))) for row in rest] == ids[1:]


def test_dspy_asks_the_responses_api_for_json_and_entries():
    body = {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}],
        "instructions": "Answer in JSON.",
        "stream": False,
        "max_output_tokens": 24,
        "temperature": 0.0,
        "top_logprobs": 0,
        "include": ["message.output_text.logprobs"],
        "text": {"format": {"type": "json_object"}},
    }
    with speaking("hermes", line := '{"answer": "yes"}') as client:
        ((part,),) = (
            m["content"] for m in client.post("/v1/responses", json=body).json()["output"]
        )
    assert part["text"] == "".join(entry["token"] for entry in part["logprobs"]) == line
