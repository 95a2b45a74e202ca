"""That a stop string cuts the text and the entries at the right place."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from logprobe.conformance.compare import same_generation, same_reply
from logprobe.conformance.probe import Probe
from logprobe.conformance.replies import Choice, Route
from logprobe.conformance.rule import Source, on_both_routes
from logprobe.conformance.signals import Inconclusive, expect, expect_equal

_NEVER = "\u2603\u2604"


def _stops(baseline: Choice) -> dict[str, str]:
    """Stop strings that the model is known to write, by the case that each makes."""
    tokens = baseline.tokens
    if len(tokens) < 5 or not all(tokens[:5]) or not baseline.text.startswith("".join(tokens[:5])):
        raise Inconclusive("the model's reply does not start with five whole tokens")
    inner = next((token[1:] for token in tokens[1:5] if len(token) > 2), None)
    return {
        "that spans two tokens": tokens[2][-1] + tokens[3][0],
        "that nearly matches": tokens[2] + tokens[3] + _NEVER,
        "that is the first token": tokens[0],
        **({"that starts inside a token": inner} if inner else {}),
    }


def _cases(probe: Probe, route: Route) -> Iterator[tuple[Choice, Choice, str, str]]:
    """The reply without a stop, the reply with one, the stop and its description."""
    baseline = probe.generate(route).choice
    for case, stop in _stops(baseline).items():
        stopped = probe.generate(route, stop=[stop]).choice
        if baseline.text.startswith(stopped.text) or stopped.text.startswith(baseline.text):
            yield baseline, stopped, stop, f"with a stop {case}, {stop!r}"
        else:  # the model wrote something else, which only a near-tie excuses
            same_generation(probe, stopped, baseline, f"with the stop {stop!r}")


@on_both_routes(
    "*.stop.text",
    "The text ends just before the first match of a stop string, wherever in a token that is.",
    Source.OPENAI,
    needs=("*.tokens.spell-text",),
)
def text(probe: Probe, route: Route) -> None:
    for baseline, stopped, stop, how in _cases(probe, route):
        expect_equal(stopped.text, baseline.text.partition(stop)[0], f"the text {how}")
        reason = "stop" if stop in baseline.text else baseline.finish
        expect_equal(stopped.finish, reason, f"the finish reason {how}")


@on_both_routes(
    "*.stop.entries",
    "With a stop string, the entries cover all of the text, and none starts after the match.",
    Source.CLIENTS,
    needs=("*.stop.text",),
)
def entries(probe: Probe, route: Route) -> None:
    for baseline, stopped, stop, how in _cases(probe, route):
        starts = [0, *accumulate(map(len, baseline.tokens))][:-1]
        cut = len(stopped.text)
        visible = sum(start < cut for start in starts)
        sampled = sum(start < cut + len(stop) for start in starts)
        if stop not in baseline.text:
            visible = sampled = len(starts)
        count = len(stopped.entries)
        if probe.strict:
            visible = sampled = visible if route is Route.CHAT else sampled
        expect(
            visible <= count <= sampled and stopped.tokens == baseline.tokens[:count],
            f"the entries {baseline.tokens[:visible]} {how}"
            + f", and at most {baseline.tokens[visible:sampled]} more" * (sampled > visible),
            stopped.tokens,
        )
        for ours, theirs in zip(stopped.entries, baseline.entries, strict=False):
            probe.close(ours.logprob, theirs.logprob, f"the logprob of {ours.token!r} {how}")
            if probe.strict and theirs.offset is not None:
                end = (baseline.entries[0].offset or 0) + cut
                expect_equal(ours.offset, min(theirs.offset, end), f"the offset of {ours.token!r}")


@on_both_routes(
    "*.stop.stream",
    "With a stop string, a stream has the whole reply's text and entries: none leaked, none lost.",
    Source.OPENAI,
    needs=("*.stop.entries", "*.stream.same-as-whole"),
)
def stream(probe: Probe, route: Route) -> None:
    for case, stop in list(_stops(probe.generate(route).choice).items())[:2]:
        whole = probe.generate(route, stop=[stop]).choice
        streamed = probe.generate(route, stop=[stop], stream=True).choice
        same_reply(probe, streamed, whole, f"in a stream with a stop {case}")


@on_both_routes(
    "*.stop.many",
    "All of 64 stop strings count.",
    Source.LOGPROBE,
    needs=("*.stop.text",),
)
def many(probe: Probe, route: Route) -> None:
    first = probe.generate(route).first.token
    stops = [*(f"{_NEVER}{number}" for number in range(63)), first]
    stopped = probe.generate(route, stop=stops).choice
    if stopped.text.startswith(first) or not stopped.text:
        expect_equal((stopped.text, stopped.finish), ("", "stop"), "text and finish reason")
    else:
        raise Inconclusive("a near-tie changed the first token")
