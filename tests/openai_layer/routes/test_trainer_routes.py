"""vLLM's /inference/v1/generate and SGLang's /generate, against the toy's own rows."""

import asyncio

import numpy as np
import pytest

from logprobe.openai_layer.schemas.sglang import SglangGeneration
from logprobe.openai_layer.schemas.vllm import VllmGeneration
from support.toy import CONTROLS, END, PIECES, toy_backend, toy_logits, toy_logprobs
from support.wire import Client, payloads

VLLM, SGLANG = "/inference/v1/generate", "/generate"
PROMPT = [72, 105, 33, 10]
SAID = [CONTROLS["<|start|>"], *b"ab.c", END]


def saying(ids):
    """After token 1, `SAID`. After token 2, every token is as likely as any other."""
    if ids[0] == 1:
        return 99 * (np.arange(len(PIECES)) == SAID[len(ids) - 1]).astype(np.float32)
    return toy_logits(ids) * (ids[0] != 2)


@pytest.fixture(scope="module")
def backend():
    yield (toy := toy_backend(saying, context_length=64))
    asyncio.run(toy.aclose())


@pytest.fixture(scope="module")
def client(backend):
    with Client(backend) as client:
        yield client


def near(value):
    return pytest.approx(value, abs=2e-5)


def vllm(client, token_ids=PROMPT, **params):
    reply = client.post(VLLM, json={"token_ids": token_ids, "sampling_params": params})
    assert reply.status_code == 200, reply.text
    VllmGeneration.model_validate_json(reply.content)
    return reply.json()


def sglang(client, **body):
    reply = client.post(SGLANG, json=body)
    assert reply.status_code == 200, reply.text
    for each in reply.json() if isinstance(reply.json(), list) else [reply.json()]:
        SglangGeneration.model_validate(each, strict=False)
    return reply.json()


