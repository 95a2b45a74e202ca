"""That `text_offset` points at each token."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from logprobe.conformance.probe import PROMPT, Probe
from logprobe.conformance.rule import Level, Source, rule
from logprobe.conformance.rules.text.echo import HARD_TEXT
from logprobe.conformance.signals import Violation, expect, expect_equal
from logprobe.conformance.vocabulary import SPECIAL
from logprobe.conformance.wire.replies import Entry, Route


def _misplaced(entries: Sequence[Entry], text: str, encoding: str, origin: int = 0) -> Entry | None:
    """The first whole, ordinary token that is not at its offset, counted in `encoding`'s units."""
    data, unit = text.encode(encoding, "replace"), len(" ".encode(encoding))
    for entry in entries:
        token, start = entry.token, ((entry.offset or 0) - origin) * unit
        if not entry.readable or SPECIAL.fullmatch(token):
            continue
        # A tokenizer may add a space before the first word, which has no width.
        forms = (token, token.removeprefix(" ")) if start == 0 else (token,)
        if not any(data.startswith(form.encode(encoding, "replace"), start) for form in forms):
            return entry
    return None


def _check(entries: Sequence[Entry], text: str, origin: int = 0) -> None:
    offsets = [(entry.offset or 0) - origin for entry in entries]
    ordered = all(a <= b for a, b in pairwise([0, *offsets, len(text)]))
    wrong = _misplaced(entries, text, "utf-32-le", origin)
    if ordered and wrong is None:
        return
    got = str([(entry.token, entry.offset) for entry in ([wrong] if wrong else entries)])
    for encoding, name in (("utf-8", "bytes"), ("utf-16-le", "UTF-16 units")):
        if wrong and _misplaced(entries, text, encoding, origin) is None:
            got += f": the offsets count {name}"
    raise Violation(f"each token's place in {text!r}, in code points from {origin}", got)


@rule(
    "completions.offsets.generated",
    "Offsets never decrease, and each points at its token.",
    Source.OPENAI,
    needs=("completions.tokens.spell-text",),
)
def generated(probe: Probe) -> None:
    choice = probe.generate(Route.COMPLETIONS).choice
    origins = {len(PROMPT): "the prompt", 0: "the completion"}
    origin = choice.entries[0].offset or 0
    expect(origin in origins, f"a first offset of {len(PROMPT)} or 0", origin)
    _check(choice.entries, choice.text, origin)
    probe.convention("offsets count from", origins[origin], ours="the prompt")


@rule(
    "completions.offsets.echo",
    "With `echo`, offsets point at the tokens of the prompt and of the completion.",
    Source.CLIENTS,
    needs=("completions.offsets.generated", "completions.echo.scores"),
)
def echoed(probe: Probe) -> None:
    choice = probe.echo().choice
    _check(choice.entries, choice.text)


@rule(
    "completions.offsets.code-points",
    "Offsets count code points, not bytes or UTF-16 units.",
    Source.CLIENTS,
    level=Level.SHOULD,
    needs=("completions.offsets.echo",),
)
def code_points(probe: Probe) -> None:
    choice = probe.echo(HARD_TEXT).choice
    _check(choice.entries, choice.text)


@rule(
    "completions.offsets.fragments",
    "The pieces of one character share its offset.",
    Source.LOGPROBE,
    needs=("completions.offsets.code-points", "completions.echo.lossless"),
)
def fragments(probe: Probe) -> None:
    entries = probe.echo(HARD_TEXT).entries
    data, start = b"".join(entry.piece for entry in entries), 0
    added = max(0, data.find(HARD_TEXT.encode()))  # a BOS or a space
    for entry in entries[:-1]:
        characters = len(data[added : max(added, start)].decode(errors="ignore"))
        expect_equal(entry.offset, characters, f"the offset of {entry.token!r}")
        start += len(entry.piece)


@rule(
    "completions.offsets.dropped-characters",
    "Offsets follow the prompt as it was sent, also where the tokenizer drops a character.",
    Source.LOGPROBE,
    needs=("completions.offsets.echo",),
)
def dropped_characters(probe: Probe) -> None:
    choice = probe.echo("one\x04 two\x06 three").choice
    _check(choice.entries, choice.text)
