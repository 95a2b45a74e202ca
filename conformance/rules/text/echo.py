"""That `echo` repeats the prompt, and has an entry for each of its tokens."""

from __future__ import annotations

import random
from collections.abc import Sequence

from logprobe.conformance.compare import own_values_agree, same_generation, same_reply, same_scores
from logprobe.conformance.probe import PROMPT, K, Probe
from logprobe.conformance.rule import Level, Source, rule
from logprobe.conformance.signals import Violation, expect, expect_equal
from logprobe.conformance.vocabulary import PLAIN_IDS, find_ids, look_up
from logprobe.conformance.wire.replies import Entry, Reply, Route

HARD_TEXT = "Go 😀 to  \U0002070e café\n\nnaïve 猫 and end"
"""Characters of two, three and four bytes, a double space and a blank line."""


def prompt_entries(reply: Reply) -> list[Entry]:
    """Those of a reply to `Probe.echo`, without the one new token."""
    return reply.entries if _lacks_new_token(reply) else reply.entries[:-1]


def _lacks_new_token(reply: Reply) -> bool:
    """An entry short, and at the end, unlike a reply that does not show its BOS."""
    choice = reply.choice
    short = len(choice.entries) == reply.usage["prompt_tokens"]
    tail = "".join(choice.tokens[-3:])
    return short and tail in choice.text and not choice.text.endswith(tail)


def only_first_is_null(entries: Sequence[Entry]) -> None:
    nulls = [place for place, entry in enumerate(entries) if entry.null]
    expect(nulls in ([], [0]), "null at position 0 alone", nulls)


def some_ids(count: int) -> list[int]:
    return random.Random(0).choices(PLAIN_IDS, k=count)


def _score_only(probe: Probe) -> Reply:
    # Some servers read 0 as no limit. A stop string from their own reply keeps that short.
    end = Probe(probe.server).generate(Route.COMPLETIONS).choice.text[-8:]
    bound = {"stop": [end]} if end and end not in PROMPT else {}
    return probe.echo(max_tokens=0, **bound)


@rule(
    "completions.echo.text",
    "`echo` is refused, or the text starts with the prompt.",
    Source.OPENAI,
    needs=("completions.reply.valid",),
)
def text(probe: Probe) -> None:
    for prompt in (PROMPT, HARD_TEXT):
        found = probe.echo(prompt, k=None).choice.text
        expect(found.startswith(prompt), f"a text that starts with {prompt!r}", found)


@rule(
    "completions.echo.scores",
    "With `echo`, each token of the prompt has an entry, and only the first is null.",
    Source.CLIENTS,
    needs=("completions.echo.text", "completions.logprobs.layout"),
)
def scores(probe: Probe) -> None:
    for k in (K, 0):
        reply = probe.echo(k=k)
        entries, total = reply.entries, reply.usage["prompt_tokens"] + 1
        # One fewer is allowed for a BOS that is not shown.
        expect(len(entries) in (total, total - 1), f"{total} entries", reply.choice.tokens)
        only_first_is_null(entries)
        probe.convention("entries", "all" if len(entries) == total else "all but one", ours="all")
        if len(entries) == total:
            expect(entries[0].null, "null for the first token, which nothing predicts", entries[0])
        for entry in entries[1:]:
            expect(entry.logprob <= 1e-4, "a logprob of at most 0", entry)
            expect(entry.top or not k, f"alternatives for {entry.token!r}", entry.top)


@rule(
    "completions.echo.new-token",
    "With `echo`, the last entry is the new token's: lm-eval cuts it off unseen.",
    Source.CLIENTS,
    needs=("completions.echo.scores",),
)
def new_token(probe: Probe) -> None:
    reply = probe.echo()
    expect(not _lacks_new_token(reply), f"entries up to {reply.choice.text!r}", reply.choice.tokens)


@rule(
    "completions.echo.own-entry",
    "A prompt token has exactly the same number in `token_logprobs` and in its map.",
    Source.CLIENTS,
    needs=("completions.echo.scores", "completions.values.own-entry"),
)
def own_entry(probe: Probe) -> None:
    entries = probe.echo().entries
    own_values_agree(entries)
    missing = any(e.token not in {other.token for other in e.top} for e in entries[1:])
    probe.convention(
        "the actual token in its map", "not always" if missing else "always", ours="always"
    )


@rule(
    "completions.echo.lossless",
    "The tokens of an echoed prompt spell it, with its emoji, rare characters and double spaces.",
    Source.CLIENTS,
    needs=("completions.echo.scores", "completions.tokens.spell-text"),
)
def lossless(probe: Probe) -> None:
    choice = probe.echo(HARD_TEXT).choice
    if HARD_TEXT in choice.spelled:
        return
    body = {"model": probe.server.model, "tokens": find_ids(probe, HARD_TEXT)}
    kept = body["tokens"] and look_up(probe, "/detokenize", body, "prompt")
    expect(kept and kept in choice.spelled, f"tokens that spell {HARD_TEXT!r}", choice.tokens)
    probe.note("the tokenizer itself changes the text")


@rule(
    "completions.echo.score-only",
    "`max_tokens: 0` generates nothing, and gives the prompt the scores that it gets otherwise.",
    Source.OPENAI,
    needs=("completions.echo.scores",),
)
def score_only(probe: Probe) -> None:
    reply = _score_only(probe)
    expect_equal(reply.choice.text, PROMPT, "the text")
    same_scores(probe, reply.entries, prompt_entries(probe.echo()), "with `max_tokens: 0`")


@rule(
    "completions.usage.score-only",
    "`max_tokens: 0` counts no completion tokens.",
    Source.OPENAI,
    level=Level.SHOULD,
    needs=("completions.echo.score-only",),
)
def score_only_usage(probe: Probe) -> None:
    expect_equal(_score_only(probe).usage["completion_tokens"], 0, "`completion_tokens`")


@rule(
    "completions.echo.stop",
    "A stop string does not match inside the echoed prompt.",
    Source.CLIENTS,
    needs=("completions.echo.scores",),
)
def stop(probe: Probe) -> None:
    plain = probe.echo().choice
    stopped = probe.echo(stop=["lighthouse keeper"]).choice
    same_generation(probe, stopped, plain, "with a stop string from the prompt")


@rule(
    "completions.echo.stream",
    "A stream with `echo` has the prompt and its scores, once.",
    Source.OPENAI,
    needs=("completions.echo.scores", "completions.stream.same-as-whole"),
)
def stream(probe: Probe) -> None:
    whole, streamed = probe.echo(max_tokens=2).choice, probe.echo(max_tokens=2, stream=True).choice
    if not streamed.text.startswith(PROMPT):
        raise Violation(f"a text that starts with {PROMPT!r}", repr(streamed.text))
    same_reply(probe, streamed, whole, "in the stream")
