"""Finds out, with a few small requests, what an upstream's numbers are."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from logprobe.adapters.remote.traits import EDITS, GREEDY, TRUNCATIONS, Traits
from logprobe.contract import RequestError, Sampling

PROMPT = "Here are some words at random: apple, river,"

_SAME = 0.15
"""16-bit servers wobble by up to this. The samplers that are tried move values by nats."""
_MOST_K = 1024


@dataclass(frozen=True)
class Sample:
    """A short reply to `PROMPT`. `tops` has each token's alternatives, if they were asked for."""

    tokens: Sequence[object]
    tops: Sequence[Sequence[float]]


Sampler = Callable[[Sampling, int, int | None], Awaitable[Sample]]
"""Takes the sampling, a token limit and k. Raises `RequestError` where the upstream refuses."""


async def probe_values(
    sample: Sampler, traits: Traits, bias: Mapping[int, float] | None = None
) -> Traits:
    """Settles `logprobs`, `max_k` and `distorted_by`. `bias` changes the first token."""

    async def top(sampling: Sampling, k: int) -> list[float] | None:
        try:
            for _ in range(3):  # an end token or a part of a character may get no entry
                if tops := (await sample(sampling, 1, k)).tops:
                    break
        except RequestError:
            return None
        if not tops or len(tops[0]) < k or None in tops[0]:
            return None
        return sorted(tops[0], reverse=True)[:k]

    async def allows(k: int) -> bool:
        return await top(Sampling(), k) is not None

    if not await allows(0):
        return replace(traits, logprobs=False)
    if traits.max_k is not None:
        traits = replace(traits, max_k=await _largest(allows, traits.max_k))
    k = 5 if traits.max_k is None else min(5, traits.max_k)
    raw = await top(Sampling(), k) or []  # no sampler changes anything at these settings
    if raw and not (raw[0] <= 1e-3 and 1e-6 < sum(map(math.exp, raw)) < 1.05):
        return replace(traits, logprobs=False)  # logits, under the name of logprobs

    trials: dict[frozenset[str], Sampling | None] = {
        frozenset([GREEDY]): Sampling(temperature=0),
        frozenset(["temperature"]): Sampling(temperature=0.25),
        TRUNCATIONS: Sampling(top_p=0.01),
        EDITS: Sampling(logit_bias=bias) if bias else None,
    }
    distorted: set[str] = set()
    for names, sampling in trials.items():
        seen = await top(sampling, k) if sampling and len(raw) > 1 else None
        # Not the fifth, whose place the sampled token may have taken.
        if seen is None or max(abs(a - b) for a, b in zip(seen[:4], raw, strict=False)) > _SAME:
            distorted |= names
    return replace(traits, distorted_by=frozenset(distorted))


async def repeats_with_seed(sample: Sampler) -> bool:
    sampling = Sampling(temperature=2, seed=7)
    try:
        first, second = [(await sample(sampling, 4, None)).tokens for _ in range(2)]
    except RequestError:
        return False
    return first == second


async def _largest(allows: Callable[[int], Awaitable[bool]], usual: int) -> int:
    """The largest k up to `_MOST_K`, in two requests where it is the usual one."""
    low, high = 0, _MOST_K + 1  # allowed, and not
    guesses = [usual, usual + 1, _MOST_K]
    while high - low > 1:
        k = next((guess for guess in guesses if low < guess < high), (low + high) // 2)
        low, high = (k, high) if await allows(k) else (low, k)
    return low
