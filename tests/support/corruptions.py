"""Corrupts one field of one kind of reply, and then makes the reply agree with itself again.

So a token's bytes follow its spelling, its own alternative and the text follow the token, and a
total follows its parts. A check of one reply against itself sees nothing.
"""

import json
import random
import re
from dataclasses import replace
from unittest import mock

from logprobe.conformance.options import make_options
from logprobe.conformance.runner import Session, greet
from logprobe.conformance.wire.client import Client
from logprobe.openai_layer import create_app
from support.faults import wordy_logits
from support.faults.applications import ToyEmbedder
from support.faults.rows import ARRAYS
from support.toy import toy_backend

_SPELLINGS = ("token", "decoded_token", "text", "content", "delta", "prompt")


def both_kinds_app():
    return create_app({"toy": toy_backend(wordy_logits), "embedder": ToyEmbedder()})


def ways(name, value):
    """How a field can be wrong: for each way, a function from the right value to a wrong one."""
    if name in ("created", "created_at"):
        return {"milliseconds": lambda seconds: seconds * 1000}
    if name == "cached_tokens":
        return {"too-many": lambda number: number + 1000}
    if name == "sequence_number":
        return {"constant": lambda _: 0}
    if name == "embedding" and isinstance(value, str):
        return {"shortened": lambda base64: base64[16:]}
    if name == "bytes":
        return {"alone": lambda data: [*data, 120]}
    if isinstance(value, bool):
        return {"flipped": lambda flag: not flag}
    if isinstance(value, int):
        return {"plus-one": lambda number: number + 1}
    if isinstance(value, float):
        return {"lowered": lambda number: number - 0.25}
    if name == "id" and len(value) > 20:
        return {"constant": lambda id: re.sub("[0-9a-f]{12,}", "0", id)}
    found = {"changed": lambda text: text + "x"}
    if name in _SPELLINGS:
        found["unspaced"] = lambda text: text.lstrip(" ") or text
    return found


def _leaves(node, path=()):
    """Each value with its path, its holder and its key. A token's own alternative is left out."""
    if isinstance(node, list):
        children = [(path, place) for place in range(len(node))]
    else:
        # A field has one name in a whole reply and in a stream, in a list and alone.
        alias = {"response": (), "data": (), "delta": ("message" if "index" in node else "delta",)}
        children = [(path + alias.get(key, (key,)), key) for key in node]
    for name, key in children:
        value = node[key]
        if isinstance(value, dict | list) and key != "bytes":
            if not isinstance(value, _Own):
                yield from _leaves(value, name)
        elif value is not None:
            yield name, node, key


class _Own(dict):
    """The alternative that is the entry's own token."""


def _objects(node):
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in list(node.values() if isinstance(node, dict) else node):
            yield from _objects(child)


def _unfold(document):
    """Makes entries of a completion's arrays and of the maps of `prompt_logprobs`."""
    for node in _objects(document):
        if "text_offset" in node:
            node["entries"] = [
                {"token": token, "logprob": value, "offset": offset}
                | {"top_logprobs": [{"token": t, "logprob": v} for t, v in (top or {}).items()]}
                for token, value, top, offset in zip(*map(node.pop, ARRAYS), strict=True)
            ]
        if isinstance(node.get("prompt_logprobs"), list):
            rows = [
                [{"id": int(id)} | row[id] for id in row] for row in node["prompt_logprobs"][1:]
            ]
            node["prompt_logprobs"] = [{"actual": row[0], "others": row[1:]} for row in rows]
        if "token" in node and "top_logprobs" in node:
            node["top_logprobs"] = [
                _Own(other) if other["token"] == node["token"] else other
                for other in node["top_logprobs"]
            ]


def _fold(document):
    for node in _objects(document):
        if "entries" in node:
            rows = node.pop("entries")
            maps = [{o["token"]: o["logprob"] for o in r["top_logprobs"]} or None for r in rows]
            node |= {"tokens": [r["token"] for r in rows], "top_logprobs": maps}
            node["token_logprobs"] = [row["logprob"] for row in rows]
            node["text_offset"] = [row["offset"] for row in rows]
        if isinstance(node.get("prompt_logprobs"), list):
            rows = [[row["actual"], *row["others"]] for row in node["prompt_logprobs"]]
            node["prompt_logprobs"] = [None, *({str(i.pop("id")): i for i in row} for row in rows)]


