"""Scores the rows of a file into another."""

from __future__ import annotations

import hashlib
import itertools
import json
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from logprobe.contract import LogprobeError
from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.records import Record
from logprobe.scoring.files.resume import Progress, Sink, open_output, saved_progress
from logprobe.scoring.files.source import Source
from logprobe.scoring.files.writers import JsonLinesWriter, TableWriter, output_delimiter
from logprobe.scoring.measures import Measure, Result, Row

_ERROR = "error"
_SAME_NUMBERS = (
    "cache_gb",
    "device",
    "gpu_layers",
    "threads",
    "upstream_key_env",
    "upstream_timeout",
)
"""Options that may change between a run and its resumption."""

_Measured = tuple[Record, Result | LogprobeError]
Measurer = Callable[[Measure, Iterable[tuple[Record, Row]]], Generator[_Measured, None, None]]
"""`measure_rows` or `measure_on_ray`, with its model."""

OnRow = Callable[[Progress, str | None], None]
"""Told of each row that is written and, if it is a bad one, why."""


@dataclass(frozen=True, kw_only=True)
class FileRun:
    """One `logprobe score`. With no `output`, JSON Lines go to standard output."""

    source: Source
    measure: Measure
    model: str
    options: Mapping[str, Any]
    output: Path | None = None
    overwrite: bool = False
    limit: int | None = None

    @property
    def rows(self) -> int:
        return min(self.source.rows, self.limit or self.source.rows)

    @property
    def names(self) -> dict[str, str]:
        """What each result is called in the output, where it must not replace an input's field."""
        names = {}
        for name in (*self.measure.outputs, _ERROR):
            names[name] = name
            while names[name] in self.source.columns:
                names[name] = f"logprobe_{names[name]}"
        return names

    def check(self) -> Progress:
        """Where the run will start. Raises all that can be known before a model is loaded."""
        if self.output is None:
            return Progress()
        output_delimiter(self.output)
        if self.output.exists() and self.output.samefile(self.source.path):
            raise FileError("--output is the input file, which would be lost.")
        return saved_progress(self.output, self._job(), overwrite=self.overwrite)

    def run(self, measurer: Measurer, on_row: OnRow) -> Progress:
        try:
            start = self.check().rows
            records = itertools.islice(self.source.records(), start, self.rows)
            # A broken record goes through as an empty row, which fails at once and keeps its place.
            rows = ((record, {} if record.problem else record.fields) for record in records)
            with closing(measurer(self.measure, rows)) as results:
                # The output is left alone until the model has shown that it works.
                first = list(itertools.islice(results, 1))
                with self._open() as sink:
                    if sink.progress.rows != start:
                        raise FileError("Another run has written to the output meanwhile.")
                    for problem in self._write_rows(itertools.chain(first, results), sink):
                        on_row(sink.progress, problem)
                    return sink.progress
        except BrokenPipeError:
            raise
        except OSError as error:
            where = quoted(str(error.filename or self.output or "the output"), 200)
            raise FileError(f"Cannot go on with {where}: {error.strerror}.") from error

    def _write_rows(self, results: Iterable[_Measured], sink: Sink) -> Iterator[str | None]:
        writer, names = self._writer(), self.names
        if not sink.progress.size:
            sink.write(writer.head(), rows=0)
        for record, result in results:
            problem = None
            if isinstance(result, LogprobeError):
                where = f"Row {sink.progress.rows + 1} (line {record.line})"
                problem = f"{where}: {record.problem or result.message}"
                result = dict.fromkeys(self.measure.outputs) | {_ERROR: problem}
            added = {names[name]: value for name, value in result.items()}
            sink.write(writer.row({**record.fields, **added}), bad_rows=problem is not None)
            yield problem
        if sink.progress.rows != self.rows:
            raise FileError("The input file changed while it was being scored.")

    def _open(self) -> AbstractContextManager[Sink]:
        if self.output is None:
            return nullcontext(Sink(sys.stdout.buffer))
        return open_output(self.output, self._job(), overwrite=self.overwrite)

    def _writer(self) -> JsonLinesWriter | TableWriter:
        if (delimiter := output_delimiter(self.output)) is None:
            return JsonLinesWriter()
        columns = (*self.source.columns, *self.names.values())
        # An input that is not plain UTF-8 came from a spreadsheet, and the output will go to one.
        return TableWriter(columns, delimiter, marked=self.source.encoding != "utf-8")

    def _job(self) -> dict[str, Any]:
        """Part of the resume file's format: a change here needs a new version of it."""
        source = self.source
        options = {key: value for key, value in self.options.items() if key not in _SAME_NUMBERS}
        layout = source.layout and [source.layout.delimiter, source.layout.skip]
        return {
            "input": source.digest,
            "format": [source.format, source.encoding, layout],
            "limit": self.limit,
            # As digests, since a URL or an option may hold a password.
            "model": _digest(self.model),
            "set of model options": _digest(options),
            **asdict(self.measure),
        }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
