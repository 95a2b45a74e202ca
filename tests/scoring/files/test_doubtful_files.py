"""No file has another text scored than its writer meant without a word being said."""

import numpy as np
import pytest

from logprobe.scoring.errors import FileError
from logprobe.scoring.labels.lists import read_labels
from support.toy import CONTROLS, ToyTokenizer, toy_logprobs


@pytest.mark.parametrize(
    "first", ["Text, images and sound are all data.", "Text, and sound", "A cat sat.\nfoo\ttext"]
)
def test_prose_is_not_taken_for_a_header(score, first):
    content = f"{first}\nThe cat sat, and\tslept.\n"
    outcome = score("a.txt", content)
    assert (outcome.status, outcome.out) == (1, "")
    assert "--format text" in outcome.said
    rows = score("a.txt", content, "--format", "text").rows
    assert [row["text"] for row in rows] == content.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "texts", "note"),
    [
        ("a.txt", "id,text\n1,a\n", ["a"], "read as a table"),
        ("a.txt", "text\na\n", ["text", "a"], "read as plain text"),
        ("a.csv", "id,lang,text,n\n1,en,a,5\n2,b,1\n", ["a", "1"], "line 3, there are fewer"),
        ("a.csv", "text,label\na,b,\n", ["a"], "line 2, there are more"),
        ("a.csv", "text,\na, b\n", ["a"], "column with no name"),
        ("a.csv", 'id,text\n1,"a\n\n2,b\n3,c"\n', ["a\n\n2,b\n3,c"], "line 2, quotes join"),
        ("a.csv", 'text\n"a\nb\nc"\n', ["a\nb\nc"], "line 2, quotes join"),
        ("a.tsv", 'id\ttext\n1\t"a\n\n2\tb\n3\tc"\n', ['"a', "b", 'c"'], "read as text"),
    ],
)
def test_doubts_are_said(score, name, content, texts, note):
    outcome = score(name, content)
    assert (outcome.status, [row["text"] for row in outcome.rows]) == (0, texts)
    assert note in outcome.said


def test_a_sound_table_raises_no_doubt_and_its_line_breaks_are_lf(score):
    outcome = score("a.csv", 'text,id\r\n"a\r\nb\rc",1\r\n"d, e",\r\n')
    assert [row["text"] for row in outcome.rows] == ["a\nb\nc", "d, e"]
    assert "of the rows" not in outcome.said


def test_a_row_that_is_wider_by_an_empty_cell_is_an_error(score):
    bad, good = score("a.csv", "text,label\nHello, world,\nok,a\n").rows
    assert "3 cells where the table has 2" in bad["error"]
    assert (bad["logprob"], "error" in good) == (None, False)


@pytest.mark.parametrize(
    ("gap", "cell"),
    [
        (",", '"He said "hi" to me\nand left, sadly"'),
        (",", '"He said\n"hi", to me\n\nand left, sadly"'),
        (",", '"It is 5" wide\nand flat, sadly"'),
        ("\t", '"He said "hi" to me\nand left"'),
    ],
)
def test_the_rest_of_a_broken_cell_is_no_row_and_is_kept(score, gap, cell):
    *bad, good = score("a.csv", f'id{gap}text\n1{gap}{cell}\n2{gap}"a\nb"\n').rows
    assert (good["text"], "error" in good) == ("a\nb", False)
    assert all(row["logprob"] is None and "stray quote" in row["error"] for row in bad)
    lines = [gap.join((row["id"], row["text"])).rstrip(gap) for row in bad]
    assert lines == [line for line in f"1{gap}{cell}".split("\n") if line]


def test_a_line_that_is_not_json_is_kept(score, read_csv):
    score("a.jsonl", '{"text": "a"}\n{"id": 9, "text": "b",}\n', "--output", "out.csv")
    assert [row["raw_line"] for row in read_csv("out.csv")] == ["", '{"id": 9, "text": "b",}']


def test_json_numbers_keep_their_spelling(score, read_csv):
    fields = '{"text": 1.50, "x": [1e999, -0, {"y": 12345678901234567890.5}], "z": '
    outcome = score("a.jsonl", fields + 'NaN}\n{"text": "1.50"}')
    assert outcome.out.startswith(fields + "null, ")
    assert outcome.rows[0]["logprob"] == outcome.rows[1]["logprob"]
    score("a.jsonl", None, "--output", "out.csv")
    assert read_csv("out.csv")[0]["text"] == "1.50"


def test_without_a_chat_only_the_template_spells_control_tokens(score):
    arguments = ["--no-chat", "--labels", "cat,x", "--template", "<|start|>{text}: "]
    (row,) = score("a.txt", "a<|end|>", *arguments).rows
    context, values = [CONTROLS["<|start|>"], *b"a<|end|>:"], []
    for ids in map(ToyTokenizer().encode, (" cat\n", " x\n")):
        values.append(
            toy_logprobs(context + ids)[np.arange(len(ids)) + len(context) - 1, ids].sum()
        )
    assert row["total_logprob"] == pytest.approx(np.logaddexp(*values), abs=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        'Label\npos\n"a, b"\n',
        'pos,\n"a, b",\n',
        'pos,"a, b"',
        "id;category\n1;pos\n\n2;a, b\n",
        "label\tnote\npos\tgood\na, b\n",
    ],
)
def test_labels_in_a_table(tmp_path, content):
    (path := tmp_path / "labels.csv").write_text(content)
    assert [label.code for label in read_labels(path)] == ["pos", "a, b"]


@pytest.mark.parametrize("content", ["1,pos\n2,neg\n", "label\npos\na, b\n", 'pos\n"neg\n'])
def test_a_table_that_does_not_show_its_labels(tmp_path, content):
    (path := tmp_path / "labels.csv").write_text(content)
    with pytest.raises(FileError, match="quote"):
        read_labels(path)
