import asyncio

import numpy as np
import pytest

from logprobe.contract import RequestError
from logprobe.scoring import Question, Scorer
from support.questions import LEAD, logprobs_after, softmax, toy_turn
from support.toy import toy_backend


@pytest.fixture
def model():
    with Scorer(backend := toy_backend()) as model:
        yield model
    asyncio.run(backend.aclose())


def test_decide_takes_texts_lists_dicts_and_scales(model):
    urgent = model.decide("Hello", "Cat?")
    yes = softmax(logprobs_after(toy_turn("Hello\n\nCat?\nAnswer Yes or No."), ["Yes", "No"]))
    assert urgent.probabilities == pytest.approx({True: yes[0], False: yes[1]}, rel=1e-4)
    assert (urgent.choice, urgent.score) == (yes[0] > 0.5, None)
    questions = [Question("Which?", {"a": "Not b", "b": None}), Question("How?", ["a", "b"], True)]
    team, level = model.decide([{"role": "user", "content": "Hello"}], questions)
    prompt = toy_turn('Hello\n\nWhich?\nOptions:\n"a": Not b\n"b"') + LEAD
    values = logprobs_after(prompt, [' "a".', ' "b".'])
    assert list(team.probabilities.values()) == pytest.approx(softmax(values), rel=1e-4)
    assert team.total_logprob == pytest.approx(np.logaddexp(*values), abs=1e-4)
    assert level.score == pytest.approx(level.probabilities["b"])


def test_calibrating_on_no_input_leaves_equal_shares(model):
    found = model.decide("N/A", Question("Which?", ["a", "bb", "ccc"]), calibrate=True)
    assert list(found.probabilities.values()) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("questions", [[], [3], Question("?", "ab"), Question("?", [1, 2])])
def test_a_bad_question_is_refused(model, questions):
    with pytest.raises(RequestError):
        model.decide("Hello", questions)


def test_rerank_sorts_and_says_what_it_cut(model):
    found = model.rerank("Who?", ["a", "bcd", "e"], max_tokens_per_doc=1)
    asked = "\n\nIs the document relevant to the query?\nAnswer Yes or No."
    prompts = [toy_turn(f"Query: Who?\nDocument: {text}{asked}") for text in "abe"]
    scores = [softmax(logprobs_after(prompt, ["Yes", "No"]))[0] for prompt in prompts]
    assert [each.score for each in found] == pytest.approx(sorted(scores)[::-1], rel=1e-4)
    assert [(each.text, each.index) for each in found if each.truncated] == [("bcd", 1)]
    assert model.rerank("Who?", []) == []
