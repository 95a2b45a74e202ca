"""The suite, judged: each planted fault is caught by the rule that is meant for it."""

import pytest

from logprobe.conformance import Outcome, check
from logprobe.conformance.catalog import all_rules
from logprobe.conformance.runner import UNREADABLE
from support.faults import all_faults

FAULTS = all_faults()


def planted(name, rule):
    (fault,) = (fault for fault in FAULTS if (fault.name, fault.rule) == (name, rule))
    return fault


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.rule}:{fault.name}")
def test_a_fault_fails_its_rule_and_none_that_the_rule_needs(fault, relay_for, toy_reference):
    relay, profile = relay_for(fault.app), all_rules()[fault.rule].profile
    report = check(
        relay.plant(fault),
        profile="logprobe" if profile == "logprobe" else "vllm",
        tolerance=1e-3,
        only=[fault.rule],
        heavy=True,
        reference=toy_reference,
    )
    assert relay.mistakes == []
    (result,) = (result for result in report.results if result.outcome is not Outcome.PASS)
    assert (result.id, result.outcome) == (fault.rule, Outcome.FAIL), result
    assert result.expected != UNREADABLE, result.got
    assert result.expected and result.got and result.curl


def test_every_rule_has_a_fault():
    assert set(all_rules()) - {fault.rule for fault in FAULTS} == set()


def test_the_relay_alone_breaks_nothing(relay, toy_reference):
    report = check(relay.url, profile="logprobe", heavy=True, reference=toy_reference)
    assert report.having(Outcome.FAIL) == report.having(Outcome.BLOCKED) == []
    assert report.exit_code == 0
    assert report.requests == len(relay.calls)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("chat_shape_for_completions", "completions.logprobs.layout"),
        ("ignores_echo", "completions.echo.text"),
        ("not_a_number", "chat.logprobs.present"),
        ("rounded_in_one_array", "completions.values.own-entry"),
        ("offsets_in_utf16_units", "completions.offsets.code-points"),
    ],
)
def test_one_fault_is_one_failure(name, rule, relay):
    report = check(relay.plant(planted(name, rule)), tolerance=1e-3)
    assert [result.id for result in report.having(Outcome.FAIL)] == [rule]
    assert {result.reason for result in report.having(Outcome.BLOCKED)} <= {f"{rule} failed"}


def test_only_a_reference_catches_a_server_that_is_consistently_wrong(relay, toy_reference):
    url = relay.plant(planted("other_weights", "completions.reference.echo"))
    report = check(url, tolerance=1e-3, reference=toy_reference)
    failed = {result.id: result.difference for result in report.having(Outcome.FAIL)}
    wanted = dict.fromkeys(["completions.reference.echo", "completions.reference.next-token"], 0.01)
    assert failed == pytest.approx(wanted, abs=1e-5)
