"""The distributions that `logprobs_mode` picks, and the sampler settings that OpenAI lacks."""

from __future__ import annotations

import math

from logprobe.conformance.compare import same_generation
from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Source, on_both_routes, rule
from logprobe.conformance.rules.text.echo import prompt_entries
from logprobe.conformance.signals import Inconclusive, expect, expect_equal
from logprobe.conformance.vocabulary import force, special_token, unlikely_id
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import FLOOR, Entry, Route

_TIE = "two tokens tie at the edge of `top_k`, where both may be kept"
_NEEDS = ("*.top-logprobs.exact-count", "*.sampling.temperature")


def _gaps(probe: Probe, got: Entry, raw: Entry, temperature: float, how: str) -> None:
    for rank in (1, 2):
        ours, theirs = (entry.values[0] - entry.values[rank] for entry in (got, raw))
        what = f"the gap between ranks 1 and {rank + 1} {how}"
        probe.close(ours, theirs / temperature, what, slack=2 / temperature)


@on_both_routes(
    "*.modes.scaled",
    "`scaled_logprobs` applies temperature alone, and is raw at temperature 0.",
    Source.LOGPROBE,
    needs=_NEEDS,
)
def scaled(probe: Probe, route: Route) -> None:
    raw = probe.one_token(route)
    entry = probe.one_token(
        route, logprobs_mode="scaled_logprobs", temperature=0.5, top_p=0.01
    ).first
    _gaps(probe, entry, raw.first, 0.5, "at temperature 0.5")
    total = sum(map(math.exp, entry.values))
    normalised = entry.values[0] >= raw.first.values[0] - probe.tolerance and total <= 1.001
    expect(normalised, "a distribution that is sharper than the raw one", entry.top)
    greedy = probe.one_token(route, logprobs_mode="scaled_logprobs")
    same_generation(probe, greedy.choice, raw.choice, "at temperature 0")


@rule(
    "completions.modes.scaled-prompt",
    "`scaled_logprobs` applies to the prompt's rows too.",
    Source.LOGPROBE,
    needs=("completions.modes.scaled", "completions.echo.scores"),
)
def scaled_prompt(probe: Probe) -> None:
    raw = prompt_entries(probe.echo())
    cooled = prompt_entries(probe.echo(logprobs_mode="scaled_logprobs", temperature=0.5))
    for place in range(1, len(raw)):
        _gaps(probe, cooled[place], raw[place], 0.5, f"at position {place}")


@on_both_routes(
    "*.modes.processed",
    "`processed_logprobs` is the distribution that was sampled from, with -9999 for zero.",
    Source.LOGPROBE,
    needs=_NEEDS,
)
def processed(probe: Probe, route: Route) -> None:
    first, second, third = probe.one_token(route).first.values[:3]
    if second == third:
        raise Inconclusive(_TIE)
    entry = probe.one_token(
        route, logprobs_mode="processed_logprobs", temperature=0.5, top_k=2
    ).first
    share = -math.log1p(math.exp((second - first) / 0.5))
    probe.close(entry.values[0], share, "the better of two tokens that were kept", slack=4)
    expect_equal(set(entry.values[2:]), {FLOOR}, "the values of the tokens that were cut")
    expect(entry.logprob > FLOOR, "a sampled token that could be sampled", entry)


@rule(
    "chat.top-logprobs.ties",
    "Alternatives with one value come in the order of their ids.",
    Source.LOGPROBE,
    needs=("chat.modes.processed", "chat.token-ids.spelling"),
)
def ties(probe: Probe) -> None:
    fields = {"logprobs_mode": "processed_logprobs", "return_tokens_as_token_ids": True}
    top = probe.one_token(Route.CHAT, temperature=1, top_k=1, **fields).first.top
    if top[0].logprob == top[1].logprob:
        raise Inconclusive(_TIE)
    best, *tied = (int(other.token.removeprefix("token_id:")) for other in top)
    lowest = [id for id in range(len(top)) if id != best][: len(tied)]
    expect_equal(tied, lowest, "the ids of the tokens that tie at zero")


@on_both_routes(
    "*.modes.logits",
    "`raw_logits` are the raw logprobs plus one number a position.",
    Source.LOGPROBE,
    needs=_NEEDS,
)
def logits(probe: Probe, route: Route) -> None:
    raw = probe.one_token(route).first
    entry = probe.one_token(route, logprobs_mode="raw_logits").first
    _gaps(probe, entry, raw, 1.0, "as logits")
    if abs(entry.values[0] - raw.values[0]) <= 1e-4:
        raise Inconclusive("they equal the logprobs: the model's are normalised, or it was ignored")


@on_both_routes(
    "*.sampling.truncation",
    "`top_k: 1` and `min_p: 1` leave only the likeliest token.",
    Source.VLLM,
    needs=("*.values.greedy-is-best",),
)
def truncation(probe: Probe, route: Route) -> None:
    cases: list[dict[str, Json]] = [{"top_k": 1}, {"min_p": 1.0}]
    for fields in cases:
        for entry in probe.generate(route, max_tokens=3, temperature=2, seed=5, **fields).entries:
            probe.close(entry.logprob, entry.values[0], f"the sampled token's value with {fields}")


@on_both_routes(
    "*.sampling.stop-token-ids",
    "A token of `stop_token_ids` ends the reply, but not before `min_tokens`.",
    Source.VLLM,
    needs=("*.sampling.bias", "*.usage.counts"),
)
def stop_token_ids(probe: Probe, route: Route) -> None:
    token = unlikely_id(probe)
    fields = {"k": None, "max_tokens": 4, "logit_bias": force(token), "stop_token_ids": [token]}
    reply = probe.generate(route, **fields)
    found = (reply.choice.finish, reply.usage["completion_tokens"])
    expect_equal(found, ("stop", 1), "the finish reason and the number of tokens")
    made = probe.generate(route, **fields, min_tokens=2).usage["completion_tokens"]
    expect(made >= 2, "at least 2 tokens with `min_tokens: 2`", made)


@on_both_routes(
    "*.sampling.ignore-eos",
    "With `ignore_eos`, the end token does not end the reply.",
    Source.VLLM,
    needs=("*.sampling.bias", "*.usage.counts"),
)
def ignore_eos(probe: Probe, route: Route) -> None:
    bias = force(special_token(probe, "eos_token")[1])
    reply = probe.generate(route, k=None, max_tokens=2, logit_bias=bias, ignore_eos=True)
    found = (reply.choice.finish, reply.usage["completion_tokens"])
    expect_equal(found, ("length", 2), "the finish reason and the number of tokens")
