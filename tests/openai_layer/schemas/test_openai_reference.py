"""Against OpenAI's own schemas, and against what its servers were recorded to answer."""

import json

from support.wire import CHAT, COMPLETIONS, HELLO, Client, Scripted, error_of


def test_recorded_requests_get_the_recorded_answers(shared):
    client = Client(Scripted(vocab_size=100_000))
    lines = (shared / "openai/recorded.jsonl").read_text().splitlines()
    assert len(lines) >= 700
    for call in map(json.loads, lines):
        response = client.post(CHAT, json=call["request"] | {"model": "toy"})
        got = (200, None, None) if response.status_code == 200 else error_of(response)
        assert got == (call["status"], call.get("param"), call.get("code")), call


def test_chat_follows_the_schemas(client, violations):
    body = {"messages": HELLO, "max_tokens": 4, "n": 2, "logprobs": True, "top_logprobs": 2}
    assert violations("CreateChatCompletionResponse", client.whole(CHAT, **body)) == []
    for chunk in client.chunks(CHAT, **body, stream_options={"include_usage": True}):
        assert violations("CreateChatCompletionStreamResponse", chunk) == []


def test_completions_follow_the_schema_but_for_the_nulls_that_it_forgets(client, violations):
    name, body = "CreateCompletionResponse", {"prompt": "Hello cat", "logprobs": 2, "max_tokens": 4}
    assert violations(name, client.whole(COMPLETIONS, **body)) == []

    echoed = client.whole(COMPLETIONS, **body, echo=True)
    arrays = echoed["choices"][0]["logprobs"]
    assert (arrays["token_logprobs"].pop(0), arrays["top_logprobs"].pop(0)) == (None, None)
    assert violations(name, echoed) == []

    options = {"include_usage": True}
    *running, last, usage = client.chunks(COMPLETIONS, **body, stream_options=options)
    assert violations(name, last) == violations(name, usage) == []
    for chunk in running:
        assert set(violations(name, chunk)) == {"$.choices[0].finish_reason"}


def test_models_and_errors_follow_the_schemas(client, violations):
    assert violations("ListModelsResponse", client.get("/v1/models").json()) == []
    assert violations("ErrorResponse", client.post(CHAT, json={}).json()) == []
