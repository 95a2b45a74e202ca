"""That sampler settings work, and what they do to the values."""

from __future__ import annotations

from logprobe.conformance.compare import same_generation
from logprobe.conformance.probe import PROMPT, Probe
from logprobe.conformance.rule import Level, Source, on_both_routes, rule
from logprobe.conformance.signals import Inconclusive, Unsupported, Violation, expect, expect_equal
from logprobe.conformance.vocabulary import find_ids, force, unlikely_id
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import FLOOR, Entry, Route

_RAW = "raw"
_COOL = 0.5


def _row(probe: Probe, route: Route, **fields: Json) -> Entry:
    """The first position, at temperature 1 unless told otherwise."""
    return probe.one_token(route, **{"temperature": 1} | fields).first


def _pairs(got: Entry, plain: Entry) -> list[tuple[float, float]]:
    """The two values of each token that both list, the likeliest first."""
    ours, theirs = got.named, plain.named
    shared = sorted((token for token in theirs if token in ours), key=lambda t: -theirs[t])
    return [(ours[token], theirs[token]) for token in shared if ours[token] > FLOOR]


def _unchanged(probe: Probe, pairs: list[tuple[float, float]]) -> bool:
    if not pairs or any(abs(ours - theirs) > probe.tolerance for ours, theirs in pairs):
        return False
    for ours, theirs in pairs:
        probe.close(ours, theirs, "a raw value")
    return True


def _temperature_class(probe: Probe, route: Route, **fields: Json) -> str:
    plain = _row(probe, route)
    pairs = _pairs(_row(probe, route, temperature=_COOL, **fields), plain)
    if len(pairs) < 2:
        raise Inconclusive("fewer than two alternatives can be compared")
    if _unchanged(probe, pairs):
        return _RAW
    for ours, theirs in pairs[1:]:
        what = f"the gap between two tokens at temperature {_COOL}, if it is not the raw one"
        probe.close(pairs[0][0] - ours, (pairs[0][1] - theirs) / _COOL, what, slack=2 / _COOL)
    return "after temperature"


def _is(probe: Probe, got: Entry, wanted: Entry) -> bool:
    """Two ids can share a spelling, so the value has to fit as well, unless a bias made it 0."""
    fits = abs(got.logprob - wanted.logprob) <= probe.tolerance or got.logprob > -1e-3
    return got.token == wanted.token and fits


def _id_of(probe: Probe, route: Route, first: Entry) -> int | None:
    """The id of the first token, if tokenising its spelling really gives that token."""
    for token in find_ids(probe, first.token)[-1:]:
        forced = probe.one_token(route, logit_bias=force(token)).entries
        if forced and _is(probe, forced[0], first):
            return token
    return None


@on_both_routes(
    "*.sampling.bias",
    "A `logit_bias` of 100 forces a token, and one of -100 bans it.",
    Source.OPENAI,
    needs=("*.logprobs.layout",),
)
def bias(probe: Probe, route: Route) -> None:
    free = probe.one_token(route).first
    forced = probe.generate(route, k=1, max_tokens=2, logit_bias=force(unlikely_id(probe))).choice
    twice = len(forced.tokens) == 2 and len({token.strip() for token in forced.tokens}) == 1
    expect(twice and forced.tokens[0] != free.token, "the biased token, twice", forced.tokens)
    if (token := _id_of(probe, route, free)) is None:
        probe.note("no ban was tried, as the likeliest token's id is unknown")
        return
    for entry in probe.one_token(route, logit_bias={str(token): -100}).entries:
        expect(not _is(probe, entry, free), f"any token but the banned {free.token!r}", entry)


@on_both_routes(
    "*.sampling.temperature",
    "Temperature leaves the values alone, or divides the gaps between them.",
    Source.PROBABILITY,
    needs=("*.top-logprobs.larger-k",),
)
def temperature(probe: Probe, route: Route) -> None:
    probe.convention("values", _temperature_class(probe, route), ours=_RAW)
    pairs = _pairs(probe.one_token(route).first, _row(probe, route))
    if not _unchanged(probe, pairs):
        certain = len(pairs) <= 1 and all(ours > -probe.tolerance for ours, _ in pairs)
        expect(certain, "at temperature 0, the values at 1 or one certain token", pairs)
        probe.convention("at temperature 0", "one certain token", ours=_RAW)


@on_both_routes(
    "*.sampling.top-p",
    "`top_p` leaves the values alone, or raises those that it keeps by one amount.",
    Source.PROBABILITY,
    needs=("*.sampling.temperature",),
)
def top_p(probe: Probe, route: Route) -> None:
    plain, cut = _row(probe, route), _row(probe, route, top_p=0.01)
    pairs = [pair for pair in _pairs(cut, plain) if pair[0] > -50]  # the rest stand for zero
    if _unchanged(probe, pairs):
        probe.convention("values", _RAW, ours=_RAW)
        return
    expect(pairs and pairs[0][0] > pairs[0][1], f"at least the values {plain.top}", cut.top)
    for ours, theirs in pairs[1:]:
        probe.close(ours - theirs, pairs[0][0] - pairs[0][1], "the rise of a kept token", slack=2)
    probe.convention("values", "after top_p", ours=_RAW)


