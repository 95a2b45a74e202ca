"""That a value does not depend on what the server did before, or does beside it."""

from __future__ import annotations

from logprobe.conformance.compare import same_generation, same_scores
from logprobe.conformance.probe import PROMPT, Probe, unseen_text
from logprobe.conformance.rule import Source, on_both_routes, rule
from logprobe.conformance.rules.text.echo import HARD_TEXT, only_first_is_null, prompt_entries
from logprobe.conformance.signals import expect, expect_equal
from logprobe.conformance.wire.replies import Route


def _long_text(probe: Probe) -> str:
    """Several cache blocks long, where the context has room: some faults begin after the first."""
    return unseen_text(min(280, (probe.server.card.get("max_model_len") or 1024) * 3 // 5))


@on_both_routes(
    "*.cache.warm",
    "A prompt that the server has seen gets the values that it got the first time.",
    Source.PROBABILITY,
    needs=("*.values.own-entry",),
)
def warm(probe: Probe, route: Route) -> None:
    text = _long_text(probe)
    cold, again = (probe.generate(route, text=text, max_tokens=2, fresh=True) for _ in range(2))
    same_generation(probe, again.choice, cold.choice, "the second time")


@rule(
    "completions.cache.echo",
    "A prompt's scores are the same cold, warm, and with a larger k.",
    Source.PROBABILITY,
    needs=("completions.echo.scores",),
)
def echo(probe: Probe) -> None:
    text = _long_text(probe)
    cold = prompt_entries(probe.echo(text, k=1))
    for k, how in ((1, "the second time"), (4, "with a larger k")):
        again = prompt_entries(probe.echo(text, k=k, fresh=True))
        same_scores(probe, again, cold, how)
    short = sum(len(entry.top) < 2 for entry in again[1:])
    expect(2 * short < len(again), "more alternatives with a larger k", again[-1].top)


@rule(
    "completions.cache.after-generation",
    "A prompt that was first used without logprobs is scored in full afterwards.",
    Source.PROBABILITY,
    needs=("completions.echo.scores",),
)
def after_generation(probe: Probe) -> None:
    text = _long_text(probe)
    start = prompt_entries(probe.echo(text[:19], k=1))
    probe.one_token(Route.COMPLETIONS, text=text, k=None)
    reply = probe.echo(text, k=1)
    entries, total = prompt_entries(reply), reply.usage["prompt_tokens"]
    expect(len(entries) >= total - 1, f"{total} prompt entries", len(entries))
    only_first_is_null(entries)
    zeros = sum(entry.logprob == 0 for entry in entries)
    expect(2 * zeros < len(entries), "scores for random digits", f"{zeros} zeros")
    same_scores(probe, entries[: len(start) - 1], start[:-1], "after a plain generation")


@rule(
    "completions.cache.batch",
    "Prompts of different lengths get the same scores alone and together, in either order.",
    Source.PROBABILITY,
    needs=("completions.echo.scores", "completions.choices.prompts"),
)
def batch(probe: Probe) -> None:
    start = unseen_text(20)
    texts = [f"{start} {PROMPT}", start, f"{start} {HARD_TEXT}"]
    together = probe.echo(texts, k=1).choices
    backwards = probe.echo(texts[::-1], k=1).choices
    expect_equal((len(together), len(backwards)), (3, 3), "the numbers of choices")
    for index in range(3):
        got, wanted = backwards[2 - index].entries[:-1], together[index].entries[:-1]
        same_scores(probe, got, wanted, f"of prompt {index} in the other order")
    for index, text in enumerate(texts):
        alone = prompt_entries(probe.echo(text, k=1))
        same_scores(probe, together[index].entries[:-1], alone, f"of prompt {index} in a batch")


@on_both_routes(
    "*.usage.cached-tokens",
    "`cached_tokens` is a part of the prompt, and never counts text that the server has not seen.",
    Source.LOGPROBE,
    needs=("*.usage.counts",),
)
def cached_tokens(probe: Probe, route: Route) -> None:
    text = unseen_text(40)
    for most in (-4, 0):
        usage = probe.one_token(route, text=text, k=None, fresh=True).usage
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        limit = usage["prompt_tokens"] + most
        expect(type(cached) is int and 0 <= cached <= limit, f"from 0 to {limit} cached", usage)
    probe.note(f"{cached} of {usage['prompt_tokens']} tokens were cached the second time")
