"""`skip_special_tokens`, on a model that writes a control token in the middle of its reply."""

import asyncio

import numpy as np
import pytest

from support.toy import CONTROLS, END, PIECES, toy_backend
from support.wire import CHAT, COMPLETIONS, HELLO, Client, Scripted

START = CONTROLS["<|start|>"]
FOLLOWS = {10: 97, 97: START, START: 98, 98: END}


@pytest.fixture(scope="module")
def speaker():
    backend = toy_backend(lambda ids: 99.0 * (np.arange(len(PIECES)) == FOLLOWS.get(ids[-1], 0)))
    yield Client(backend)
    asyncio.run(backend.aclose())


@pytest.mark.parametrize("stop", [[], ["a<|start|>c"]], ids=["a token at a time", "held back"])
@pytest.mark.parametrize(
    ("skip", "text", "offsets"),
    [(True, "ab", [1, 2, 2, 3]), (False, "a<|start|>b", [1, 2, 11, 12])],
)
def test_a_skipped_token_keeps_its_entry(speaker, stop, skip, text, offsets):
    asked = {"skip_special_tokens": skip, "spaces_between_special_tokens": False, "stop": stop}
    choice = speaker.choice(COMPLETIONS, prompt="\n", logprobs=0, **asked)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)
    assert choice["logprobs"]["tokens"] == ["a", "<|start|>", "b", "<|end|>"]
    assert speaker.choice(CHAT, messages=HELLO, **asked)["message"]["content"] == text


def test_what_would_have_to_be_ignored_is_refused(speaker):
    name = "spaces_between_special_tokens"
    assert speaker.refusal(COMPLETIONS, prompt="a", **{name: True})[:2] == (400, name)
    name = "skip_special_tokens"
    assert Client(Scripted()).refusal(COMPLETIONS, prompt="a", **{name: True})[:2] == (400, name)
