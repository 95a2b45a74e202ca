"""Whatever cannot be served in full is refused by name."""

import pytest

from support.wire import CHAT, COMPLETIONS, HELLO, Client, Scripted, error_of

UNSUPPORTED, COMBINATION = "unsupported_parameter", "invalid_parameter_combination"
ABOVE, BELOW = "integer_above_max_value", "integer_below_min_value"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BASE = {COMPLETIONS: {"prompt": "Hello"}, CHAT: {"messages": HELLO}}


def said(**message):
    return {"messages": [{"role": "user", "content": "Hello"} | message]}


CASES = [
    (COMPLETIONS, {"prompt": None}, "prompt", "missing_required_parameter"),
    (COMPLETIONS, {"prompt": 5}, "prompt", "invalid_type"),
    (COMPLETIONS, {"prompt": []}, "prompt", "empty_array"),
    (COMPLETIONS, {"prompt": [[1], []]}, "prompt[1]", "empty_array"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]", "invalid_type"),
    (COMPLETIONS, {"prompt": [True]}, "prompt[0]", "invalid_type"),
    (COMPLETIONS, {"prompt": [[1, -1]]}, "prompt[0][1]", BELOW),
    (COMPLETIONS, {"prompt": [[1], [99999]]}, "prompt", None),
    (COMPLETIONS, {"prompt": ["x", "x" * 600]}, "prompt", "context_length_exceeded"),
    (COMPLETIONS, {"max_tokens": "1"}, "max_tokens", "invalid_type"),
    (COMPLETIONS, {"max_tokens": 1.0}, "max_tokens", "invalid_type"),
    (COMPLETIONS, {"temperature": True}, "temperature", "invalid_type"),
    (COMPLETIONS, {"logprobs": True}, "logprobs", "invalid_type"),
    (COMPLETIONS, {"logprobs": -2}, "logprobs", BELOW),
    (COMPLETIONS, {"n_probs": 99999, "echo": True}, "n_probs", ABOVE),
    (COMPLETIONS, {"seed": 2**63}, "seed", ABOVE),
    (COMPLETIONS, {"seed": 10**30}, "seed", "invalid_type"),
    (COMPLETIONS, {"stop": ["x"] * 65}, "stop", "array_above_max_length"),
    (COMPLETIONS, {"stop": ["x", ""]}, "stop[1]", "string_below_min_length"),
    (COMPLETIONS, {"logit_bias": {"cat": 1}}, "logit_bias", None),
    (COMPLETIONS, {"logit_bias": {"9" * 5000: 1}}, "logit_bias", None),
    (COMPLETIONS, {"logit_bias": {"99999": 1}}, "logit_bias", None),
    (COMPLETIONS, {"logprob_token_ids": [1]}, "logprob_token_ids", None),
    (COMPLETIONS, {"logprobs_mode": "raw"}, "logprobs_mode", "invalid_value"),
    (COMPLETIONS, {"min_tokens": 17}, "min_tokens", COMBINATION),
    (COMPLETIONS, {"suffix": "x"}, "suffix", UNSUPPORTED),
    (COMPLETIONS, {"best_of": 2}, "best_of", UNSUPPORTED),
    (CHAT, {"messages": []}, "messages", "empty_array"),
    (CHAT, {"messages": ["Hello"]}, "messages[0]", "invalid_type"),
    (CHAT, said(content=[IMAGE]), "messages[0].content[0].type", "unsupported_value"),
    (CHAT, said(role="function"), "messages[0].role", "unsupported_value"),
    (CHAT, said(function_call={}), "messages[0].function_call", UNSUPPORTED),
    (CHAT, said(nmae="x"), "messages[0].nmae", "unknown_parameter"),
    (CHAT, said(content="x" * 600), "messages", "context_length_exceeded"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type", "unsupported_value"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "invalid_value"),
    (CHAT, {"guided_json": {}}, "guided_json", UNSUPPORTED),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities", UNSUPPORTED),
    (CHAT, {"prediction": {"type": "content"}}, "prediction", UNSUPPORTED),
    (CHAT, {"logprobs": 2}, "logprobs", "invalid_type"),
    (CHAT, {"logprobs": True, "top_logprobs": 99999}, "top_logprobs", ABOVE),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", BELOW),
    (
        CHAT,
        {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
        COMBINATION,
    ),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "change", "param", "code"), CASES)
def test_a_refusal_names_its_cause(client, route, change, param, code, stream):
    assert client.refusal(route, **BASE[route] | change, stream=stream) == (400, param, code)


@pytest.mark.parametrize(
    ("lacks", "route", "change", "param"),
    [
        ({"chat": False}, CHAT, {}, "messages"),
        ({"prompt_logprobs": False}, COMPLETIONS, {"echo": True, "logprobs": 1}, "logprobs"),
        ({"prompt_logprobs": False}, COMPLETIONS, {"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"token_ids": False}, CHAT, {"return_token_ids": True}, "return_token_ids"),
        ({"vocab_size": None}, COMPLETIONS, {"logprobs": -1}, "logprobs"),
        ({"sampling": frozenset()}, CHAT, {"min_p": 0.1}, "min_p"),
    ],
)
def test_what_a_backend_lacks_never_reaches_it(lacks, route, change, param):
    backend = Scripted(**lacks)
    assert Client(backend).refusal(route, **BASE[route] | change) == (400, param, UNSUPPORTED)
    assert backend.runs == []


def test_the_operators_cap_bounds_every_k():
    client = Client(Scripted(vocab_size=1000), max_logprobs=5)
    assert client.choice(COMPLETIONS, prompt="x", logprobs=5)["logprobs"]["tokens"] == []
    for name, k in [("logprobs", 6), ("logprobs", -1), ("prompt_logprobs", 6), ("n_probs", 6)]:
        assert client.refusal(COMPLETIONS, prompt="x", **{name: k}) == (400, name, ABOVE)
    named = {"prompt": "x", "logprobs": 0}
    client.whole(COMPLETIONS, **named, logprob_token_ids=[*range(256), 0])
    refusal = client.refusal(COMPLETIONS, **named, logprob_token_ids=list(range(257)))
    assert refusal == (400, "logprob_token_ids", "array_above_max_length")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        rb'{"prompt": "\ud800"}',
        b'{"prompt": "x", "temperature": NaN}',
        b'{"prompt": "x", "temperature": 1e999}',
        b'{"prompt": "x", "max_tokens": ' + b"9" * 5000 + b"}",
        b"[" * 100_000 + b"]" * 100_000,
        b'{"messages": [{"role": "user", "content": "x"}], "chat_template_kwargs": {"a": '
        + (b"[" * 900 + b"]" * 900 + b"}}"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, "/tokenize", "/detokenize"])
def test_broken_bodies_are_400(client, route, body):
    assert error_of(client.post(route, content=body))[0] == 400


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}])
def test_a_bom_and_any_content_type_are_fine(client, headers):
    body = b'\xef\xbb\xbf{"prompt": "a\\u0000b", "echo": true, "max_tokens": 0}'
    reply = client.post(COMPLETIONS, content=body, headers=headers).json()
    assert reply["choices"][0]["text"] == "a\0b"


def test_nulls_and_fields_that_ask_for_nothing_change_nothing():
    client = Client(backend := Scripted())
    client.whole(CHAT, messages=HELLO)
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "user": "u"}
    idle |= {"store": True, "metadata": {"a": "b"}, "temperature": None, "stop": None, "n": None}
    client.whole(CHAT, **said(tool_calls=None, refusal=None, annotations=[]), **idle)
    assert backend.runs[0] == backend.runs[1]


def test_an_unknown_field_gets_the_nearest_name(client):
    response = client.post(CHAT, json={"messages": HELLO, "top_logprob": 2})
    assert error_of(response) == (400, "top_logprob", "unknown_parameter")
    assert "'top_logprobs'?" in response.json()["error"]["message"]


def test_ignoring_unknown_fields_logs_them_and_still_refuses_known_ones(caplog):
    client = Client(Scripted(), ignore_unknown_fields=True)
    client.whole(CHAT, **said(colour="red"), flavour=1)
    assert "colour" in caplog.text and "flavour" in caplog.text
    assert client.refusal(CHAT, messages=HELLO, audio={}) == (400, "audio", UNSUPPORTED)
