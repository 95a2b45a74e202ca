"""That logprobs come when they are asked for, in the right shape. Most other rules need these."""

from __future__ import annotations

from logprobe.conformance.probe import OMIT, Probe
from logprobe.conformance.rule import Level, Source, on_both_routes, rule
from logprobe.conformance.signals import Inconclusive, expect, expect_equal
from logprobe.conformance.wire.replies import Route


@on_both_routes(
    "*.reply.valid",
    "A plain request gets one choice with text, in JSON.",
    Source.OPENAI,
)
def valid(probe: Probe, route: Route) -> None:
    first = probe.attempt(route, k=None)
    if route is Route.CHAT and first.refused and b"max_completion_tokens" in first.data:
        probe.server.limit_field = "max_completion_tokens"
    choice = probe.one_token(route, k=None).choice
    field = "message" if route is Route.CHAT else "text"
    expect(choice.each(field) and isinstance(choice.text, str), f"`{field}`", choice.parts[0])


@on_both_routes(
    "*.logprobs.present",
    "A request for logprobs is refused or gets them, in JSON without NaN or Infinity.",
    Source.OPENAI,
    needs=("*.reply.valid",),
)
def present(probe: Probe, route: Route) -> None:
    choice = probe.generate(route).choice
    found = choice.parts[0].get("logprobs")
    if isinstance(found, dict) and any(found.values()):
        return
    if found and not choice.text:
        raise Inconclusive("the model replied with no text")
    expect(False, "`logprobs` on the choice", found)


@on_both_routes(
    "*.logprobs.layout",
    "Chat has `content` entries with `token`, `logprob`, `bytes` and `top_logprobs`; "
    "completions has four arrays of one length.",
    Source.OPENAI,
    needs=("*.logprobs.present",),
)
def layout(probe: Probe, route: Route) -> None:
    entries = probe.generate(route).entries
    expect(entries and not any(e.null for e in entries), "a number for each new token", entries)


@on_both_routes(
    "*.logprobs.no-alternatives",
    "Asking for no alternatives (`logprobs: 0`, `logprobs: true` alone, `top_logprobs: 0`) "
    "still scores each token.",
    Source.OPENAI,
    needs=("*.logprobs.layout",),
)
def no_alternatives(probe: Probe, route: Route) -> None:
    chat = route is Route.CHAT
    for fields in ({}, {"top_logprobs": OMIT}) if chat else ({},):
        entry = probe.one_token(route, k=0, **fields).first
        expect(not entry.null, "a number for the token", entry)
        topic = "alternatives without `top_logprobs`" if fields else "alternatives at k = 0"
        probe.convention(topic, str(len(entry.top)), ours="0" if chat else "1")


@rule(
    "chat.logprobs.required-for-top",
    "`top_logprobs` without `logprobs` is refused, and not answered without scores.",
    Source.OPENAI,
    level=Level.SHOULD,
    needs=("chat.logprobs.layout",),
)
def required_for_top(probe: Probe) -> None:
    probe.attempt(Route.CHAT, logprobs=OMIT).require_refusal("`top_logprobs` without `logprobs`")


@rule(
    "chat.logprobs.integer-flag",
    "`logprobs: 1` and `logprobs: 0` are read as true and false.",
    Source.LOGPROBE,
    needs=("chat.logprobs.no-alternatives",),
)
def integer_flag(probe: Probe) -> None:
    for flag in (0, 1):
        entries = probe.one_token(Route.CHAT, k=None, logprobs=flag).entries
        expect_equal(len(entries), flag, f"the number of entries with `logprobs: {flag}`")


@rule(
    "completions.logprobs.n-probs",
    "llama.cpp's `n_probs` means `logprobs`, and wins where both are sent.",
    Source.LOGPROBE,
    needs=("completions.top-logprobs.exact-count",),
)
def n_probs(probe: Probe) -> None:
    for k in (None, 1):
        top = probe.one_token(Route.COMPLETIONS, k=k, n_probs=3).first.top
        expect(len(top) == 3, "3 alternatives", top)
