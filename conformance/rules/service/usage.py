"""That choices, counts and finish reasons add up."""

from __future__ import annotations

from logprobe.conformance.compare import own_values_agree, same_generation, same_values
from logprobe.conformance.probe import PROMPT, Probe
from logprobe.conformance.rule import Source, on_both_routes, rule
from logprobe.conformance.signals import expect, expect_equal
from logprobe.conformance.wire.replies import Reply, Route

_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")
_SHORT_PROMPT = "In the morning"


def _check_counts(reply: Reply) -> None:
    usage, choices = reply.usage, reply.choices.values()
    total = usage["prompt_tokens"] + usage["completion_tokens"]
    expect(usage["prompt_tokens"] > 0, "some prompt tokens", usage)
    expect_equal(usage["total_tokens"], total, "`total_tokens`")
    if any(m.get("reasoning_content") or m.get("reasoning") for c in choices for m in c.messages):
        return  # reasoning is counted, and need not be listed
    listed = sum(len(choice.entries) for choice in choices)
    ended = sum(choice.finish == "stop" for choice in choices)  # an end token may be unlisted
    fits = listed <= usage["completion_tokens"] <= listed + ended
    expect(fits, f"{listed} completion tokens, one for each entry", usage["completion_tokens"])


def _check_indexes(reply: Reply, count: int) -> None:
    indexes = sorted(part["index"] for part in reply.documents[0]["choices"])
    expect_equal(indexes, list(range(count)), "the indexes of the choices")


@on_both_routes(
    "*.usage.counts",
    "`completion_tokens` counts the entries, perhaps with an end token, and the total is the sum.",
    Source.RECORDED,
    needs=("*.tokens.spell-text",),
)
def counts(probe: Probe, route: Route) -> None:
    _check_counts(probe.generate(route))


@on_both_routes(
    "*.usage.finish-reason",
    "The finish reason is one of OpenAI's, and is `length` only where the limit was reached.",
    Source.OPENAI,
    needs=("*.usage.counts",),
)
def finish_reason(probe: Probe, route: Route) -> None:
    longer = probe.generate(route)
    for limit, reply in ((8, longer), (1, probe.one_token(route))):
        reason, made = reply.choice.finish, reply.usage["completion_tokens"]
        expect(reason in _REASONS, f"one of {_REASONS}", reason)
        expect(made <= limit, f"at most {limit} tokens", made)
        expect(reason != "length" or made == limit, f"`length` only after {limit} tokens", made)
        if longer.usage["completion_tokens"] > limit and reply.choice.text:
            expect_equal(reason, "length", "the finish reason at the limit")


@on_both_routes(
    "*.choices.n",
    "`n` is refused or gives n choices, each with its own entries. The prompt is counted once.",
    Source.OPENAI,
    needs=("*.usage.counts", "*.values.own-entry"),
)
def n(probe: Probe, route: Route) -> None:
    single = probe.one_token(route, temperature=0.7)
    reply = probe.generate(route, n=3, max_tokens=2, temperature=0.7, seed=7)
    _check_indexes(reply, 3)
    for index, choice in reply.choices.items():
        own_values_agree(choice.entries)
        if choice.text.isascii():
            covered = choice.spelled.strip().startswith(choice.text.strip())
            expect(covered, f"entries that spell {choice.text!r} in choice {index}", choice.tokens)
        for entry in choice.entries[:1]:
            same_values(probe, entry, single.first, f"at the start of choice {index}")
    expect_equal(reply.usage["prompt_tokens"], single.usage["prompt_tokens"], "`prompt_tokens`")
    _check_counts(reply)


@rule(
    "completions.choices.prompts",
    "Several prompts give choices in their order, with the values that each gets alone.",
    Source.OPENAI,
    needs=("completions.usage.counts",),
)
def prompts(probe: Probe) -> None:
    texts = [PROMPT, _SHORT_PROMPT]
    alone = [probe.one_token(Route.COMPLETIONS, text=text) for text in texts]
    reply = probe.one_token(Route.COMPLETIONS, prompt=texts)
    _check_indexes(reply, 2)
    for index, single in enumerate(alone):
        same_generation(probe, reply.choices[index], single.choice, f"in choice {index}")
    total = sum(single.usage["prompt_tokens"] for single in alone)
    expect_equal(reply.usage["prompt_tokens"], total, "`prompt_tokens`")


@rule(
    "completions.choices.prompts-times-n",
    "m prompts with `n` give the choices 0 to m·n - 1, prompt by prompt.",
    Source.CLIENTS,
    needs=("completions.choices.prompts", "completions.choices.n"),
)
def prompts_times_n(probe: Probe) -> None:
    texts = [PROMPT, _SHORT_PROMPT]
    alone = [probe.one_token(Route.COMPLETIONS, text=text, temperature=1).first for text in texts]
    reply = probe.one_token(Route.COMPLETIONS, prompt=texts, n=2, temperature=1)
    _check_indexes(reply, 4)
    for index, choice in reply.choices.items():
        for entry in choice.entries:
            what = f"the best value of choice {index}, as for prompt {index // 2} alone"
            probe.close(entry.values[0], alone[index // 2].values[0], what)
            same_values(probe, entry, alone[index // 2], f"in choice {index}")
