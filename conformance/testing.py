"""Makes each rule a pytest test."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Unpack

import pytest

from logprobe.conformance.catalog import select
from logprobe.conformance.options import Arguments, make_options
from logprobe.conformance.results import Outcome
from logprobe.conformance.rule import Level, Rule
from logprobe.conformance.runner import Session, connect
from logprobe.conformance.signals import CannotRunError
from logprobe.conformance.wire.hosting import Target

__all__ = ["rule_tests"]


def rule_tests(
    target: Target | None = None, *, fixture: str | None = None, **arguments: Unpack[Arguments]
) -> Callable[..., None]:
    """A test function with one case for each rule. Assign it to a name that starts with `test`.

    The server is `target`, a URL or an ASGI app, or else what the named `fixture` gives, whose
    scope must be the module or wider. A failed MUST fails, a failed SHOULD or an expected failure
    is an xfail, and a rule that is unsupported or blocked is skipped.
    """
    if (target is None) == (fixture is None):
        raise TypeError("Give either a target or the name of a fixture.")
    options = make_options(**arguments)
    rules = select(options)
    opened: list[Session | CannotRunError] = []

    def session_for(request: pytest.FixtureRequest) -> Session | CannotRunError:
        if not opened:
            server = target if fixture is None else request.getfixturevalue(fixture)
            stack = ExitStack()
            stack.callback(opened.clear)
            request.node.getparent(pytest.Module).addfinalizer(stack.close)
            try:
                opened.append(stack.enter_context(connect(server or "", options)))
            except CannotRunError as error:
                opened.append(error)  # or each test would wait for the same timeout
        return opened[0]

    @pytest.mark.parametrize("rule", rules, ids=lambda rule: rule.id)
    def test_rule(rule: Rule, request: pytest.FixtureRequest) -> None:
        session = session_for(request)
        if isinstance(session, CannotRunError):
            pytest.fail(str(session), pytrace=False)
        result = session.result(rule)
        if error := session.error or session.nothing_to_judge(rules):
            pytest.fail(error, pytrace=False)
        if result.fatal:
            pytest.fail(result.explain(), pytrace=False)
        if result.outcome is Outcome.FAIL:
            pytest.xfail(result.excuse or f"{Level.SHOULD}: {result.requirement}")
        if result.outcome is not Outcome.PASS:
            pytest.skip(f"{result.outcome}: {result.reason}")
        if result.unexpected_pass:
            warnings.warn(f"{rule.id} is listed as an expected failure, but passed.", stacklevel=1)

    return test_rule
