"""An input file: what it is, how many rows it has, and the rows themselves."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.charsets import UNDECODED, WINDOWS, detect_encoding, read_lines
from logprobe.scoring.files.readers import read_json_lines, read_table, read_text
from logprobe.scoring.files.records import TEXT, Record, matches, no_such_column
from logprobe.scoring.files.table_layout import SAMPLE_LINES, Layout, find_layout


class Format(StrEnum):
    csv = "csv"
    jsonl = "jsonl"
    text = "text"


_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), Format.csv),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.jsonl),
}
_NAMES = {Format.csv: "a table", Format.jsonl: "JSON Lines", Format.text: "plain text"}
_SENTENCE_END = re.compile(r"[.!?:…。][\"'”)]*\s*$")


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user said of a file. The rest is found out."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: int | None = None


@dataclass(frozen=True, kw_only=True)
class Source:
    """A file that has been read through once, so that it holds no surprise for the model's run."""

    path: Path
    encoding: str
    format: Format
    layout: Layout | None
    digest: str = ""
    rows: int = 0
    columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What was assumed, for the user to see."""

    def records(self) -> Iterator[Record]:
        with closing(read_lines(self.path, self.encoding)) as lines:
            if self.layout is not None:
                records = read_table(lines, self.layout)
            else:
                records = (read_json_lines if self.format is Format.jsonl else read_text)(lines)
            for record in records:
                texts = (value for value in record.fields.values() if isinstance(value, str))
                if any(UNDECODED.search(text) for text in texts):
                    problem = f"It is not valid {self.encoding.upper().removesuffix('-SIG')}."
                    record = replace(record, problem=problem)
                yield record


@contextmanager
def open_source(path: Path, wanted: Sequence[str], hints: Hints) -> Iterator[Source]:
    """Surveys a file that must have the columns `wanted`. The path `-` is standard input."""
    with rereadable(path) as copy:
        with blaming(path):
            source = _survey(copy, wanted, hints)
        yield source


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Puts the file's name before whatever keeps it from being read."""
    name = "the input" if str(path) == "-" else quoted(str(path), 200)
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror}.") from error
    except FileError as error:
        raise FileError(f"Cannot read {name}. {error.message}") from error


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """`path`, or a copy on disk if it is a pipe, since a file is read more than once."""
    piped = str(path) == "-"
    if not piped and os.path.isfile(path):  # noqa: PTH113 (Path's raises where it may not look)
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="logprobe-") as folder:
        copy = Path(folder, f"input{path.suffix}")
        with (
            blaming(path),
            nullcontext(sys.stdin.buffer) if piped else path.open("rb") as origin,
            copy.open("wb") as target,
        ):
            shutil.copyfileobj(origin, target)
        yield copy


def _survey(path: Path, wanted: Sequence[str], hints: Hints) -> Source:
    encoding = detect_encoding(path, hints.encoding)
    with closing(read_lines(path, encoding)) as lines:
        sample = list(itertools.islice(lines, SAMPLE_LINES))
    kind = hints.format or _format(path.suffix.lower(), sample, wanted, hints)
    layout = None
    if kind is Format.csv:
        layout = find_layout(sample, wanted[0], delimiter=hints.delimiter, header_line=hints.header)
    elif kind is Format.jsonl:
        _refuse_json_document(sample)
    source = Source(path=path, encoding=encoding, format=kind, layout=layout)

    rows, spaced, first_problem = 0, 0, None
    columns = dict.fromkeys(layout.columns if layout else ())
    of_bad_rows: dict[str, None] = {}
    doubts: Counter[str] = Counter()
    first_lines: dict[str, int] = {}
    for record in source.records():
        rows += 1
        (of_bad_rows if record.problem else columns).update(dict.fromkeys(record.fields))
        if record.doubt:
            doubts[record.doubt] += 1
            first_lines.setdefault(record.doubt, record.line)
        spaced += _has_outer_space(record, wanted[0])
        if record.problem and first_problem is None:
            first_problem = f"Line {record.line}: {record.problem}"
    if not (rows and columns):
        raise FileError(first_problem or "It has no rows.")
    for name in wanted:
        if not matches(name, columns):
            raise FileError(no_such_column(name, columns))
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    notes = [
        *_notes(source, sample, hints, spaced),
        *(
            f"In {count:,} of the rows, first on line {first_lines[doubt]}, {doubt}."
            for doubt, count in doubts.items()
        ),
    ]
    columns |= of_bad_rows
    return replace(source, digest=digest, rows=rows, columns=tuple(columns), notes=tuple(notes))


def _format(suffix: str, sample: Sequence[str], wanted: Sequence[str], hints: Hints) -> Format:
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    first = next(read_json_lines(sample), None)
    if first and not first.problem and sample[first.line - 1].lstrip().startswith("{"):
        return Format.jsonl
    if list(wanted) != [TEXT] or hints.delimiter or hints.header is not None:
        return Format.csv
    # Spreadsheets save tables with tabs as .txt, and a pipe has no name to go by.
    try:
        layout = find_layout(sample, TEXT, delimiter=None, header_line=None)
    except FileError:
        return Format.text
    on_top = first is not None and layout.skip == first.line
    is_table = len(layout.columns) > 1 and (on_top or layout.delimiter == "\t")
    if is_table and _reads_like_prose(layout, sample):
        raise FileError(
            f"Line {layout.skip}, {quoted(sample[layout.skip - 1].strip(), 60)}, could be a "
            "table's header or a line of plain text. Choose with --format csv or --format text."
        )
    return Format.csv if is_table else Format.text


def _reads_like_prose(layout: Layout, sample: Sequence[str]) -> bool:
    if layout.delimiter == "\t":  # no sentence has tabs, but sentences may stand above one
        return any(_SENTENCE_END.search(line) for line in sample[: layout.skip - 1])
    words = max(len(name.split()) for name in layout.header)
    return words > (1 if layout.padded else 3) or any(map(_SENTENCE_END.search, layout.header))


def _refuse_json_document(sample: Sequence[str]) -> None:
    first = next((line.strip() for line in sample if line.strip()), "")
    try:
        is_list = isinstance(json.loads(first), list) and len(sample) == 1
    except (ValueError, RecursionError):
        is_list = first.startswith("[")
    if is_list:
        raise FileError("It is a JSON array, not JSON Lines. jq -c '.[]' converts it.")
    if first == "{":
        raise FileError("Its objects span several lines, unlike JSON Lines. jq -c . converts it.")


def _has_outer_space(record: Record, column: str) -> bool:
    texts = (record.fields[name] for name in matches(column, record.fields))
    return any(isinstance(text, str) and "" != text.strip() != text for text in texts)


def _notes(source: Source, sample: Sequence[str], hints: Hints, spaced: int) -> Iterator[str]:
    if hints.format is None and source.path.suffix.lower() not in _BY_SUFFIX:
        yield f"The file is read as {_NAMES[source.format]}. --format names another format."
    if spaced:
        yield f"White space around a text is scored too, and {spaced:,} of the rows have some."
    if source.encoding == WINDOWS and hints.encoding is None:
        yield "The file is not UTF-8, so it is read as Windows-1252. --encoding names another."
    layout = source.layout
    if layout and hints.header is None and "".join(sample[: layout.skip - 1]).strip():
        yield f"The header is on line {layout.skip}, and what is above it is left out."
