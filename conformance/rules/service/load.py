"""Probes that have crashed real servers. They run only with --heavy."""

from __future__ import annotations

from logprobe.conformance.compare import same_reply, same_scores
from logprobe.conformance.probe import K, Probe, unseen_text
from logprobe.conformance.rule import Source, on_both_routes, rule
from logprobe.conformance.rules.text.echo import only_first_is_null, prompt_entries, some_ids
from logprobe.conformance.signals import Unsupported, Violation, expect
from logprobe.conformance.vocabulary import force, unlikely_id
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import Route

_LONGEST = 4100
"""Just past a power of two, where prefill is cut into chunks."""
_LONGEST_CONTEXT = 8192


@on_both_routes(
    "*.load.isolation",
    "Requests that run at once, with different k, bias and scoring, get what each gets alone.",
    Source.PROBABILITY,
    needs=("*.cache.warm", "*.sampling.bias"),
    heavy=True,
)
def isolation(probe: Probe, route: Route) -> None:
    cases: list[dict[str, Json]] = [
        {"k": 1},
        {"k": K},
        {"k": 2, "logit_bias": force(unlikely_id(probe))},
        {"k": None},
        {"k": 3, "text": unseen_text(60)},
        {"k": 2, "text": unseen_text(30)},
    ]
    if route is Route.COMPLETIONS and not probe.attempt(route, echo=True).refused:
        cases[-1]["echo"] = True
    cases = [case | {"max_tokens": 4} for case in cases]
    for case, reply in zip(cases, probe.together([(route, c) for c in cases]), strict=True):
        alone = probe.generate(route, **case).choice
        if case["k"] is None:
            expect(not reply.entries, "no entries where none were asked for", reply.entries)
        else:
            same_reply(probe, reply.choice, alone, "beside other requests")


@rule(
    "completions.load.long-prompt",
    "A long prompt is scored in full or refused, and the server works afterwards.",
    Source.CLIENTS,
    needs=("completions.echo.prefix",),
    heavy=True,
)
def long_prompt(probe: Probe) -> None:
    ids = some_ids(min(_LONGEST, (probe.server.card.get("max_model_len") or 2048) - 2))
    start = prompt_entries(probe.echo(ids[:16], k=1))
    try:
        entries = prompt_entries(probe.echo(ids))
    except Unsupported:
        probe.note(f"refuses to score {len(ids)} tokens")
    else:
        expect(len(entries) >= len(ids) - 1, f"{len(ids)} prompt entries", len(entries))
        only_first_is_null(entries)
        same_scores(probe, entries[: len(start)], start, "at the start of a long prompt")
        probe.note(f"scored {len(ids)} tokens")
    again = prompt_entries(probe.echo(ids[:16], k=1, fresh=True))
    same_scores(probe, again, start, "after the long prompt")


@rule(
    "completions.load.full-context",
    "A prompt that fills the context of the model's card is served, and a longer one is refused.",
    Source.VLLM,
    needs=("completions.ids.as-given",),
    heavy=True,
)
def full_context(probe: Probe) -> None:
    length = probe.server.card.get("max_model_len")
    if not length or length > _LONGEST_CONTEXT:
        raise Unsupported(f"The model's card names no context of up to {_LONGEST_CONTEXT} tokens.")
    short = probe.one_token(Route.COMPLETIONS, k=None, prompt=some_ids(2))
    room = length - 1 - (short.usage["prompt_tokens"] - 2)  # less the new token, and any BOS
    exchange = probe.attempt(Route.COMPLETIONS, k=None, prompt=some_ids(room))
    if exchange.status != 200:
        raise Violation(f"HTTP 200 for {room} ids and one new token", exchange.summary)
    probe.attempt(Route.COMPLETIONS, k=None, prompt=some_ids(room + 2)).require_refusal(
        f"{room + 2} ids"
    )


@rule(
    "chat.load.largest-k",
    "OpenAI's largest k, 20, is refused or served. The time that it takes is reported.",
    Source.OPENAI,
    needs=("chat.top-logprobs.larger-k",),
    heavy=True,
)
def largest_k(probe: Probe) -> None:
    times = []
    for k in (None, 1, 20):
        reply = probe.generate(Route.CHAT, k=k, fresh=True)
        times.append(f"{reply.exchange.seconds * 1000:.0f} ms {f'at k = {k}' if k else 'without'}")
    probe.note(", ".join(times))
    expect(K < len(reply.first.top) <= 20, f"more than {K} alternatives", reply.first.top)
