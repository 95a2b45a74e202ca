"""Labels as they are typed, or kept in a file."""

from __future__ import annotations

import csv
import json
from pathlib import Path

from logprobe.scoring.charsets import UNDECODED, detect_encoding, read_lines
from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.source import blaming, rereadable


def split_labels(text: str) -> tuple[str, ...]:
    """`a, b, "c, d"` is three labels."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return tuple(label for cell in cells if (label := cell.strip()))


def read_labels(path: Path) -> tuple[str, ...]:
    """A JSON array, a label on each line, or one line of them with commas."""
    with rereadable(path) as copy, blaming(path):
        text = "".join(read_lines(copy, detect_encoding(copy)))
        if UNDECODED.search(text):
            raise FileError("It is not valid UTF-8.")
        if path.suffix.lower() == ".json" or "".join(text.split()).startswith('["'):
            return _from_json(text)
    lines = [label for line in text.split("\n") if (label := line.strip())]
    return split_labels(lines[0]) if len(lines) == 1 else tuple(lines)


def _from_json(text: str) -> tuple[str, ...]:
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"It is not valid JSON: {error}.") from error
    if not (isinstance(labels, list) and all(isinstance(label, str) for label in labels)):
        raise FileError(f"It must be an array of strings, not {quoted(text.strip(), 30)}.")
    return tuple(labels)
