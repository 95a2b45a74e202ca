"""That `echo` scores the prompt, with the numbers that generation gives."""

from __future__ import annotations

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from logprobe.conformance.compare import own_values_agree, same_best, same_generation, same_scores
from logprobe.conformance.probe import PROMPT, K, Probe
from logprobe.conformance.replies import Choice, Entry, Reply, Route
from logprobe.conformance.rule import Profile, Source, rule
from logprobe.conformance.signals import Inconclusive, Unsupported, Violation, expect, expect_equal
from logprobe.conformance.vocabulary import PLAIN_IDS, find_ids, force, look_up, unlikely_id

HARD_TEXT = "Go 😀 to  \U0002070e café\n\nnaïve 猫 and end"
"""Characters of two, three and four bytes, a double space and a blank line."""


def prompt_entries(reply: Reply) -> list[Entry]:
    """Those of a reply to `Probe.echo`, without the one new token."""
    return reply.entries[:-1]


def only_first_is_null(entries: Sequence[Entry]) -> None:
    nulls = [place for place, entry in enumerate(entries) if entry.null]
    expect(nulls in ([], [0]), "null at position 0 alone", nulls)


def some_ids(count: int) -> list[int]:
    return random.Random(0).choices(PLAIN_IDS, k=count)


def _generation(probe: Probe) -> tuple[Choice, str | list[int]]:
    """A greedy choice, and its prompt and completion as one prompt: in ids, if the server tells."""
    if probe.server.options.profile.includes(Profile.VLLM):
        with suppress(Unsupported):
            made = probe.generate(Route.COMPLETIONS, return_token_ids=True).choice
            if made.each("prompt_token_ids") and made.each("token_ids"):
                return made, [*made.each("prompt_token_ids")[0], *made.each("token_ids")[0]]
    made = probe.generate(Route.COMPLETIONS).choice
    return made, PROMPT + made.text


def _same_token(probe: Probe, echoed: Entry, made: Entry) -> bool:
    """SentencePiece has two tokens for a letter, a piece and a byte. They share a row, no more."""
    if echoed.token == made.token and len(made.piece) == 1 and echoed.top and made.top:
        same_row = abs(echoed.values[0] - made.values[0]) <= probe.tolerance
        return not same_row or abs(echoed.logprob - made.logprob) <= probe.tolerance
    return echoed.token == made.token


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
    # Some servers read 0 as no limit. A stop string from their own reply keeps that short.
    end = probe.generate(Route.COMPLETIONS).choice.text[-8:]
    bound = {"stop": [end]} if end and end not in PROMPT else {}
    wanted, reply = prompt_entries(probe.echo()), probe.echo(max_tokens=0, **bound)
    expect_equal(reply.choice.text, PROMPT, "the text")
    same_scores(probe, reply.entries, wanted, "with `max_tokens: 0`")
    expect_equal(reply.usage["completion_tokens"], 0, "`completion_tokens`")


@rule(
    "completions.echo.rescore",
    "Text that was generated gets the same scores and alternatives when it is echoed as a prompt.",
    Source.PROBABILITY,
    needs=("completions.echo.own-entry", "completions.values.greedy-is-best"),
)
def rescore(probe: Probe) -> None:
    made, prompt = _generation(probe)
    start = len(prompt_entries(probe.echo()))
    again = prompt_entries(probe.echo(prompt))[start:]
    compared = 0
    for ours, theirs in zip(again, made.entries, strict=False):
        if isinstance(prompt, str) and not _same_token(probe, ours, theirs):
            break  # the text splits in another way from here on
        where = f"at new token {compared}, as when it was generated"
        probe.close(ours.logprob, theirs.logprob, f"the logprob of {ours.token!r} {where}")
        same_best(probe, ours, theirs, 1, where)
        compared += 1
    if not compared:
        raise Inconclusive("the generated text splits into other tokens as a prompt")


@rule(
    "completions.echo.next-token",
    "A prompt token's alternatives are those that generation offers after the tokens before it.",
    Source.PROBABILITY,
    needs=("completions.echo.rescore", "completions.ids.as-given"),
)
def next_token(probe: Probe) -> None:
    ids = some_ids(12)
    scored = prompt_entries(probe.echo(ids))
    for size in (2, 7, 11):
        offered = probe.one_token(Route.COMPLETIONS, prompt=ids[:size]).first
        entry = scored[size - len(ids)]
        # The prompt's own token may share its spelling with one that is offered.
        others = [replace(o, token="") if o.token == entry.token else o for o in entry.top]
        same_best(probe, replace(entry, top=tuple(others)), offered, 2, f"after {size} ids")


@rule(
    "completions.echo.prefix",
    "A prompt's scores do not depend on what follows it, at lengths around the edges of chunks.",
    Source.PROBABILITY,
    needs=("completions.echo.scores", "completions.ids.as-given"),
)
def prefix(probe: Probe) -> None:
    ids = some_ids(min(260, (probe.server.card.get("max_model_len") or 512) - 2))
    whole = prompt_entries(probe.echo(ids, k=1))
    expect(len(whole) >= len(ids) - 1, f"{len(ids)} prompt entries", len(whole))
    only_first_is_null(whole)
    for size in (size for size in (15, 16, 17, 33, 64, 129) if size < len(ids)):
        part = prompt_entries(probe.echo(ids[:size], k=1))
        same_scores(probe, part, whole[: size - len(ids)], f"of the first {size} ids alone")


@rule(
    "completions.echo.sampler",
    "A prompt's scores do not depend on temperature, `top_p`, penalties or bias.",
    Source.PROBABILITY,
    needs=("completions.echo.scores", "completions.sampling.bias"),
)
def sampler(probe: Probe) -> None:
    plain = prompt_entries(probe.echo())
    bias = force(unlikely_id(probe))
    odd = probe.echo(temperature=0.5, top_p=0.5, frequency_penalty=1.5, logit_bias=bias)
    same_scores(probe, prompt_entries(odd), plain, "under other sampler settings")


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
    if same_generation(probe, streamed, whole, "in the stream"):
        offsets = [[entry.offset for entry in choice.entries] for choice in (streamed, whole)]
        expect_equal(offsets[0], offsets[1], "the offsets in the stream")
