import pytest

from support.wire import CHAT, COMPLETIONS, HELLO


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, {"prompt": "Hello", "max_tokens": 1, "n": 2}),
        (CHAT, {"messages": HELLO, "max_tokens": 1}),
        ("/v1/likelihood", {"prompt": "Hello", "candidates": [" cat", " world"]}),
    ],
)
def test_the_salt_reaches_every_task(client, toy, monkeypatch, route, body):
    seen, run = [], toy.model.run
    monkeypatch.setattr(toy.model, "run", lambda tasks: seen.extend(tasks) or run(tasks))
    assert client.post(route, json=body | {"cache_salt": "pepper"}).status_code == 200
    assert {task.cache_salt for task in seen} == {"pepper"}
    assert client.refusal(route, **body, cache_salt="")[:2] == (400, "cache_salt")
