"""Wordings, examples, ends and the BOS, against sums over the prompt written out in full."""

import math
from pathlib import Path

import numpy as np
import pytest

from logprobe.adapters import TokenBackend
from logprobe.engine_local import EngineModel
from logprobe.scoring import Label, Scorer
from logprobe.scoring.labels.lists import read_labels
from support.toy import END, ToyTokenizer, toy_backend, toy_engine
from support.toy_score import toy_sum

encode = ToyTokenizer().encode
TEMPLATE = ["--template", r"Pick {labels}\n\nQ {text}\nA:"]


def total(context, answers):
    sums = [toy_sum(encode(context + answer), len(encode(context))) for answer in answers]
    return pytest.approx(np.logaddexp.reduce(sums), abs=1e-3)


def test_the_model_reads_wordings_and_the_output_has_codes(score):
    Path("l.csv").write_text("label,wording,description\n1,up,Goes up\n2,down,\n")
    (row,) = score("a.txt", "x", "--labels-file", "l.csv", "--no-chat", *TEMPLATE).rows
    prompt = "Pick \n- up: Goes up\n- down\n\nQ x\nA:"
    assert row["total_logprob"] == total(prompt, [" up\n", " down\n"])
    assert {row["best_label"], row["runner_up"]} == {"1", "2"}
    assert row["confidence"] == row[f"p({row['best_label']})"] >= 0.5


def test_examples_follow_the_instruction_which_is_given_once(score):
    Path("e.csv").write_text("Text,Label\nfoo,A_B\nbar,c\n")
    arguments = ["--labels", "a_b,c", "--reword", "--examples", "e.csv", *TEMPLATE]
    (row,) = score("a.txt", "x", *arguments, "--no-chat", "--end", ".").rows
    prompt = "Pick a b, c\n\nQ foo\nA: a b.\n\nQ bar\nA: c.\n\nQ x\nA:"
    assert row["total_logprob"] == total(prompt, [" a b.", " c."])
    turn = "<|start|>user\n{}\nA:<|end|>\n<|start|>assistant\n"
    chat = f"{turn}a b<|end|>\n{turn}c<|end|>\n{turn}".format(
        "Pick a b, c\n\nQ foo", "Q bar", "Q x"
    )
    assert score("a.txt", None, *arguments).rows[0]["total_logprob"] == total(
        chat, ["a b<|end|>", "c<|end|>"]
    )
    Path("e.csv").write_text("text,label\nfoo,d\n")
    assert "Example 1: Its label, 'd', is not" in score("a.txt", None, *arguments).said


def test_shots_are_the_most_similar_examples_with_the_nearest_last(score):
    rows = ["lost card,a", "zzz,a", "card fee,b", "hello,b"]
    Path("e.csv").write_text("\n".join(["text,label", *rows]))
    arguments = ["--labels", "a,b", *TEMPLATE, "--no-chat", "--end", ".", "--shots", "2"]
    (row,) = score("a.txt", "I lost my CARD", *arguments, "--examples", "e.csv").rows
    prompt = "Pick a, b\n\nQ card fee\nA: b.\n\nQ lost card\nA: a.\n\nQ I lost my CARD\nA:"
    assert row["total_logprob"] == total(prompt, [" a.", " b."])
    assert "need --examples: --shots" in score("a.txt", None, *arguments).said


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("l.json", '{"a": "Ay", "b": "Be"}', [Label("a", "Ay"), Label("b", "Be")]),
        ("l.json", '[{"label": "a", "description": "d"}]', [Label("a", description="d")]),
        ("l.csv", "description,category\nx,a\ny,b\nz,a\n", [Label("a"), Label("b")]),
        ("l.csv", "Our topics\n\nlabel;wording\na;A, y\nb;\n", [Label("a", "A, y"), Label("b")]),
        ("l.csv", "sep=;\nid;label\n1;a\n2;b\n", [Label("a"), Label("b")]),
    ],
)
def test_labels_files(tmp_path, name, content, labels):
    (tmp_path / name).write_text(content)
    assert list(read_labels(tmp_path / name)) == labels


def test_a_label_has_one_wording(score):
    Path("l.csv").write_text("label,wording\na,x\nb,y\na,z\n")
    assert "'a' has two wordings" in score("a.txt", "x", "--labels-file", "l.csv").said


def test_examples_among_the_checked_rows_are_pointed_out(score):
    Path("e.csv").write_text("text,from,label\nfoo,me,a\nbar,you,b\n")
    arguments = ["--labels", "a,b", "--examples", "e.csv", "--gold", "label"]
    said = score("a.csv", "text,from,label\nfoo,me,a\nx,you,b\n", *arguments).said
    assert "1 of the rows are also examples" in said
    tried = score("a.csv", None, *arguments, "--try-templates", "--template", "{from}: {text}")
    assert (tried.status, "{from}: {text}" in tried.out) == (0, True)


def test_one_switch_says_whether_a_bos_comes_first(score):
    arguments = ["--labels", "a,b", "--no-chat", "--template", "{text}", "--bos"]
    (row,) = score("a.txt", "x<|end|>", *arguments).rows
    sums = [toy_sum([END, *b"x<|end|> ", label, 10], 9) for label in b"ab"]
    assert row["total_logprob"] == pytest.approx(np.logaddexp(*sums), abs=1e-3)
    with Scorer(toy_backend()) as model:
        assert model.rank("x", ["a"])[0].total_logprob == total("x", ["a"])
        assert model.rank("x", ["a"], bos=True)[0].logprob == total("<|end|>x", ["a"])
        assert model.score("xa", bos=False).logprob == total("x", ["a"])


def test_an_end_closes_candidates_and_its_lack_is_pointed_out():
    with Scorer(toy_backend()) as model:
        with pytest.warns(UserWarning, match="'a' is the start of 'ab'"):
            model.rank("x", ["ab", "a"])
        with pytest.warns(UserWarning, match="white space"):
            model.rank("x\n", ["b", "a"])
        assert model.rank("x", ["ab", "a"], end=".")[0].total_logprob == total("x", ["ab.", "a."])


class Narrow(ToyTokenizer):
    """Like T5's, it drops line breaks, and has one token for all that it cannot spell."""

    def encode(self, text):
        return super().encode(text.replace("\n", "").encode("ascii", "replace").decode())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["好,坏", "--end", "."], "cannot tell"), (["card,card fee"], "Name it with --end")],
)
def test_labels_that_the_vocabulary_cannot_keep_apart_stop_the_run(score, arguments, cause):
    def load():
        return TokenBackend(EngineModel(toy_engine()), Narrow(chat=False))

    outcome = score("a.txt", "a\nb", "--labels", *arguments, load=load)
    assert (outcome.status, outcome.out) == (1, "")
    assert cause in outcome.said


def test_a_bos_that_the_model_lacks_is_left_out():
    tokenizer = ToyTokenizer()
    backend = TokenBackend(EngineModel(toy_engine()), tokenizer)
    tokenizer.controls, tokenizer.special_tokens = {"<s>": 9999}, {"bos_token": "<s>"}
    with Scorer(backend) as model:
        found = model.score("abc")
    assert found.logprob == total("a", ["bc"])
    assert found.bits_per_byte == pytest.approx(-found.logprob / math.log(2) / 2)
