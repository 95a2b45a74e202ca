"""What a quote means is decided once for a file."""

import pytest

ESCAPED = r"""id,text
1,"She said \"hi\", then"
2,"C:\new\\"
3,"A \"good\" day"
"""


@pytest.mark.parametrize(
    ("name", "content", "arguments", "texts", "note"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n2\t"Go"\n', [], ['"Hi," I said', '"Go"'], "as text"),
        ("a.tsv", 'id\ttext\n1\t"Go."\n2\tSay "hi"\n', [], ['"Go."', 'Say "hi"'], "as text"),
        ("a.csv", 'text\n"Wait," he said.\n"Go."\n', [], ['"Wait," he said.', '"Go."'], "as text"),
        ("a.tsv", 'id\ttext\n1\t"Go."\n', [], ["Go."], "--quotes none keeps"),
        ("a.tsv", 'id\ttext\n1\t"Go."\n', ["--quotes", "none"], ['"Go."'], ""),
        ("a.tsv", 'id\ttext\n1\t"Say ""hi"""\n2\t"a\tb"\n', [], ['Say "hi"', "a\tb"], ""),
        ("a.tsv", '"id"\t"text"\n"1"\t"Go."\n', [], ["Go."], ""),
        ("a.tsv", 'id\t text\n1\t "a b"\n', [], ["a b"], "--quotes none keeps"),
        ("a.csv", ESCAPED, [], ['She said "hi", then', "C:\\new\\", 'A "good" day'], "--quotes"),
        ("a.csv", 'id,text\n1,"C:\\dir\\"\n2,"a, b"\n', [], ["C:\\dir\\", "a, b"], ""),
    ],
)  # fmt: skip
def test_quotes(score, name, content, arguments, texts, note):
    outcome = score(name, content, *arguments)
    assert (outcome.status, [row["text"] for row in outcome.rows]) == (0, texts)
    assert note in outcome.said if note else "--quotes" not in outcome.said
