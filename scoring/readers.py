"""Lines in, records out, for each format. A broken row costs no other row."""

from __future__ import annotations

import csv
import itertools
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from logprobe.scoring.records import TEXT, Record
from logprobe.scoring.table_layout import NO_DELIMITER, Layout, trimmed

_LONGEST_CELL = 1 << 24
"""Room for a book, and a bound on what a quote that is never closed can make us hold."""

csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))


def read_text(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Record(number, {TEXT: line.removesuffix("\n")})


def read_json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line, object_pairs_hook=_distinct_keys, strict=False)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            yield Record(number, {}, f"It is not valid JSON: {where}.")
        except (ValueError, RecursionError) as error:
            yield Record(number, {}, f"Its JSON cannot be read: {error}.")
        else:
            if isinstance(value, dict | str):
                yield Record(number, value if isinstance(value, dict) else {TEXT: value})
            else:
                yield Record(number, {}, "It is neither a JSON object nor a string.")


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has one key twice")
    return fields


def read_table(lines: Iterable[str], layout: Layout) -> Iterator[Record]:
    feed = _Feed(itertools.islice(lines, layout.skip, None))
    reader = csv.reader(
        feed, delimiter=layout.delimiter, strict=True, skipinitialspace=layout.padded
    )
    number = layout.skip + 1
    while True:
        feed.taken.clear()
        cells: list[str] | None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        if cells is None or _swallowed_rows(feed.taken, layout):
            feed.keep_first_only()
            cells = _unquoted_cells(feed.taken[0], layout)
        if cells is None:
            problem = 'It has a stray quote. Within quotes, a quote is written twice: "".'
            yield Record(number, {}, problem)
        elif (used := trimmed(cells)) and not _repeats_header(used, layout):
            yield _record(number, cells, layout)
        number += len(feed.taken)


class _Feed:
    """Lines for `csv.reader`, which can be put back when they prove not to be one row."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.taken: list[str] = []
        self._lines = lines
        self._again: deque[str] = deque()

    def __iter__(self) -> _Feed:
        return self

    def __next__(self) -> str:
        self.taken.append(self._again.popleft() if self._again else next(self._lines))
        return self.taken[-1]

    def keep_first_only(self) -> None:
        self._again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _swallowed_rows(lines: Sequence[str], layout: Layout) -> bool:
    """Whether two stray quotes made one row of lines that are each a whole row of a TSV file."""
    tabs = len(layout.columns) - 1
    whole = all(line.count("\t") == tabs for line in lines)
    return layout.delimiter == "\t" and len(lines) > 1 and tabs > 0 and whole


def _unquoted_cells(line: str, layout: Layout) -> list[str] | None:
    """TSV files and single columns are often written with no quoting, so a quote is text."""
    if layout.delimiter not in ("\t", NO_DELIMITER):
        return None
    cells = line.removesuffix("\n").split(layout.delimiter)
    return cells if len(cells) == len(layout.columns) else None


def _repeats_header(cells: Sequence[str], layout: Layout) -> bool:
    """As where exports were joined. In a single column, the name could be a text."""
    return len(cells) > 1 and tuple(cell.strip() for cell in cells) == layout.header


def _record(line: int, cells: Sequence[str], layout: Layout) -> Record:
    if layout.padded:
        cells = [cell.strip() for cell in cells]
    width, used = len(layout.columns), len(trimmed(cells))
    fields = dict(itertools.zip_longest(layout.columns, cells[:width], fillvalue=""))
    if used <= width:
        return Record(line, fields)
    fields[layout.columns[-1]] = layout.delimiter.join(cells[width - 1 : used])
    return Record(
        line,
        fields,
        f"It has {used} cells where the table has {width}. "
        f"A text that holds {layout.delimiter!r} needs quotes around it.",
    )
