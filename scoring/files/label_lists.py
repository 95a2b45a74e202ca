"""Labels as they are typed, or kept in a file."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path

from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.charsets import UNDECODED, detect_encoding, read_lines
from logprobe.scoring.files.records import matches
from logprobe.scoring.files.source import blaming, rereadable
from logprobe.scoring.files.table_layout import trimmed

_HEADERS = ("label", "labels", "category", "categories", "class", "intent", "sentiment", "topic")


def split_labels(text: str) -> tuple[str, ...]:
    """`a, b, "c, d"` is three labels."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return tuple(label for cell in cells if (label := cell.strip()))


def read_labels(path: Path) -> tuple[str, ...]:
    """A JSON array, a table, a label on each line, or one line of them with commas."""
    with rereadable(path) as copy, blaming(path):
        text = "".join(read_lines(copy, detect_encoding(copy)))
        if UNDECODED.search(text):
            raise FileError("It is not valid UTF-8.")
        if path.suffix.lower() == ".json" or "".join(text.split()).startswith('["'):
            return _from_json(text)
        if path.suffix.lower() in (".csv", ".tsv"):
            return _from_table(text)
    lines = [label for line in text.split("\n") if (label := line.strip())]
    return split_labels(lines[0]) if len(lines) == 1 else tuple(lines)


def _from_table(text: str) -> tuple[str, ...]:
    """The only row, the only column, or the column whose header says that it holds labels."""
    first = text.strip("\n").partition("\n")[0]
    delimiter = "\t" if "\t" in first else max(",;", key=first.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [[cell.strip() for cell in used] for row in reader if (used := trimmed(row))]
    except csv.Error as error:
        raise FileError(f"It has a stray quote, on or before line {reader.line_num}.") from error
    if len(rows) < 2:
        return tuple(cell for row in rows for cell in row if cell)
    header = next((found[0] for name in _HEADERS if (found := matches(name, rows[0]))), None)
    if max(map(len, rows)) > (len(rows[0]) if header else 1):
        raise FileError(
            "It does not show which cells are the labels. Head their column 'label', and put "
            f"quotes around a label that holds {delimiter!r}."
        )
    column = rows[0].index(header) if header else 0
    return tuple(cell for row in rows[bool(header) :] for cell in row[column : column + 1] if cell)


def _from_json(text: str) -> tuple[str, ...]:
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"It is not valid JSON: {error}.") from error
    if not (isinstance(labels, list) and all(isinstance(label, str) for label in labels)):
        raise FileError(f"It must be an array of strings, not {quoted(text.strip(), 30)}.")
    return tuple(labels)
