"""Rows as the bytes of an output file."""

from __future__ import annotations

import codecs
import csv
import io
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.records import Number

_DELIMITERS = {".jsonl": None, ".ndjson": None, ".csv": ",", ".tsv": "\t"}
# JSON leaves these as they are, but terminals obey them, or programs end a line at them.
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MARK = secrets.token_hex(16)
_MARKED = re.compile(f'"{_MARK}([^"]*)"')


@dataclass(frozen=True)
class JsonLinesWriter:
    def head(self) -> bytes:
        return b""

    def row(self, fields: Mapping[str, Any]) -> bytes:
        line = _json(fields)
        return _encoded(_UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")


@dataclass(frozen=True)
class TableWriter:
    """`marked` starts the file with a BOM, without which Excel does not take it for UTF-8."""

    columns: Sequence[str]
    delimiter: str
    marked: bool

    def head(self) -> bytes:
        return codecs.BOM_UTF8 * self.marked + self._line(self.columns)

    def row(self, fields: Mapping[str, Any]) -> bytes:
        return self._line(fields.get(column) for column in self.columns)

    def _line(self, values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line, delimiter=self.delimiter).writerow(map(_cell, values))
        return _encoded(line.getvalue())


def output_delimiter(output: Path | None) -> str | None:
    """What separates the cells of `output`, or None where it is JSON Lines."""
    suffix = ".jsonl" if output is None else output.suffix.lower()
    if suffix not in _DELIMITERS:
        raise FileError(f"--output must end in .jsonl, .csv or .tsv, unlike {quoted(str(output))}.")
    return _DELIMITERS[suffix]


def _json(value: Any) -> str:
    """`json` cannot write a number as it is spelled, so one goes through as a marked string."""

    def marked(number: Number) -> str:
        return _MARK + number.spelling

    return _MARKED.sub(r"\1", json.dumps(value, ensure_ascii=False, default=marked))


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else _json(value)
    # A spreadsheet would run it. After an apostrophe it is text.
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a bad row may hold half a character
