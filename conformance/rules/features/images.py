"""`image_url` parts. Every image travels as a data URL, so the server is asked to fetch nothing."""

from __future__ import annotations

import base64
import struct
import zlib

from logprobe.conformance.compare import same_generation
from logprobe.conformance.probe import Probe
from logprobe.conformance.rule import Source, rule
from logprobe.conformance.rules.features.likelihood import PATH
from logprobe.conformance.signals import Violation, expect, expect_equal
from logprobe.conformance.wire.exchange import Json
from logprobe.conformance.wire.replies import Reply, Route

_SIDE = 64
_SEEN = ("chat.images.seen",)


def _png(*colour: int) -> bytes:
    """A square of one RGB or RGBA colour. Uncompressed, so that the files are equally long too."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 6 if len(colour) == 4 else 2, 0, 0, 0)
    rows = zlib.compress((b"\0" + bytes(colour) * _SIDE) * _SIDE, level=0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


_RED, _BLUE = _png(220, 0, 0), _png(0, 0, 220)


def _messages(*files: bytes) -> Json:
    urls = ("data:image/png;base64," + base64.b64encode(file).decode() for file in files)
    parts: list[Json] = [
        {"type": "image_url", "image_url": {"url": u, "detail": "low"}} for u in urls
    ]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Name each colour."}]}]


def _look(probe: Probe, *files: bytes, **fields: Json) -> Reply:
    return probe.generate(Route.CHAT, **{"messages": _messages(*files), "max_tokens": 4} | fields)


def _differ(probe: Probe, first: Reply, second: Reply, what: str) -> None:
    """A weak model may answer alike, but not with the same numbers."""
    pairs = zip(first.entries, second.entries, strict=False)
    gaps = [abs(a - b) for x, y in pairs for a, b in zip(x.values, y.values, strict=False)]
    if first.choice.tokens == second.choice.tokens and max(gaps, default=0.0) <= probe.tolerance:
        raise Violation(f"other logprobs {what}", f"the same: {first.entries}")


@rule(
    "chat.images.seen",
    "An image changes the logprobs, or is refused.",
    Source.OPENAI,
    needs=("chat.logprobs.layout", "chat.top-logprobs.exact-count"),
)
def seen(probe: Probe) -> None:
    _differ(probe, _look(probe, _RED), _look(probe), "with an image than without")


@rule(
    "chat.images.told-apart",
    "Two images of one size get their own logprobs, also from a warm cache.",
    Source.PROBABILITY,
    needs=_SEEN,
)
def told_apart(probe: Probe) -> None:
    red = _look(probe, _RED)
    _differ(probe, _look(probe, _BLUE), red, "for a blue square than for a red one")
    same_generation(probe, _look(probe, _RED, fresh=True).choice, red.choice, "the second time")


@rule(
    "chat.images.several",
    "Each of several images changes the logprobs.",
    Source.OPENAI,
    needs=("chat.images.told-apart",),
)
def several(probe: Probe) -> None:
    both_red = _look(probe, _RED, _RED)
    _differ(probe, _look(probe, _RED, _BLUE), both_red, "when the second image changes")
    _differ(probe, _look(probe, _BLUE, _RED), both_red, "when the first image changes")


@rule(
    "chat.images.bad-file",
    "Bytes that are no image are refused with a 4xx.",
    Source.OPENAI,
    needs=_SEEN,
)
def bad_file(probe: Probe) -> None:
    exchange = probe.attempt(Route.CHAT, messages=_messages(b"These bytes are no image."))
    exchange.require_refusal("bytes that are no image")


@rule(
    "chat.images.prompt-logprobs",
    "`prompt_logprobs` is null at an image's placeholders, and nowhere else but the start.",
    Source.LOGPROBE,
    needs=(*_SEEN, "chat.prompt-logprobs.actual-first"),
)
def prompt_logprobs(probe: Probe) -> None:
    reply = _look(probe, _RED, prompt_logprobs=0, return_token_ids=True)
    rows, ids = reply.about_prompt("prompt_logprobs"), reply.about_prompt("prompt_token_ids")
    expect_equal(len(rows), reply.usage["prompt_tokens"], "the number of items")
    unscored = {token for token, row in zip(ids[1:], rows[1:], strict=True) if row is None}
    expect(len(unscored) == 1, "null for one token id, the placeholder", sorted(unscored))
    firsts = [row and int(next(iter(row))) for row in rows[1:]]
    expect_equal(firsts, [None if token in unscored else token for token in ids[1:]], "first keys")


@rule(
    "chat.images.transparency",
    "What is transparent is seen as white, whatever colour lies under it.",
    Source.LOGPROBE,
    needs=("chat.images.told-apart",),
)
def transparency(probe: Probe) -> None:
    clear, white = _look(probe, _png(0, 0, 0, 0)), _look(probe, _png(255, 255, 255))
    same_generation(probe, clear.choice, white.choice, "as for a white image")


@rule(
    "chat.images.card",
    "A model takes images if its card says so, and else refuses them by name.",
    Source.LOGPROBE,
    needs=("models.card.capabilities", "chat.reply.valid"),
)
def card(probe: Probe) -> None:
    exchange = probe.attempt(Route.CHAT, k=None, messages=_messages(_RED))
    if probe.server.card["capabilities"].get("images"):
        expect(
            exchange.status == 200, "an image to be served, as the card offers", exchange.summary
        )
    else:
        exchange.require_refusal("an image, which the card does not offer")
        message = exchange.json()["error"]["message"]
        expect("image" in message.lower(), "a message that names images", message)


@rule(
    "likelihood.images.same-as-chat",
    "After an image, a candidate has the values that chat gives the same tokens.",
    Source.LOGPROBE,
    needs=("chat.images.told-apart", "likelihood.ids.as-given", "chat.token-ids.returned"),
)
def same_as_chat(probe: Probe) -> None:
    for file in (_RED, _BLUE):
        said = _look(probe, file, max_tokens=2, return_token_ids=True).choice
        ids = said.each("token_ids")[0]
        reply = probe.post(PATH, messages=_messages(file), candidates=[ids], end_of_turn=False)
        for token, entry in zip(reply["candidates"][0]["tokens"], said.entries, strict=True):
            probe.close(token["logprob"], entry.logprob, f"the logprob of {entry.token!r}")
