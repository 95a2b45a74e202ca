"""Where rows go, and in what format."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logprobe.adapters.extras import require
from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.resume import START_OVER
from logprobe.scoring.files.source import Source
from logprobe.scoring.files.writers import JsonLinesWriter, TableWriter

_TABLES = {".csv": ",", ".tsv": "\t"}
_LIBRARIES = {".xlsx": "openpyxl", ".parquet": "pyarrow"}


@dataclass(frozen=True)
class Destination:
    """With no `path`, JSON Lines go to standard output."""

    path: Path | None = None
    overwrite: bool = False
    delimiter: str | None = None
    decimal_comma: bool = False

    @property
    def suffix(self) -> str:
        return ".jsonl" if self.path is None else self.path.suffix.lower()

    @property
    def can_append(self) -> bool:
        """Whether the format can be written a row at a time, and be whole after each."""
        return self.suffix not in _LIBRARIES

    def check(self, source: Source) -> None:
        if self.suffix not in (".jsonl", ".ndjson", *_TABLES, *_LIBRARIES):
            raise FileError(
                "--output must end in .jsonl, .csv, .tsv, .xlsx or .parquet, "
                f"unlike {quoted(str(self.path))}."
            )
        if (self.delimiter or self.decimal_comma) and self.suffix not in _TABLES:
            raise FileError("--output-delimiter and --decimal-comma need a .csv or .tsv --output.")
        if self.suffix in _LIBRARIES:
            require("tables", _LIBRARIES[self.suffix])
        if self.path is not None:
            check_writable(self.path, "--output", source.path)

    def check_room(self, rows: int, columns: int, longest_text: int) -> None:
        """Refuses before the work what the format could not hold after it."""
        if self.suffix == ".xlsx":
            from logprobe.scoring.files.workbooks import check_fit

            check_fit("The output", rows + 1, columns, longest_text)

    def check_unused(self) -> None:
        if self.path and not self.overwrite and self.path.exists() and self.path.stat().st_size:
            raise FileError(f"{quoted(str(self.path), 200)} exists. {START_OVER}")

    def writer(self, columns: Sequence[str], source: Source) -> JsonLinesWriter | TableWriter:
        """For a format that `can_append`."""
        if self.suffix not in _TABLES:
            return JsonLinesWriter()
        # What came from a spreadsheet will go to one.
        marked = source.reader.from_spreadsheet
        delimiter = self.delimiter or _TABLES[self.suffix]
        return TableWriter(columns, delimiter, marked, self.decimal_comma)

    def write_all(
        self,
        columns: Sequence[str],
        rows: Callable[[], Iterable[Mapping[str, Any]]],
        source: Source,
    ) -> None:
        """Writes a file that appears whole or not at all. `rows` may be called twice."""
        draft = self.path and self.path.with_name(f"{self.path.name}.tmp")
        try:
            if draft and self.suffix == ".xlsx":
                from logprobe.scoring.files.workbooks import write_workbook

                write_workbook(draft, columns, rows())
            elif draft and self.suffix == ".parquet":
                from logprobe.scoring.files.parquet import write_parquet

                write_parquet(draft, columns, rows, source.reader)
            else:
                writer = self.writer(columns, source)
                with draft.open("wb") if draft else nullcontext(sys.stdout.buffer) as file:
                    file.write(writer.head())
                    file.writelines(map(writer.row, rows()))
                    file.flush()
            if draft and self.path:
                with draft.open("ab") as file:  # what it was made from is about to be deleted
                    os.fsync(file.fileno())
                draft.replace(self.path)
        finally:
            if draft:
                draft.unlink(missing_ok=True)


def check_writable(path: Path, flag: str, source: Path) -> None:
    if not path.parent.is_dir() or path.is_dir():
        name = quoted(str(path), 200)
        raise FileError(f"Cannot write {name}: it is a folder, or its folder does not exist.")
    if path.exists() and source.exists() and path.samefile(source):
        raise FileError(f"{flag} is the input file, which would be lost.")
