"""Each proxy against a fake of its server: the whole suite, and the true values."""

import numpy as np
import pytest

from logprobe.adapters import load_backend
from logprobe.conformance import Outcome, check
from logprobe.openai_layer import create_app
from support import upstream_model as lm
from support.upstreams import URL, Lmdeploy, Ollama, OpenAi, Sglang, Tgi, Vllm
from support.wire import CHAT, COMPLETIONS, HELLO

TEXT = "The cat 😀 sat 🦊 é"


# A proxy that refused everything would fail nothing, so each must also pass this many rules.
@pytest.mark.parametrize(
    ("kind", "flags", "least"),
    [
        (Vllm, {}, 170),
        (Sglang, {"deterministic": True}, 170),
        (Lmdeploy, {}, 120),
        (Tgi, {}, 90),
        (Ollama, {}, 95),
        (OpenAi, {"echo": True}, 110),
    ],
)
def test_the_suite_passes(kind, flags, least, tokenizer_folder):
    with kind(tokenizer_folder, **flags).running() as fake:
        report = check(create_app({"m": load_backend(URL, **fake.options)}), profile="logprobe")
    assert [f"{r.id}: {r.explain()}" for r in report.having(Outcome.FAIL)] == []
    assert report.exit_code == 0
    assert len(report.having(Outcome.PASS)) >= least


def assert_true(entry, ids, k):
    """A chat entry for the last of `ids`."""
    row = lm.true_row(ids[:-1])
    assert bytes(entry["bytes"]) == lm.PIECES[ids[-1]]
    assert entry["logprob"] == pytest.approx(row[ids[-1]], abs=1e-5)
    top = [(bytes(each["bytes"]), each["logprob"]) for each in entry["top_logprobs"]]
    assert top == [(lm.PIECES[i], pytest.approx(v, abs=1e-5)) for i, v in lm.best(row, k)]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (Vllm, {}),
        (Vllm, {"mode": "processed"}),
        (Sglang, {}),
        (Sglang, {"incremental": True, "original_logprob": True}),
        (Lmdeploy, {}),
    ],
)
def test_values_stay_raw_under_any_sampler(kind, flags, behind):
    client, _ = behind(kind, **flags)
    edits = {"repetition_penalty": 1.5} if kind is Lmdeploy else {"logit_bias": {"70": 4}}
    body = {"temperature": 0.6, "top_p": 0.8, "max_tokens": 20, "ignore_eos": True, **edits}
    choice = client.choice(
        CHAT, messages=HELLO, logprobs=True, top_logprobs=4, return_token_ids=True, **body
    )
    ids = lm.encode_chat(HELLO)
    assert len(choice["token_ids"]) == 20
    for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        ids.append(token)
        assert_true(entry, ids, 4)


@pytest.mark.parametrize(
    ("kind", "flags", "k"),
    [(Vllm, {}, 3), (Sglang, {}, 3), (Lmdeploy, {}, 3), (Tgi, {}, 0), (OpenAi, {"echo": True}, 3)],
)
def test_echo_gives_the_true_values(kind, flags, k, behind):
    client, _ = behind(kind, **flags)
    arrays = client.choice(COMPLETIONS, prompt=TEXT, echo=True, logprobs=k, max_tokens=0)[
        "logprobs"
    ]
    ids = lm.encode(TEXT)
    rows = [lm.true_row(ids[:i]) for i in range(1, len(ids))]
    own = [row[token] for row, token in zip(rows, ids[1:], strict=True)]
    assert arrays["token_logprobs"] == pytest.approx([None, *own], abs=1e-5)
    for row, top in zip(rows, arrays["top_logprobs"][1:], strict=True):
        assert sorted(top.values())[::-1][:k] == pytest.approx(np.sort(row)[::-1][:k], abs=1e-5)
    assert arrays["text_offset"].count(TEXT.index("🦊")) > 1


def test_a_shared_prefix_is_scored_once(behind):
    client, fake = behind(Sglang)
    start = lm.encode("The capital of France is")
    prompts = [[*start, 70, 71], [*start, 80], start[:3], [*start, 70, 72, 73], [*start, 80]]
    reply = client.whole(COMPLETIONS, prompt=prompts, echo=True, logprobs=1, max_tokens=0, n=2)
    for choice in reply["choices"]:
        ids = prompts[choice["index"] // 2]
        own = [lm.true_row(ids[:i])[ids[i]] for i in range(1, len(ids))]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(own, abs=1e-5)
    scored = sum(len(body["input_ids"]) - body["logprob_start_len"] - 1 for _, body in fake.seen)
    assert scored == len({tuple(ids[: i + 1]) for ids in prompts for i in range(1, len(ids))})


def test_likelihood_works_through_a_proxy(behind):
    client, _ = behind(Vllm)
    body = {"prompt": lm.encode("The cat"), "candidates": [[70, 71], [70, 72], [73]]}
    for candidate, got in zip(
        body["candidates"],
        client.post("/v1/likelihood", json=body).json()["candidates"],
        strict=True,
    ):
        rows = [lm.true_row(body["prompt"] + candidate[:i]) for i in range(len(candidate))]
        total = sum(row[token] for row, token in zip(rows, candidate, strict=True))
        assert got["logprob"] == pytest.approx(total, abs=1e-4)