def test_vllm_rollouts_and_their_prompt(client):
    reply = vllm(client, n=2, max_tokens=5, logprobs=2, prompt_logprobs=1, temperature=0.7, seed=1)
    assert [len(choice["token_ids"]) for choice in reply["choices"]] == [5, 5]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 10)
    for choice in reply["choices"]:
        assert (choice["finish_reason"], choice["sampling_mask"]) == ("length", None)
        rows = toy_logprobs(PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
        entries = choice["logprobs"]["content"]
        for token, entry, row in zip(choice["token_ids"], entries, rows, strict=True):
            order = np.argsort(-row).tolist()
            for item, own in zip([entry, *entry["top_logprobs"]], [token, *order[:2]], strict=True):
                assert (item["token_id"], item["token"]) == (own, f"token_id:{own}")
                assert (item["logprob"], item["rank"]) == (near(row[own]), order.index(own) + 1)
    first, *maps = reply["prompt_logprobs"]
    firsts = [next(iter(cells.values()))["logprob"] for cells in maps]
    assert first is None and firsts == near(toy_logprobs(PROMPT)[range(3), PROMPT[1:]])


def test_a_vllm_stream_joins_to_the_whole_reply(client):
    params = {"max_tokens": 4, "logprobs": 1, "seed": 2, "prompt_logprobs": 0}
    body = {"token_ids": PROMPT, "sampling_params": params, "stream": True, "request_id": "mine"}
    body |= {"stream_options": {"include_usage": True}}
    *chunks, usage, done = payloads(client.post(VLLM, json=body))
    whole, parts = vllm(client, **params), [chunk["choices"][0] for chunk in chunks]
    assert {VllmGeneration.model_validate(c).request_id for c in (*chunks, usage)} == {"mine"}
    joined = [entry for part in parts for entry in part["logprobs"]["content"]]
    assert joined == whole["choices"][0]["logprobs"]["content"]
    assert chunks[0]["prompt_logprobs"] == whole["prompt_logprobs"]
    assert (usage["usage"]["completion_tokens"], done) == (4, "[DONE]")


def test_a_sampling_mask_lists_what_each_token_was_drawn_among(backend):
    client = Client(backend, logprobs_mode="processed_logprobs")
    params = {"max_tokens": 3, "logprobs": 0, "top_k": 4, "temperature": 2, "ignore_eos": True}
    (choice,) = vllm(client, **params)["choices"]
    rows = toy_logprobs(PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1] / 2
    assert choice["sampling_mask"] == np.argsort(-rows)[:, :4].tolist()
    for entry, row in zip(choice["logprobs"]["content"], rows, strict=True):
        assert entry["logprob"] == near(
            row[entry["token_id"]] - np.logaddexp.reduce(np.sort(row)[-4:])
        )
        assert entry["top_logprobs"] == []
    assert vllm(client, [2], **params)["choices"][0]["sampling_mask"] is None


@pytest.mark.parametrize(
    ("stops", "count", "matched", "trimmed", "kept"),
    [
        ({}, 6, END, "ab.c", "ab.c"),
        ({"stop": ["x", "b."]}, 4, "b.", "a", "ab."),
        ({"stop": "x", "stop_token_ids": [46]}, 4, 46, "ab", "ab."),
    ],
)
def test_an_ending_is_told_and_its_tokens_are_kept(client, stops, count, matched, trimmed, kept):
    (choice,) = vllm(client, [1], logprobs=0, **stops)["choices"]
    assert choice["token_ids"] == SAID[:count] and len(choice["logprobs"]["content"]) == count
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", matched if stops else None)
    spelled = "<|start|>" + kept + "<|end|>" * (not stops)
    for params, text in (
        ({}, trimmed),
        ({"no_stop_trim": True}, kept),
        ({"no_stop_trim": True, "skip_special_tokens": False}, spelled),
    ):
        params |= stops | {"max_new_tokens": None}
        reply = sglang(client, input_ids=[1], sampling_params=params, return_logprob=True)
        meta = reply["meta_info"]
        assert (reply["text"], meta["finish_reason"]) == (
            text,
            {"type": "stop", "matched": matched},
        )
        assert [entry[1] for entry in meta["output_token_logprobs"]] == reply["output_ids"]
        assert reply["output_ids"] == SAID[:count]


@pytest.mark.parametrize("k", [0, 2])
@pytest.mark.parametrize("new", [0, 3])
@pytest.mark.parametrize("as_text", [False, True])
def test_sglang_lists_from_each_start(client, k, new, as_text):
    named, starts = [9, 200, 4, 33], [-1, 0, 1, 3, 4]
    prompts = {"text": [bytes(PROMPT).decode()] * 5} if as_text else {"input_ids": [PROMPT] * 5}
    fields = {"return_logprob": True, "top_logprobs_num": k, "token_ids_logprob": named}
    params = {"max_new_tokens": new, "n": 2, "ignore_eos": True}
    replies = sglang(client, **prompts, **fields, sampling_params=params, logprob_start_len=starts)
    for reply, start in zip(replies, np.repeat(starts, 2), strict=True):
        ids, meta = PROMPT + reply["output_ids"], reply["meta_info"]
        rows = toy_logprobs(ids)
        assert meta["finish_reason"] == {"type": "length", "length": new}
        assert ("input_top_logprobs" in meta) == bool(k)

        def entries(at, tokens, rows=rows):
            return [[near(rows[at - 1, token]), token, None] for token in tokens]

        opens = 0 <= start < 4
        sides = {"input": range(start + 1, 4) if opens else [], "output": range(4, 4 + new)}
        for side, places in sides.items():
            blank = side == "input" and opens
            own = [entries(at, [ids[at]])[0] for at in places]
            assert (
                meta[f"{side}_token_logprobs"] == [[None, ids[start % 4], None]] * int(blank) + own
            )
            listed = [entries(at, named) for at in places]
            assert meta[f"{side}_token_ids_logprobs"] == [None] * int(blank) + listed
            tops = [entries(at, np.argsort(-rows[at - 1])[:k]) for at in places]
            assert not k or meta[f"{side}_top_logprobs"] == [None] * int(blank) + tops


def test_sglang_takes_a_format_and_the_servers_mode(backend):
    client, params = Client(backend, logprobs_mode="scaled_logprobs"), {"temperature": 2}
    body = {"input_ids": PROMPT, "return_logprob": True, "return_text_in_logprobs": True}
    for format, text in (({"regex": "xy"}, "xy"), ({"json_schema": '{"const": 7}'}, "7")):
        reply = sglang(client, **body, sampling_params=params | format | {"max_new_tokens": 9})
        row = toy_logprobs(PROMPT)[-1] / 2
        value = near(row[ord(text[0])] - np.logaddexp.reduce(row))
        assert reply["text"] == text
        assert reply["meta_info"]["output_token_logprobs"][0] == [value, ord(text[0]), text[0]]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (VLLM, {"token_ids": [5, 999]}, "token_ids"),
        (VLLM, {"token_ids": [5, [6]]}, "token_ids[1]"),
        (VLLM, {"token_ids": [5] * 64}, "token_ids"),
        (VLLM, {"features": {"mm_hashes": {}}}, "features"),
        (VLLM, {"sampling_params": {"logprobs": 101}}, "sampling_params.logprobs"),
        (VLLM, {"sampling_params": {"stop_token_ids": [999]}}, "sampling_params.stop_token_ids"),
        (VLLM, {"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
        (SGLANG, {"input_ids": [[5], [999]]}, "input_ids"),
        (SGLANG, {"input_ids": [[5], 6]}, "input_ids[1]"),
        (SGLANG, {"text": "a"}, "text"),
        (SGLANG, {"logprob_start_len": 3}, "logprob_start_len"),
        (SGLANG, {"logprob_start_len": 3, "input_ids": None, "text": "ab"}, "logprob_start_len"),
        (SGLANG, {"logprob_start_len": [0, 0]}, "logprob_start_len"),
        (SGLANG, {"token_ids_logprob": [999]}, "token_ids_logprob"),
        (SGLANG, {"token_ids_logprob": [5, 5]}, "token_ids_logprob"),
        (SGLANG, {"token_ids_logprob": [5], "return_logprob": False}, "token_ids_logprob"),
        (SGLANG, {"top_logprobs_num": 101, "token_ids_logprob": [5]}, "top_logprobs_num"),
        (SGLANG, {"stream": True}, "stream"),
        (SGLANG, {"sampling_params": {"regex": "a" * 2**20}}, "sampling_params.regex"),
        (SGLANG, {"sampling_params": {"regex": "(", "max_new_tokens": 1}}, "sampling_params.regex"),
        (SGLANG, {"sampling_params": {"min_new_tokens": 200}}, "sampling_params.min_new_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_it_was_sent(client, route, fields, param):
    body = {"input_ids": [5, 6], "return_logprob": True, "sampling_params": {"max_new_tokens": 1}}
    body = {"token_ids": [5, 6]} if route == VLLM else body
    assert client.refusal(route, **body | fields)[:2] == (400, param)
