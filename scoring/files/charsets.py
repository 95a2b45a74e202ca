"""Which encoding a file is in, and its lines as text.

chardet is not used. Version 7 cannot be installed beside lm-eval, and it takes UTF-8 with one bad
byte for Windows-1252. Version 6 and charset-normalizer misread short UTF-8 files.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Generator
from pathlib import Path

from logprobe.scoring.errors import FileError, quoted

WINDOWS = "cp1252"
UNDECODED = re.compile("[\ud800-\udfff]")
"""Finds what `read_lines` left in place of bytes that are not valid in the encoding."""

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for magic, advice in _NOT_TEXT.items():
        if head.startswith(magic):
            raise FileError(f"It is {advice}.")
    if head.count(0) > max(1, len(head) // 50):
        return _wide_encoding(head)
    return _narrow_encoding(path)


def _wide_encoding(head: bytes) -> str:
    """UTF-16 with no mark: the high byte of every ASCII character is zero."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    raise FileError("It holds zero bytes, so it is not text, or needs --encoding.")


def _narrow_encoding(path: Path) -> str:
    good = bad = 0
    for line in read_lines(path, "utf-8"):
        if not line.isascii():
            broken = UNDECODED.search(line) is not None
            bad += broken
            good += not broken or len(_DECODED.findall(line)) > len(UNDECODED.findall(line))
    if good or not bad:
        return "utf-8"
    for number, line in enumerate(read_lines(path, WINDOWS), 1):
        if found := _FOREIGN.search(line):
            sample = line[max(0, found.start() - 12) : found.end() + 12].strip()
            raise FileError(
                f"It is not UTF-8, and as Windows-1252 line {number} would read {quoted(sample)}. "
                "Name its encoding, as in --encoding cp1251, mac-roman or shift-jis."
            )
    return WINDOWS
