import json
from contextlib import ExitStack
from functools import cache

import pytest

from logprobe.conformance.wire.hosting import hosted
from support.faults import toy_app
from support.relay import Call, relay_to
from support.toy import ToyTokenizer, toy_logprobs


@pytest.fixture(scope="package")
def relay_for():
    """Gives the relay before the app that a function makes. Each app is started once."""
    with ExitStack() as stack:
        yield cache(lambda app: stack.enter_context(relay_to(stack.enter_context(hosted(app())))))


@pytest.fixture
def relay(relay_for):
    """Before the toy model, with no fault planted."""
    relay = relay_for(toy_app)
    relay.plant(Call.forward)
    return relay


@pytest.fixture(scope="package")
def toy_reference(tmp_path_factory):
    """Worked out from the toy's logits, without the server."""

    def case(prompt, text):
        ids = ToyTokenizer().encode(text)
        rows = toy_logprobs(ids)
        own = [rows[place, token] for place, token in enumerate(ids[1:])]
        best = sorted(rows[-1], reverse=True)[:5]
        return {"prompt": prompt, "ids": ids, "logprobs": own, "next_logprobs": best}

    chat = "<|start|>user\nHello<|end|>\n<|start|>assistant\n"
    cases = [
        case("the café sat", "the café sat"),
        case([{"role": "user", "content": "Hello"}], chat),
    ]
    head = {"format": "logprobe-reference", "version": 1, "model": "toy", "recorded_with": "numpy"}
    path = tmp_path_factory.mktemp("reference") / "toy.json"
    path.write_text(json.dumps(head | {"cases": cases}))
    return path
