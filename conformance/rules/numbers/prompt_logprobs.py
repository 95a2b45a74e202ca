"""vLLM's `prompt_logprobs`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from logprobe.conformance.compare import same_scores, same_values
from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Source, on_both_routes, rule
from logprobe.conformance.rules.text.echo import prompt_entries
from logprobe.conformance.signals import Unsupported, expect, expect_equal
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import Entry, Route

_K = 2
_LARGER_K = 20
"""The most that vLLM allows by default."""


def _rows(probe: Probe, route: Route, **fields: Json) -> Json:
    reply = probe.one_token(route, **{"k": None, "prompt_logprobs": _K} | fields)
    return reply.about_prompt("prompt_logprobs")


def _actual(rows: Json) -> list[Json]:
    """Each position's own token, which is its first key."""
    return [next(iter(row.values())) for row in rows[1:]]


def _same_rows(probe: Probe, got: Json, wanted: list[float], how: str) -> None:
    expect_equal(len(got) - 1, len(wanted), f"the number of scored tokens {how}")
    for place, (item, value) in enumerate(zip(_actual(got), wanted, strict=True), 1):
        probe.close(item["logprob"], value, f"the logprob at position {place} {how}")


def _entries(rows: Json, *, by_id: bool = False) -> list[Entry]:
    """The scored positions, with tokens spelled as a completion would spell them."""
    entries = []
    for row in rows[1:]:
        listed = tuple(
            Entry(f"token_id:{id}" if by_id else item["decoded_token"], item["logprob"])
            for id, item in row.items()
        )
        entries.append(replace(listed[0], top=listed))
    return entries


def _same_ids(probe: Probe, got: Json, wanted: list[Entry], how: str) -> None:
    """Each id of the maps has its value in `wanted`, or else is too unlikely to be listed there."""
    for place, (ours, theirs) in enumerate(zip(_entries(got, by_id=True), wanted, strict=True), 1):
        last = min(other.logprob for other in theirs.top if other.token != theirs.token)
        for other in ours.top:
            value = theirs.named.get(other.token, min(other.logprob, last))
            probe.close(other.logprob, value, f"{other.token} at position {place} {how}")


def _check_ranks(probe: Probe, rows: Json, wider: Json) -> None:
    """A token's rank is one more than the number of likelier ones, which `wider` lists."""
    for place, (row, wide) in enumerate(zip(rows[1:], wider[1:], strict=True), 1):
        values = [item["logprob"] for item in wide.values()]
        for item in (item for item in row.values() if item["rank"] is not None):
            first = 1 + sum(value > item["logprob"] + probe.tolerance for value in values)
            last = sum(value >= item["logprob"] - probe.tolerance for value in values)
            fits = first <= item["rank"] and (item["rank"] <= last or last >= _LARGER_K)
            expect(fits, f"rank {first} at position {place}, as with k = {_LARGER_K}", item)


def _values(rows: Json) -> list[float]:
    return [item["logprob"] for item in _actual(rows)]


@on_both_routes(
    "*.prompt-logprobs.layout",
    "`prompt_logprobs: k` gives null and then, for each prompt token, "
    "a map from k or k + 1 ids to `logprob`, `rank` and `decoded_token`.",
    Source.VLLM,
    needs=("*.reply.valid",),
)
def layout(probe: Probe, route: Route) -> None:
    for k in (_K, 0):
        reply = probe.one_token(route, k=None, prompt_logprobs=k)
        rows = reply.about_prompt("prompt_logprobs")
        expect_equal(len(rows), reply.usage["prompt_tokens"], "the number of items")
        expect(rows[0] is None, "null for the first token", rows[0])
        for place, row in enumerate(rows[1:], 1):
            sized = isinstance(row, dict) and max(k, 1) <= len(row) <= k + 1
            expect(sized, f"a map of {k} or {k + 1} tokens at position {place}", row)
            for id, item in row.items():
                whole = id.isdecimal() and item.keys() >= {"logprob", "rank", "decoded_token"}
                expect(whole, "an id with logprob, rank and decoded_token", {id: item})
                number = type(item["logprob"]) in (int, float) and item["logprob"] <= 1e-4
                expect(number, "a logprob of at most 0", item)


@on_both_routes(
    "*.prompt-logprobs.actual-first",
    "The first key of each map is the prompt's own token.",
    Source.VLLM,
    needs=("*.prompt-logprobs.layout", "*.token-ids.returned"),
)
def actual_first(probe: Probe, route: Route) -> None:
    reply = probe.one_token(route, k=None, prompt_logprobs=_K, return_token_ids=True)
    firsts = [int(next(iter(row))) for row in reply.about_prompt("prompt_logprobs")[1:]]
    expect_equal(firsts, reply.about_prompt("prompt_token_ids")[1:], "the first keys")


@on_both_routes(
    "*.prompt-logprobs.ranks",
    "Ranks start at 1, and a likelier token has a lower one.",
    Source.VLLM,
    needs=("*.prompt-logprobs.layout",),
)
def ranks(probe: Probe, route: Route) -> None:
    for place, row in enumerate(_rows(probe, route)[1:], 1):
        items = sorted(row.values(), key=lambda item: (-item["logprob"], item["rank"] or 0))
        found = [item["rank"] for item in items]
        if found[_K:] == [None]:
            probe.note("a token outside the top k may have no rank")
            found.pop()
        tied = len({item["logprob"] for item in items}) < len(items)
        leads = tied or found[:_K] == list(range(1, _K + 1))
        ordered = None not in found and leads and (tied or all(r > _K for r in found[_K:]))
        expect(ordered, f"ranks from 1 in the order of the values at position {place}", row)


