"""That each token has an entry, which says what the token is."""

from __future__ import annotations

from collections.abc import Sequence

from logprobe.conformance.compare import same_generation
from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Level, Source, on_both_routes, rule
from logprobe.conformance.signals import Inconclusive, expect, expect_equal
from logprobe.conformance.vocabulary import force, fragment_id, ids_of, special_token
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import Entry, Reply, Route

_FRAGMENTS = 3
_TWO_BYTES = "\u07f7"
"""So rare that no vocabulary has a token for it."""


def _whole(piece: bytes) -> bool:
    return piece.decode(errors="ignore").encode() == piece


def _fragments(probe: Probe, route: Route, **fields: Json) -> Reply:
    """A reply made only of a token that is part of a character."""
    token, known = fragment_id(probe)
    reply = probe.generate(route, k=1, max_tokens=_FRAGMENTS, logit_bias=force(token), **fields)
    if not known and "\ufffd" not in reply.choice.text + reply.choice.spelled:
        raise Inconclusive("without /tokenize, no token that is part of a character was found")
    return reply


@on_both_routes(
    "*.tokens.spell-text",
    "The entries' bytes, joined, are the text: no token is missing or in a tokenizer's spelling.",
    Source.OPENAI,
    needs=("*.logprobs.layout",),
)
def spell_text(probe: Probe, route: Route) -> None:
    choice = probe.generate(route).choice
    if any(m.get("reasoning_content") or m.get("reasoning") for m in choice.messages):
        expect(choice.text.strip() in choice.spelled, f"entries for {choice.text!r}", choice.tokens)
        return
    # The limit may cut a character, and the first space or the last may be trimmed from the text.
    text, spelled = (t.rstrip("\ufffd").strip() for t in (choice.text, choice.spelled))
    if choice.finish == "stop" and choice.tokens and spelled != text:
        spelled = spelled.removesuffix(choice.tokens[-1]).strip()  # the end token
    expect(spelled == text, f"entries that spell {text!r}", choice.tokens)


@rule(
    "chat.tokens.bytes",
    "Where `bytes` are whole characters they are `token` in UTF-8, in alternatives too.",
    Source.OPENAI,
    needs=("chat.logprobs.layout",),
)
def bytes_match(probe: Probe) -> None:
    check_bytes(probe, probe.generate(Route.CHAT).entries)


def check_bytes(probe: Probe, entries: Sequence[Entry]) -> None:
    for entry in entries:
        for item in (entry, *entry.top):
            if item.data is None:
                probe.convention("bytes", "null", ours="given")
            elif item.data and _whole(item.data):
                expect_equal(item.token, item.data.decode(), f"the token of {list(item.data)}")


@on_both_routes(
    "*.tokens.fragments",
    "A token that is only part of a character has its own entry.",
    Source.OPENAI,
    needs=("*.tokens.spell-text", "*.sampling.bias"),
)
def fragments(probe: Probe, route: Route) -> None:
    reply = _fragments(probe, route)
    expect(len(reply.entries) == _FRAGMENTS, f"{_FRAGMENTS} entries", reply.entries)


@rule(
    "chat.tokens.fragment-bytes",
    "The `bytes` of part of a character are the token's own, so that they can be joined.",
    Source.OPENAI,
    needs=("chat.tokens.fragments",),
)
def fragment_bytes(probe: Probe) -> None:
    found = [entry.data for entry in _fragments(probe, Route.CHAT).entries]
    if set(found) == {None}:
        probe.convention("bytes", "null", ours="given")
        return
    own = len(set(found)) == 1 and not _whole(found[0] or b"")
    expect(own, "the same bytes, not valid alone, in each entry", [list(b or b"") for b in found])


@on_both_routes(
    "*.tokens.fragment-spelling",
    r"Part of a character is spelled like `bytes:\xf0\x9f`.",
    Source.LOGPROBE,
    needs=("*.tokens.fragments",),
)
def fragment_spelling(probe: Probe, route: Route) -> None:
    for entry in _fragments(probe, route).entries:
        piece = Entry(entry.token, 0.0).piece
        expect(not _whole(piece) and piece == entry.piece, "`bytes:` and its bytes", entry.token)


@on_both_routes(
    "*.stream.fragments",
    "A stream has the entries of tokens that complete no character.",
    Source.OPENAI,
    needs=("*.tokens.fragments", "*.stream.same-as-whole"),
)
def streamed_fragments(probe: Probe, route: Route) -> None:
    whole, streamed = _fragments(probe, route), _fragments(probe, route, stream=True)
    same_generation(probe, streamed.choice, whole.choice, "in the stream")


@on_both_routes(
    "*.stream.split-character",
    "A character that takes two tokens has two entries, and is whole in a stream.",
    Source.OPENAI,
    needs=("*.stream.fragments",),
)
def split_character(probe: Probe, route: Route) -> None:
    halves = ids_of(probe, _TWO_BYTES)[-2:]
    # Only the two halves can be chosen, and the penalty makes them take turns.
    bias = force(halves[0]) | force(halves[-1])
    fields = {"k": 1, "max_tokens": 8, "logit_bias": bias, "frequency_penalty": 2}
    whole = probe.generate(route, **fields)
    if len(halves) < 2 or _TWO_BYTES not in whole.choice.text + whole.choice.spelled:
        raise Inconclusive("the model could not be made to write a character in two tokens")
    streamed = probe.generate(route, **fields, stream=True)
    for reply in (whole, streamed):
        expect(len(reply.entries) == 8, "8 entries", reply.entries)
        expect(_TWO_BYTES in reply.choice.text, f"a text with {_TWO_BYTES!r}", reply.choice.text)


@on_both_routes(
    "*.tokens.end-token",
    "The end token stops the reply and is not in its text. "
    "A completion lists it, since lm-eval cuts off the last entry.",
    Source.CLIENTS,
    level=Level.SHOULD,
    needs=("*.logprobs.layout", "*.sampling.bias"),
)
def end_token(probe: Probe, route: Route) -> None:
    _, token = special_token(probe, "eos_token")
    reply = probe.generate(route, k=1, max_tokens=3, logit_bias=force(token))
    expect_equal((reply.choice.text, reply.choice.finish), ("", "stop"), "text and finish reason")
    counted = "counted" if reply.usage["completion_tokens"] else "not counted"
    probe.convention("the end token in usage", counted, ours="counted")
    if route is Route.COMPLETIONS:
        expect(len(reply.entries) == 1, "one entry", reply.entries)
    else:
        probe.convention("its entry", "listed" if reply.entries else "left out", ours="left out")