@on_both_routes(
    "*.sampling.bias-values",
    "A forced token has its raw value, or the value after the bias, or -9999 for unmeasured.",
    Source.PROBABILITY,
    needs=("*.sampling.bias", "*.top-logprobs.larger-k"),
)
def bias_values(probe: Probe, route: Route) -> None:
    plain = probe.one_token(route).first
    forced = probe.one_token(route, k=3, logit_bias=force(unlikely_id(probe))).first
    if forced.logprob > -1e-3:
        probe.convention("values", "after the bias", ours=_RAW)
        return
    if forced.token in plain.named:
        probe.close(forced.logprob, plain.named[forced.token], f"the logprob of {forced.token!r}")
    else:
        ceiling = plain.values[-1]
        below = forced.logprob <= ceiling + probe.tolerance
        expect(below, f"at most {ceiling}, since the token is not among the likeliest", forced)
    if forced.logprob == FLOOR:
        probe.note("-9999 stands for a value that was not measured")
        declared = (probe.server.card.get("capabilities") or {}).get("floor_is_unmeasured")
        expect(declared or not probe.strict, "a value, or a card that declares the floor", forced)
    probe.convention("values", _RAW, ours=_RAW)


@on_both_routes(
    "*.sampling.penalties",
    "Penalties leave the values alone.",
    Source.LOGPROBE,
    needs=("*.sampling.bias-values",),
)
def penalties(probe: Probe, route: Route) -> None:
    forced = {"k": 1, "max_tokens": 2, "logit_bias": force(unlikely_id(probe))}
    plain = probe.generate(route, **forced).choice
    penalised = probe.generate(route, **forced, frequency_penalty=2, presence_penalty=2).choice
    same_generation(probe, penalised, plain, "under penalties")


@on_both_routes(
    "*.stream.temperature",
    "Temperature does to a stream's values what it does to a whole reply's.",
    Source.PROBABILITY,
    needs=("*.sampling.temperature", "*.stream.same-as-whole"),
)
def streamed_class(probe: Probe, route: Route) -> None:
    whole = _temperature_class(probe, route)
    expect_equal(_temperature_class(probe, route, stream=True), whole, "the stream's values")


@rule(
    "routes.sampling.temperature",
    "Temperature does the same to the values of chat and of completions.",
    Source.PROBABILITY,
    needs=("chat.sampling.temperature", "completions.sampling.temperature"),
)
def same_class(probe: Probe) -> None:
    chat, completions = (_temperature_class(probe, route) for route in Route)
    if chat != completions:
        raise Violation("one kind of value", f"{chat} for chat, and {completions} for completions")


@on_both_routes(
    "*.sampling.extremes",
    "A tiny temperature, a tiny `top_p` and a banned token give finite values and no 5xx.",
    Source.OPENAI,
    needs=("*.values.range",),
)
def extremes(probe: Probe, route: Route) -> None:
    cases: list[dict[str, Json]] = [
        {"temperature": 1e-6},
        {"temperature": 2, "top_p": 1e-9},
        {"logit_bias": {str(unlikely_id(probe)): -100}},
    ]
    for fields in cases:
        try:
            entry = probe.one_token(route, **fields).first
        except Unsupported:
            probe.note(f"refuses {' with '.join(fields)} at its extreme")
            continue
        values = [entry.logprob, *entry.values]
        expect(all(value <= 1e-4 for value in values), "logprobs of at most 0", values)
        if (lowest := min(values)) <= -100 and values.count(lowest) > 1:
            probe.convention("the floor", f"{lowest:g}", ours=f"{FLOOR:g}")


@on_both_routes(
    "*.sampling.seed",
    "One seed gives one output.",
    Source.OPENAI,
    level=Level.SHOULD,
    needs=("*.logprobs.layout",),
)
def seed(probe: Probe, route: Route) -> None:
    def sample(seed: int) -> str:
        fields = {"k": None, "max_tokens": 4, "temperature": 1.5, "seed": seed}
        return probe.generate(route, fresh=True, **fields).choice.text

    # Rounding can move a draw across the edge between two tokens, but hardly with both seeds.
    if sample(11) != sample(11):
        first = sample(12)
        expect_equal(sample(12), first, "the text of the same seed")


@rule(
    "completions.sampling.seed-in-batch",
    "One seed gives a prompt one output, alone or beside another.",
    Source.LOGPROBE,
    needs=("completions.sampling.seed", "completions.choices.prompts"),
)
def seed_in_batch(probe: Probe) -> None:
    def texts(seed: int) -> tuple[str, str]:
        fields: dict[str, Json] = {"k": None, "max_tokens": 4, "temperature": 1.5, "seed": seed}
        alone = probe.generate(Route.COMPLETIONS, **fields)
        beside = probe.generate(Route.COMPLETIONS, prompt=["Meanwhile", PROMPT], **fields)
        return beside.choices[1].text, alone.choice.text

    if len(set(texts(11))) > 1:
        expect_equal(*texts(12), "the text of the second prompt, as alone")