@on_both_routes(
    "*.prompt-logprobs.same-as-echo",
    "`prompt_logprobs` has the values that `echo` gives the same ids.",
    Source.VLLM,
    needs=("*.prompt-logprobs.actual-first", "completions.echo.scores", "completions.ids.as-given"),
)
def same_as_echo(probe: Probe, route: Route) -> None:
    reply = probe.one_token(route, k=None, prompt_logprobs=_K, return_token_ids=True)
    echoed = prompt_entries(probe.echo(reply.about_prompt("prompt_token_ids")))
    wanted = [entry.logprob for entry in echoed[1:]]
    _same_rows(probe, reply.about_prompt("prompt_logprobs"), wanted, "as with `echo`")


@on_both_routes(
    "*.prompt-logprobs.true-ranks",
    "A rank is the token's place in the whole vocabulary, also outside the top k.",
    Source.VLLM,
    needs=("*.prompt-logprobs.ranks",),
)
def true_ranks(probe: Probe, route: Route) -> None:
    wider = _rows(probe, route, prompt_logprobs=_LARGER_K)
    for k in (0, _K):
        _check_ranks(probe, _rows(probe, route, prompt_logprobs=k), wider)


@on_both_routes(
    "*.prompt-logprobs.alternatives",
    "The maps have the ids and values of the alternatives that `echo` gives, "
    "and `decoded_token` is spelled as there.",
    Source.VLLM,
    needs=("*.prompt-logprobs.same-as-echo", "completions.token-ids.spelling"),
)
def alternatives(probe: Probe, route: Route) -> None:
    reply = probe.one_token(route, k=None, prompt_logprobs=_K, return_token_ids=True)
    rows, ids = reply.about_prompt("prompt_logprobs"), reply.about_prompt("prompt_token_ids")
    by_id = prompt_entries(probe.echo(ids, return_tokens_as_token_ids=True))[1:]
    _same_ids(probe, rows, by_id, "as with `echo`")
    echoed = prompt_entries(probe.echo(ids))[1:]
    for place, (ours, theirs) in enumerate(zip(_entries(rows), echoed, strict=True), 1):
        if theirs.readable:
            expect_equal(ours.token, theirs.token, f"`decoded_token` at position {place}")
        same_values(probe, theirs, ours, f"at position {place} of `echo`")


@on_both_routes(
    "*.prompt-logprobs.stream",
    "A stream has the same `prompt_logprobs`, on its first chunk.",
    Source.LOGPROBE,
    needs=("*.prompt-logprobs.layout", "*.stream.framing"),
)
def stream(probe: Probe, route: Route) -> None:
    wanted = _rows(probe, route)
    reply = probe.one_token(route, k=None, prompt_logprobs=_K, stream=True)
    rows = reply.about_prompt("prompt_logprobs")
    same_scores(probe, _entries(rows), _entries(wanted), "in the stream")
    same_scores(probe, _entries(rows, by_id=True), _entries(wanted, by_id=True), "in the stream")
    _same_ids(probe, rows, _entries(wanted, by_id=True), "in the stream")
    with suppress(Unsupported):
        _check_ranks(probe, rows, _rows(probe, route, prompt_logprobs=_LARGER_K))
    first = reply.documents[0] if route is Route.CHAT else reply.choice.parts[0]
    expect(first.get("prompt_logprobs"), "`prompt_logprobs` on the first chunk", first)


@rule(
    "chat.prompt-logprobs.score-only",
    "`max_tokens: 0` scores the messages with `prompt_logprobs`, and is refused without.",
    Source.LOGPROBE,
    needs=("chat.prompt-logprobs.layout",),
)
def score_only(probe: Probe) -> None:
    wanted = _values(_rows(probe, Route.CHAT))
    reply = probe.generate(Route.CHAT, k=None, prompt_logprobs=_K, max_tokens=0)
    expect_equal((reply.choice.text, reply.usage["completion_tokens"]), ("", 0), "text and count")
    _same_rows(probe, reply.about_prompt("prompt_logprobs"), wanted, "with `max_tokens: 0`")
    probe.attempt(Route.CHAT, max_tokens=0).require_refusal("`max_tokens: 0` alone")


@rule(
    "chat.prompt-logprobs.echo",
    "With `echo` and `logprobs`, `prompt_logprobs` defaults to `top_logprobs`.",
    Source.VLLM,
    needs=("chat.prompt-logprobs.layout", "chat.logprobs.layout"),
)
def echo(probe: Probe) -> None:
    wanted = _values(_rows(probe, Route.CHAT))
    rows = probe.one_token(Route.CHAT, k=_K, echo=True).about_prompt("prompt_logprobs")
    _same_rows(probe, rows, wanted, "with `echo`")
    expect(all(len(row) >= _K for row in rows[1:]), f"{_K} alternatives in each map", rows[1])
