"""Labels as they are typed, or kept in a file."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.records import Hints, Record, matches, value_in
from logprobe.scoring.files.source import blaming, is_binary_table, open_reader, rereadable, text_of
from logprobe.scoring.files.table_layout import trimmed
from logprobe.scoring.files.writers import cell_text
from logprobe.scoring.labels.label import Label

_HEADERS = (
    "label",
    "labels",
    "category",
    "categories",
    "class",
    "intent",
    "sentiment",
    "topic",
    "code",
)
_HEAD_THEM = "It does not show which cells are the labels. Head their column 'label'"


def split_labels(text: str) -> tuple[Label, ...]:
    """`a, b, "c, d"` is three labels."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return tuple(Label(label) for cell in cells if (label := cell.strip()))


def label_column(names: Iterable[str], gold: str | None = None) -> str | None:
    """The column whose name says that it holds labels."""
    names, usual = list(names), _HEADERS if gold is None else (gold, *_HEADERS)
    return next((found[0] for name in usual if (found := matches(name, names))), None)


def read_labels(path: Path, gold: str | None = None) -> tuple[Label, ...]:
    """JSON, a table, a label on each line, or one line of them with commas."""
    with rereadable(path) as copy, blaming(path):
        if is_binary_table(copy):
            return _from_headed_table(copy, gold, f"{_HEAD_THEM}.")
        text = text_of(copy)
        if path.suffix.lower() == ".json" or "".join(text.split()).startswith('["'):
            return _from_json(text)
        if path.suffix.lower() in (".csv", ".tsv"):
            try:
                return _from_table(text, gold)
            except FileError as error:  # the header may lie below a title
                return _from_headed_table(copy, gold, error.message)
    lines = [label for line in text.split("\n") if (label := line.strip())]
    return split_labels(lines[0]) if len(lines) == 1 else tuple(map(Label, lines))


def _from_table(text: str, gold: str | None) -> tuple[Label, ...]:
    """The only row, the only column, or the column whose header says that it holds labels."""
    first = text.strip("\n").partition("\n")[0]
    delimiter = "\t" if "\t" in first else max(",;", key=first.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [[cell.strip() for cell in used] for row in reader if (used := trimmed(row))]
    except csv.Error as error:
        raise FileError(f"It has a stray quote, on or before line {reader.line_num}.") from error
    column = label_column(rows[0], gold) if len(rows) > 1 else None
    if column and len(rows[0]) == 1 and matches("code", [column]) and column != gold:
        column = None  # at the top of a single column, that word is a label like any other
    if len(rows) > 1 and max(map(len, rows)) > (len(rows[0]) if column else 1):
        raise FileError(f"{_HEAD_THEM}, and put quotes around a label that holds {delimiter!r}.")
    if column is None:
        return tuple(Label(cell) for row in rows for cell in row if cell)
    return _from_rows((dict(zip(rows[0], row, strict=False)) for row in rows[1:]), column)


def _from_headed_table(path: Path, gold: str | None, cause: str) -> tuple[Label, ...]:
    """Read like any input. `cause` is the error if no header says that it holds labels."""
    binary = is_binary_table(path)
    for name in _HEADERS if gold is None else (gold, *_HEADERS):
        try:
            reader = open_reader(path, [name], Hints())
        except FileError as error:
            cause = error.message if binary and not error.message.startswith("Sheet ") else cause
            continue
        if (column := label_column(reader.columns, gold)) and (binary or reader.columns[1:]):
            return _from_rows(map(_sound_fields, reader.records()), column)
    raise FileError(cause)


def _sound_fields(record: Record) -> Mapping[str, Any]:
    if record.problem:
        raise FileError(f"Line {record.line}: {record.problem}")
    return record.fields


def _from_rows(rows: Iterable[Mapping[str, Any]], column: str) -> tuple[Label, ...]:
    """Each label once, so that a table of labelled texts can serve as the list."""
    found: dict[str, list[Label]] = {}
    for row in rows:
        texts = (_text(row, name) for name in (column, "wording", "description"))
        if (label := Label(*texts)).code:
            found.setdefault(label.code, []).append(label)
    for code, same in found.items():
        if len({label.wording for label in same}) > 1:
            raise FileError(f"The label {quoted(code)} has two wordings.")
    if any(len(set(same)) > 1 for same in found.values()):  # these describe rows, not labels
        return tuple(replace(same[0], description="") for same in found.values())
    return tuple(same[0] for same in found.values())


def _text(row: Mapping[str, Any], column: str) -> str:
    return cell_text(value_in(row, column)).strip()


def _from_json(text: str) -> tuple[Label, ...]:
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"It is not valid JSON: {error}.") from error
    if isinstance(labels, dict) and _all(labels.values(), str):
        return tuple(Label(code, wording) for code, wording in labels.items())
    if isinstance(labels, list) and _all(labels, str):
        return tuple(map(Label, labels))
    if isinstance(labels, list) and _all(labels, dict) and (column := label_column(labels[0])):
        return _from_rows(labels, column)
    raise FileError(
        "It must be an array of strings, an array of objects with a 'label', or an object of "
        f"labels and their wordings, not {quoted(text.strip(), 30)}."
    )


def _all(values: Iterable[object], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
