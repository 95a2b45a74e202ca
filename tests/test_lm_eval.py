"""An unmodified lm-evaluation-harness gets from the server what it gets from transformers.

Equal accuracy would prove nothing, so each sample is compared. LM_EVAL_LIMIT=1000 runs the tasks
whole.
"""

import contextlib
import os

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from support.gguf_files import smol_gguf
from support.models import SMOL
from support.server import serve

LIMITS = {"blimp_local": 20, "mmlu_local": 2}


def evaluate(shared, model, /, **arguments):
    """Each request's log-likelihood and greedy flag, in the tasks' order."""
    manager = TaskManager(include_path=str(shared / "lm_eval"), include_defaults=False)
    answers = []
    with contextlib.chdir(shared):
        for task, limit in LIMITS.items():
            samples = lm_eval.simple_evaluate(
                model,
                arguments,
                tasks=[task],
                task_manager=manager,
                limit=int(os.environ.get("LM_EVAL_LIMIT", limit)),
                batch_size=8,
                device="cpu",
                bootstrap_iters=0,
            )["samples"][task]
            answers += [answer for sample in samples for answer in sample["filtered_resps"]]
    return answers


@pytest.fixture(scope="module")
def expected(shared):
    return evaluate(shared, "hf", pretrained=SMOL, dtype="float32")


@pytest.mark.parametrize("tokenizer", ["remote", "huggingface"])
def test_each_sample_scores_as_with_transformers(shared, smol_url, expected, tokenizer):
    url = f"{smol_url}/v1/completions"
    got = evaluate(
        shared, "local-completions", model=SMOL, base_url=url, tokenizer_backend=tokenizer
    )
    worst = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(got, expected, strict=True))
    print(f"{len(got)} requests, at most {worst:.1e} apart")
    assert worst < 2e-3
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
    assert {bool(greedy) for _, greedy in got} == {True, False}


@pytest.mark.parametrize("kind", ["gguf", "local-completions"])
def test_a_float32_gguf_file_scores_as_with_transformers(shared, expected, kind):
    with serve(smol_gguf("f32"), "--served-model-name", SMOL) as url:
        route = "" if kind == "gguf" else "/v1/completions"
        got = evaluate(shared, kind, model=SMOL, base_url=url + route)
    assert [value for value, _ in got] == pytest.approx([value for value, _ in expected], abs=2e-3)
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
