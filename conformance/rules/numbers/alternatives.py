"""That `top_logprobs` holds the k likeliest tokens."""

from __future__ import annotations

import math

from logprobe.conformance.compare import same_best
from logprobe.conformance.probe import K, Probe
from logprobe.conformance.rule import Level, Source, on_both_routes, rule
from logprobe.conformance.signals import Unsupported, Violation, expect, expect_equal
from logprobe.conformance.vocabulary import force, unlikely_id
from logprobe.conformance.wire.replies import Entry, Route


def _forced(probe: Probe, route: Route) -> Entry:
    """The first position, with a sampled token that is not among the likeliest."""
    return probe.one_token(route, k=3, logit_bias=force(unlikely_id(probe))).first


@on_both_routes(
    "*.top-logprobs.present",
    "Each token has alternatives, and no more than k, or k + 1 in a completion's map.",
    Source.OPENAI,
    needs=("*.logprobs.layout",),
)
def present(probe: Probe, route: Route) -> None:
    for k, reply in ((K, probe.generate(route)), (2, probe.one_token(route, k=2))):
        most = k + (route is Route.COMPLETIONS)
        for entry in reply.entries:
            expect(1 <= len(entry.top) <= most, f"from 1 to {most} alternatives", entry.top)


@on_both_routes(
    "*.top-logprobs.exact-count",
    "Each token has k alternatives, and never fewer.",
    Source.RECORDED,
    level=Level.SHOULD,
    needs=("*.top-logprobs.present",),
)
def exact_count(probe: Probe, route: Route) -> None:
    for place, entry in enumerate(probe.generate(route).entries):
        expect(len(entry.top) >= K, f"{K} alternatives at position {place}", entry.top)


@rule(
    "chat.top-logprobs.order",
    "Alternatives come best first, whichever token was sampled.",
    Source.CLIENTS,
    level=Level.SHOULD,
    needs=("chat.top-logprobs.true-top-k",),
)
def order(probe: Probe) -> None:
    for entry in (*probe.generate(Route.CHAT).entries, _forced(probe, Route.CHAT)):
        expect([o.logprob for o in entry.top] == entry.values, "the best first", entry.top)


@rule(
    "chat.top-logprobs.distinct",
    "No token is listed twice among the alternatives.",
    Source.PROBABILITY,
    needs=("chat.top-logprobs.present",),
)
def distinct(probe: Probe) -> None:
    for entry in probe.generate(Route.CHAT).entries:
        # Two ids can share a spelling, but hardly a value as well.
        visible = [other for other in entry.top if other.token and "\ufffd" not in other.token]
        expect(len(set(visible)) == len(visible), "distinct alternatives", entry.top)


@on_both_routes(
    "*.top-logprobs.larger-k",
    "A larger k adds alternatives and changes none.",
    Source.PROBABILITY,
    needs=("*.top-logprobs.present", "*.values.mass"),
)
def larger_k(probe: Probe, route: Route) -> None:
    narrow, wide = probe.one_token(route, k=2).first, probe.one_token(route).first
    same_best(probe, narrow, wide, 2, f"with k = 2, as with k = {K}")


@on_both_routes(
    "*.top-logprobs.true-top-k",
    "The alternatives are the k likeliest tokens, also when the sampled token is not one of them.",
    Source.OPENAI,
    needs=("*.top-logprobs.larger-k", "*.sampling.bias"),
)
def true_top_k(probe: Probe, route: Route) -> None:
    free, forced = probe.one_token(route).first, _forced(probe, route)
    if forced.logprob >= forced.values[0] and forced.token != free.token:
        probe.note("the bias is part of the values, so a forced token is the likeliest")
        return
    listed = {other.token for other in forced.top}
    for rank, other in enumerate(sorted(free.top, key=lambda o: -o.logprob)[:3], 1):
        # A token may give way to one that is as likely, but not to a sampled one far below it.
        if other.token not in listed and rank <= len(forced.top):
            what = f"the alternative of rank {rank}, {other.token!r}, beside {forced.token!r}"
            probe.close(forced.values[rank - 1], other.logprob, what)
    same_best(probe, forced, free, 1, "beside a forced token")


@rule(
    "completions.top-logprobs.sampled-token",
    "Each map also holds the sampled token, with its value.",
    Source.OPENAI,
    needs=("completions.values.own-entry", "completions.sampling.bias"),
)
def sampled_token(probe: Probe) -> None:
    entry = _forced(probe, Route.COMPLETIONS)
    found = {other.token: other.logprob for other in entry.top}
    expect(found.get(entry.token) == entry.logprob, f"a map that holds {entry!r}", found)


@on_both_routes(
    "*.top-logprobs.limit",
    "The largest k that the model's card names is served in full, a larger one is refused, "
    "and -1 is the whole vocabulary or is refused.",
    Source.LOGPROBE,
    needs=("*.top-logprobs.exact-count", "models.card.capabilities"),
)
def limit(probe: Probe, route: Route) -> None:
    capabilities = probe.server.card["capabilities"]
    most, size = capabilities["max_logprobs"], capabilities["vocab_size"]
    if most is None:
        raise Unsupported("The model's card names no largest k.")
    if most != size:
        # The card has one number, and OpenAI allows completions fewer than chat.
        binding = route is Route.CHAT or not capabilities["chat"]
        if (exchange := probe.attempt(route, k=most)).refused and binding:
            raise Violation(f"k = {most} to be served, as the card offers it", exchange.summary)
        top = probe.one_token(route, k=most).first.top
        expect_equal(len(top), most, "the number of alternatives")
    probe.attempt(route, k=most + 1).require_refusal(f"k = {most + 1}")
    if most == size or not probe.attempt(route, k=-1).refused:
        entry = probe.one_token(route, k=-1).first
        expect_equal(len(entry.top), size, "the number of alternatives with k = -1")
        probe.close(math.log(sum(map(math.exp, entry.values))), 0.0, "the log of the whole mass")
