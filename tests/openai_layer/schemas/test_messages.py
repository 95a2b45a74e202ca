"""Forms of a message that real clients send."""

import pytest

from support.speakers import speaking
from support.wire import CHAT, HELLO

SAID = {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (SAID | {"type": "text"}, SAID),
        (SAID | {"reasoning": "Hm"}, SAID | {"reasoning_content": "Hm"}),
        (SAID | {"reasoning": "Hm", "reasoning_content": "Hm"}, SAID | {"reasoning_content": "Hm"}),
        (SAID | {"content": None}, SAID | {"content": ""}),
    ],
)
def test_another_form_gives_the_same_prompt(sent, meant):
    with speaking("thinker") as client:
        replies = [client.post("/tokenize", json={"messages": [*HELLO, m]}) for m in (sent, meant)]
    assert replies[0].json()["tokens"] == replies[1].json()["tokens"]


@pytest.mark.parametrize(
    ("message", "field"),
    [
        (SAID | {"reasoning": "a", "reasoning_content": "b"}, "reasoning"),
        ({"role": "user", "content": "Hi", "reasoning": "a"}, "reasoning"),
        ({"role": "user", "content": None}, "content"),
    ],
)
def test_what_has_no_meaning_is_refused(client, message, field):
    assert client.refusal(CHAT, messages=[message])[:2] == (400, f"messages[0].{field}")
