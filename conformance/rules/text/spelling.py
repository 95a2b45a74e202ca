"""That a token is spelled as it is, its leading space included, also where it is an alternative."""

from __future__ import annotations

from logprobe.conformance.probe import PROMPT, QUESTION, Probe
from logprobe.conformance.rule import Source, on_both_routes
from logprobe.conformance.signals import Inconclusive, Violation, expect, expect_equal
from logprobe.conformance.vocabulary import force, ids_of
from logprobe.conformance.wire.replies import Entry, Route

_BANS = 3
"""At how many positions the chosen token is banned."""


@on_both_routes(
    "*.tokens.leading-space",
    "A token that starts with a space keeps it, in its entry and in the text.",
    Source.OPENAI,
    needs=("*.tokens.spell-text", "*.sampling.bias"),
)
def leading_space(probe: Probe, route: Route) -> None:
    alone, after = ids_of(probe, "to"), ids_of(probe, "to the")
    if after[:-1] != alone:
        raise Inconclusive("the tokenizer has no one token for ' the'")
    choice = probe.generate(route, k=1, max_tokens=3, logit_bias=force(after[-1])).choice
    # The first may be trimmed, as some tokenizers do at the start of a text.
    expect_equal(choice.tokens[1:], [" the"] * 2, "the second and third tokens")
    expect_equal(choice.text.lstrip(), "the the the", "the text")


@on_both_routes(
    "*.top-logprobs.own-spelling",
    "The sampled token is spelled among its alternatives as it is in its entry.",
    Source.CLIENTS,
    needs=("*.top-logprobs.present", "*.values.own-entry", "*.tokens.spell-text"),
)
def own_spelling(probe: Probe, route: Route) -> None:
    for place, entry in enumerate(probe.generate(route).entries):
        # With the last alternative's value, it may be a token that lost a tie for that place.
        if entry.readable and entry.logprob in entry.values and entry.logprob > entry.values[-1]:
            listed = [(o.token, o.piece) for o in entry.top if o.logprob == entry.logprob]
            what = f"{entry.token!r} as the alternative that has its value, at position {place}"
            expect((entry.token, entry.piece) in listed, what, entry.top)


@on_both_routes(
    "*.top-logprobs.runner-up",
    "With the chosen token banned, the one that is sampled is the best other alternative, "
    "spelled as it was listed.",
    Source.PROBABILITY,
    needs=("*.top-logprobs.own-spelling", "*.values.greedy-is-best", "*.sampling.bias"),
)
def runner_up(probe: Probe, route: Route) -> None:
    entries = probe.generate(route).entries
    tokens = [entry.token for entry in entries]
    # A ban holds for the whole reply, so it can only be put on a token's first use.
    places = [p for p, e in enumerate(entries) if e.readable and e.token not in tokens[:p]]
    # Where the model is between words, its other choices start with a space too.
    places.sort(key=lambda place: not tokens[place].startswith(" "))
    asked, compared = QUESTION if route is Route.CHAT else PROMPT, 0
    for place in places[:_BANS]:
        before = "".join(tokens[:place])
        ban = {str(ids_of(probe, f"\n{before}{tokens[place]}")[-1]): -100}
        other = probe.generate(route, max_tokens=place + 1, logit_bias=ban).choice
        reached = len(other.tokens) == place + 1 and other.tokens[:place] == tokens[:place]
        if reached and other.tokens[place] != tokens[place]:
            _was_listed_next(probe, other.entries[place], entries[place], asked + before)
            compared += 1
    if not compared:
        raise Inconclusive("no token of the reply could be banned")


def _was_listed_next(probe: Probe, sampled: Entry, banned: Entry, seen: str) -> None:
    others = [other for other in banned.top if other.token != banned.token]
    if not (others and sampled.readable):
        return
    listed = [other.logprob for other in others if other.piece == sampled.piece]
    value = max(listed or [banned.values[-1]])  # an unlisted token is at most as likely as the last
    for other in others:
        # Some servers penalise repetition unless told not to.
        if other.readable and other.logprob > value + probe.tolerance and other.token not in seen:
            raise Violation(
                f"the best other of {banned.top} once {banned.token!r} is banned",
                repr(sampled.token),
            )
