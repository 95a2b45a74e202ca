"""Faults to plant in a good server, one module a topic. Every rule must fail for one of them.

    @fault("*.logprobs.present")             # `*` plants it on chat, and then on completions
    def drops_logprobs(call):                # support.relay.Call
        return call.forward("logprobs")      # the good answer, without that field

    @edit("models.list.shape", path="/v1/models")
    def no_owner(call, answer):              # changes a good answer with status 200, in place
        del answer.doc["data"][0]["owned_by"]

A fault sees the requests to `path`: by default those of its rule's route, or else of both routes.
The good server is the toy model, unless `app` is a function that makes another ASGI app.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from logprobe.openai_layer import create_app
from support.relay import ROUTES
from support.toy import PIECES, toy_backend, toy_logits

_FAULTS = []


def toy_app():
    return create_app({"toy": toy_backend()})


def wordy_logits(ids):
    """The toy's, but as fond of tokens that start with a space as a real model is."""
    row = toy_logits(ids)
    row[[id for id, piece in enumerate(PIECES) if piece[:1] == b" " and piece.strip()]] += 4
    return row


def wordy_app():
    return create_app({"toy": toy_backend(wordy_logits)})


@dataclass(frozen=True)
class Fault:
    name: str
    rule: str
    paths: tuple
    action: Callable
    app: Callable

    def __call__(self, call):
        return self.action(call) if call.path in self.paths else call.forward()


def fault(*rules, path=None, app=toy_app):
    def register(action):
        for pattern in rules:
            for rule in dict.fromkeys(pattern.replace("*", route) for route in ROUTES.values()):
                own = [p for p, route in ROUTES.items() if rule.startswith(f"{route}.")]
                paths = (path,) if path else tuple(own or ROUTES)
                _FAULTS.append(Fault(action.__name__, rule, paths, action, app))
        return action

    return register


def edit(*rules, **options):
    def register(change):
        def action(call):
            answer = call.forward()
            if answer.status == 200:
                change(call, answer)
            return answer

        action.__name__ = change.__name__
        fault(*rules, **options)(action)
        return change

    return register


def all_faults():
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return list(_FAULTS)
