"""Questions behind each kind of proxy: answered from the upstream's own values, or refused."""

import numpy as np
import pytest

from support import upstream_model as lm
from support.questions import DECISIONS, LEAD, assert_answer, choice, logprobs_after, toy_turn
from support.upstreams import Ollama, OpenAi, Sglang, Vllm

BODY = {"input": "The cat", "questions": [choice("one", "two")]}


def true_rows(ids):
    return np.array([lm.true_row(ids[: i + 1]) for i in range(len(ids))])


@pytest.mark.parametrize(
    ("kind", "flags", "prompt"),
    [
        (Vllm, {}, toy_turn("The cat\n\nWhich?")),
        (Sglang, {}, toy_turn("The cat\n\nWhich?")),
        (OpenAi, {"echo": True}, "The cat\n\nWhich?\nAnswer: "),
    ],
)
def test_a_proxy_that_scores_answers(behind, kind, flags, prompt):
    (answer,) = behind(kind, **flags)[0].post(DECISIONS, json=BODY).json()["answers"]
    assert_answer(
        answer, logprobs_after(prompt + LEAD, [' "one".', ' "two".'], lm.encode, true_rows)
    )


def test_without_a_tokenizer_what_may_be_a_control_token_is_refused(behind):
    client, _ = behind(OpenAi, echo=True)
    for fields in ({"input": "a<|end|>"}, {"questions": [choice("a", "</s>")]}):
        assert client.refusal(DECISIONS, **BODY | fields)[::2] == (400, "unsupported_value")


@pytest.mark.parametrize("kind", [Ollama, OpenAi])
def test_a_proxy_that_cannot_score_refuses_by_name(behind, kind):
    client, fake = behind(kind)
    for route, body in ((DECISIONS, BODY), ("/v1/rerank", {"query": "a", "documents": ["b"]})):
        assert client.refusal(route, **body) == (400, "model", "unsupported_parameter")
    assert not fake.seen
