"""Which encoding a file is in, and its lines as text.

Libraries read the byte-order mark and recognise UTF-16. None is asked to choose a code page:
charset-normalizer turns down short Windows-1252 files that hold a few signs, and chardet can be
held to some encodings only from version 7, which installing lm-eval replaces with an older one.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Generator
from pathlib import Path

import charset_normalizer

from logprobe.scoring.errors import FileError, quoted

WINDOWS = "cp1252"
UNDECODED = re.compile("[\ud800-\udfff]")
"""Finds what `read_lines` left in place of bytes that are not valid in the encoding."""

_NOT_TEXT = {
    b"\x1f\x8b": "compressed with gzip: unpack it, or pipe it in and give - as the file",
    b"%PDF-": "a PDF file: extract its text",
}
_DECODED = re.compile("[^\x00-\x7f\ud800-\udfff]")
# Any bytes decode as Windows-1252, so another code page shows only in what no Western language
# writes: a whole word of accented letters, or a capital or a sign in the middle of a word.
_FOREIGN = re.compile(
    "[\ud800-\udfff]|[\xc0-\xff]{4}"
    "|[a-z][\u201a\u0192\u201e\u2020\u2021\u02c6\u2030\u0160\u2039\u0152\u017d\u02dc\u0178"
    "\xa1-\xa8\xb3\xb9\xc0-\xd6\xd8-\xde][a-z]"
)
_HANDLER = "logprobe.mark"
# Unlike surrogateescape, this also covers the bytes below 0x80 of a broken UTF-16 unit.
codecs.register_error(_HANDLER, lambda error: ("\udcff", getattr(error, "end", 0)))


def read_lines(path: Path, encoding: str) -> Generator[str, None, None]:
    """Every line, ending in LF whatever it ended in. Bad bytes spoil their own line only."""
    with path.open(encoding=encoding, errors=_HANDLER) as file:
        for line in file:
            # Files that were joined keep their marks, and DOS programs end theirs with Ctrl-Z.
            yield line.lstrip("\ufeff").removesuffix("\x1a")


def detect_encoding(path: Path, given: str | None = None) -> str:
    """The `given` encoding, or else the one that the whole file bears out."""
    if given is not None:
        try:
            next(read_lines(path, given), None)
        except (LookupError, UnicodeError) as error:
            raise FileError(f"It cannot be read with --encoding {quoted(given)}.") from error
        return given
    with path.open("rb") as file:
        head = file.read(4096)
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    for magic, advice in _NOT_TEXT.items():
        if head.startswith(magic):
            raise FileError(f"It is {advice}.")
    if head.count(0) > max(1, len(head) // 50):  # more than a stray one
        return _unmarked_utf16(head)
    return "utf-8" if _is_utf8(path) else _checked_windows(path)


def _unmarked_utf16(head: bytes) -> str:
    # The sample may end within a character.
    sample = re.sub(rb"(?s)([\xd8-\xdb].|.[\xd8-\xdb])\Z", b"", head[: len(head) // 2 * 2])
    found = charset_normalizer.from_bytes(
        sample, threshold=0.5, cp_isolation=["utf_16_le", "utf_16_be"], enable_fallback=False
    ).best()
    if found is None:
        raise FileError("It holds zero bytes, so it is not text, or needs --encoding.")
    return codecs.lookup(found.encoding).name


def _is_utf8(path: Path) -> bool:
    """Also where some lines are damaged, so that they cost their own rows and no others."""
    damaged = False
    for line in read_lines(path, "utf-8"):
        if not line.isascii():
            if len(_DECODED.findall(line)) > len(UNDECODED.findall(line)):
                return True
            damaged = True
    return not damaged


def _checked_windows(path: Path) -> str:
    for number, line in enumerate(read_lines(path, WINDOWS), 1):
        if found := _FOREIGN.search(line):
            sample = line[max(0, found.start() - 12) : found.end() + 12].strip()
            raise FileError(
                f"It is not UTF-8, and as Windows-1252 line {number} would read {quoted(sample)}. "
                "Name its encoding, as in --encoding cp1251, mac-roman or shift-jis."
            )
    return WINDOWS
