"""docs/plugins.md can be followed with nothing else at hand."""

import ast
import re
from pathlib import Path

import pytest

from logprobe.conformance import check
from logprobe.openai_layer import create_app
from logprobe.scoring import Scorer

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "ngram"
CORPUS = str(ROOT / "LICENSE")


def blocks(language):
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture(scope="module")
def load():
    exec("".join(blocks("python")[:-1]), module := {})
    return module["plugin"].load


def test_the_page_holds_the_whole_example():
    *steps, test = blocks("python")
    _docstring, *code = ast.parse((EXAMPLE / "logprobe_ngram.py").read_text()).body
    assert list(map(ast.dump, ast.parse("".join(steps)).body)) == list(map(ast.dump, code))
    assert test == (EXAMPLE / "test_ngram.py").read_text()
    assert blocks("toml") == [(EXAMPLE / "pyproject.toml").read_text()]


@pytest.mark.parametrize("text", ["hello", "a<end>b"])
def test_every_byte_of_a_text_is_scored(load, text):
    with Scorer(load(CORPUS)) as scorer:
        assert scorer.score(text).tokens == len(text)


def test_a_context_too_short_for_the_rules_is_named(load):
    report = check(
        create_app({"ngram": load(CORPUS, max_model_len=8)}), only=["*.logprobs.present"]
    )
    assert report.exit_code == 2 and "context length" in report.error
