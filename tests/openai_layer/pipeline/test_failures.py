"""A backend that fails or cheats gives an error, and a client that leaves stops the work."""

import asyncio
import http.client
import json
import threading
from dataclasses import replace

import pytest

from logprobe.contract import ContextLengthError, Finished, Generated, ModelError, Started
from logprobe.openai_layer import create_app
from support.wire import (
    CHAT,
    COMPLETIONS,
    HELLO,
    Client,
    Scripted,
    error_of,
    listening,
    payloads,
    rows,
)

PIECES = [b"a", b"b"]
ROW = rows([1], [-1], [[1]], [[-1]])
START = Started(job=0, text="ab", ids=[0, 1], offsets=[0, 1], rows=ROW, scored=[1], pieces=PIECES)
TOKEN = Generated(job=0, text="b", ids=[1], offsets=[0], rows=ROW, pieces=PIECES)
END = Finished(job=0, reason="length", prompt_tokens=2, completion_tokens=1)
BODY = {"prompt": "ab", "echo": True, "logprobs": 1}

FAULTS = {
    "no end": [START, TOKEN],
    "no start": [TOKEN, END],
    "two ends": [START, TOKEN, END, END],
    "a job nobody asked for": [START, replace(TOKEN, job=1), END],
    "a lost token": [START, END],
    "no rows": [START, replace(TOKEN, rows=None), END],
    "no offsets": [START, replace(TOKEN, offsets=()), END],
    "another token's row": [START, replace(TOKEN, ids=[0]), END],
    "too few alternatives": [START, replace(TOKEN, rows=rows([1], [-1])), END],
    "two values": [START, replace(TOKEN, rows=rows([1], [-1], [[1]], [[-1.001]])), END],
    "no prompt rows": [replace(START, rows=None), TOKEN, END],
    "part of the prompt": [replace(START, ids=[0, 1, 1], offsets=[0, 1, 2]), TOKEN, END],
    "no prompt offsets": [replace(START, offsets=()), TOKEN, END],
    "a failure": [START, TOKEN, ModelError("NaN.")],
}


def test_the_script_without_a_fault_is_served():
    assert Client(Scripted(START, TOKEN, END)).choice(COMPLETIONS, **BODY)["logprobs"] == {
        "tokens": ["a", "b", "b"],
        "token_logprobs": [None, -1, -1],
        "top_logprobs": [None, {"b": -1}, {"b": -1}],
        "text_offset": [0, 1, 2],
    }


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_never_a_short_reply(fault):
    client = Client(backend := Scripted(*FAULTS[fault]))
    assert client.refusal(COMPLETIONS, **BODY) == (500, None, "model_error")
    assert backend.closed.is_set()
    streamed = client.post(COMPLETIONS, json=BODY | {"stream": True})
    last = payloads(streamed)[-1] if streamed.status_code == 200 else streamed.json()
    assert last["error"]["code"] == "model_error"


def test_rows_must_hold_the_named_tokens():
    client = Client(Scripted(START, TOKEN, END))
    assert client.refusal(COMPLETIONS, **BODY, logprob_token_ids=[0])[0] == 500


def test_an_unexpected_exception_goes_to_the_log_and_not_to_the_client(caplog):
    response = Client(Scripted(START, KeyError("private"))).post(COMPLETIONS, json=BODY)
    assert error_of(response) == (500, None, "internal_error")
    assert "private" in caplog.text and "private" not in response.text


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_backends_refusal_is_a_400_in_the_requests_words(name):
    client = Client(Scripted(ContextLengthError("Too long.", param="max_tokens")))
    refusal = client.refusal(CHAT, messages=HELLO, stream=True, **{name: 9})
    assert refusal == (400, name, "context_length_exceeded")


@pytest.mark.parametrize("sent", [[], [START, TOKEN]], ids=["before", "after the first event"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_backend(stream, sent):
    waiting = threading.Event()

    async def hang():
        waiting.set()
        await asyncio.Event().wait()

    backend = Scripted(*sent, hang)
    with listening(create_app({"m": backend})) as port:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", COMPLETIONS, json.dumps(BODY | {"stream": stream}))
        assert waiting.wait(10) and not backend.closed.is_set()
        connection.close()
        assert backend.closed.wait(10)