def _corrupt(document, field, way):
    _unfold(document)
    spelled = [(choice, _spelled(choice)) for choice in document.get("choices", ())]
    for path, holder, key in list(_leaves(document)):
        if ".".join(path) == field and (change := ways(path[-1], holder[key]).get(way)):
            before, holder[key] = holder[key], change(holder[key])
            if isinstance(holder, dict):
                _follow(holder, key, before)
    for choice, before in spelled:
        holder = choice.get("message") or choice.get("delta") or choice
        name = "text" if holder is choice else "content"
        if before and holder.get(name) == before:
            holder[name] = _spelled(choice)
    _fold(document)


def _spelled(choice):
    logprobs = choice.get("logprobs") or {}
    return "".join(e["token"] for e in logprobs.get("entries") or logprobs.get("content") or ())


def _follow(holder, key, before):
    """Changes whatever repeats the value that was changed."""
    if key == "token" and holder.get("bytes") == list(before.encode()):
        holder["bytes"] = list(holder["token"].encode())
    if key != "total_tokens" and key.endswith("_tokens") and "total_tokens" in holder:
        holder["total_tokens"] += holder[key] - before
    for own in (o for o in holder.get("top_logprobs") or () if isinstance(o, _Own)):
        own.update({name: holder[name] for name in own})


def _documents(exchange):
    if not exchange.content_type.startswith("text/event-stream"):
        return [json.loads(exchange.data)]
    lines = exchange.data.decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def _kinds(exchange):
    """What a corruption can be confined to. That of a route reaches its streams too."""
    if exchange.status != 200:
        return ["error"]
    name = exchange.request.path.removeprefix("/v1").strip("/").replace("chat/completions", "chat")
    name = name.partition("?")[0].partition("/")[0]
    streamed = exchange.content_type.startswith("text/event-stream")
    return [name, f"{name}-stream"] if streamed else [name]


class Replay(Client):
    """Asks the server once for each request, and corrupts its answer afresh for each run."""

    def __init__(self, url):
        super().__init__(url, None, 60)
        self._answers = {}
        self._corruption = None
        self.seen = set()
        """The corruptions that the replies of the last clean run offer: (kind, field, way)."""
        self.sampled = False
        """Whether the last run drew tokens at random, and so may catch a fault only by luck."""

    def send(self, request):
        self.sampled |= bool(re.search(r'"temperature": (1|0\.\d*[1-9])', request.body or ""))
        if request not in self._answers:
            self._answers[request] = super().send(request)
        exchange = self._answers[request]
        if self._corruption is None:
            self._note_fields(exchange)
            return exchange
        kind, field, way = self._corruption
        if kind not in _kinds(exchange):
            return exchange
        for document in (documents := _documents(exchange)):
            _corrupt(document, field, way)
        texts = list(map(json.dumps, documents))
        if exchange.content_type.startswith("text/event-stream"):
            texts = [f"data: {text}\n\n" for text in (*texts, "[DONE]")]
        return replace(exchange, data="".join(texts).encode())

    def _note_fields(self, exchange):
        for document in _documents(exchange):
            _unfold(document)
            for path, holder, key in _leaves(document):
                for way, change in ways(path[-1], holder[key]).items():
                    if change(holder[key]) != holder[key]:
                        self.seen.add((_kinds(exchange)[-1], ".".join(path), way))

    def result(self, rule, profile, corruption=None):
        """That of the rule alone. It sends the same requests each time."""
        self._corruption, self.seen, self.sampled = corruption, set(), False
        model = "embedder" if rule.id.startswith("embeddings") else "toy"
        options = make_options(profile=profile, tolerance=1e-3, model=model)
        with mock.patch("random.SystemRandom", return_value=random.Random(rule.id)):
            server = greet(self, options)
            return Session(server).result(replace(rule, needs=()))
