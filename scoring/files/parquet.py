"""Reads and writes Parquet files, a batch of rows at a time. Needs pyarrow."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from logprobe.contract.errors import first_sentence
from logprobe.scoring.errors import FileError, quoted
from logprobe.scoring.files.records import Number, Record
from logprobe.scoring.files.writers import cell_text

_BATCH_ROWS = 4096
_TYPES = (  # a column gets the first type that holds all its values
    ({bool}, pa.bool_()),
    ({int}, pa.int64()),
    ({int, float, Number}, pa.float64()),
    ({date}, pa.date32()),
    ({date, datetime}, pa.timestamp("us")),
    ({time}, pa.time64("us")),
    ({timedelta}, pa.duration("us")),
)


@dataclass(frozen=True)
class ParquetFile:
    path: Path
    schema: Any
    notes = ()
    from_spreadsheet = False

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.schema.names)

    @property
    def settings(self) -> dict[str, Any]:
        return {"format": ["parquet"]}

    def records(self) -> Generator[Record, None, None]:
        with _opened(self.path) as file:
            rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if any(value is not None for value in row.values()):
                    yield Record(number, row)


def open_parquet(path: Path) -> ParquetFile:
    with _opened(path) as file:
        schema = file.schema_arrow
    if repeated := [name for name in schema.names if schema.names.count(name) > 1]:
        raise FileError(f"It has several columns named {quoted(repeated[0])}: rename all but one.")
    return ParquetFile(path, schema)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:
        try:
            yield parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise FileError(f"It is a damaged Parquet file: {first_sentence(error)}") from error


def write_parquet(
    path: Path,
    columns: Sequence[str],
    rows: Callable[[], Iterable[Mapping[str, Any]]],
    source: object,
) -> None:
    """Columns of a Parquet `source` keep their types. Others get the type of their values."""
    known = source.schema if isinstance(source, ParquetFile) else pa.schema([])
    found: dict[str, set[type]] = {name: set() for name in columns if name not in known.names}
    for row in rows():
        for name, kinds in found.items():
            if (value := row.get(name)) is not None:
                kinds.add(str if type(value) is int and abs(value) >= 2**63 else type(value))
    fields = [
        (name, _type(found[name])) if name in found else known.field(name) for name in columns
    ]
    schema, rest = pa.schema(fields, known.metadata), iter(rows())
    with parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(rest, _BATCH_ROWS)):
            values = {name: [row.get(name) for row in batch] for name in columns}
            for name in found:
                values[name] = _converted(values[name], schema.field(name).type)
            writer.write_table(pa.Table.from_pydict(values, schema))


def _type(kinds: set[type]) -> Any:
    return next((arrow for holds, arrow in _TYPES if kinds and kinds <= holds), pa.string())


def _converted(values: list[Any], kind: Any) -> list[Any]:
    if kind == pa.string():  # a bad row may hold half a character
        return [v if v is None else cell_text(v).encode(errors="backslashreplace") for v in values]
    if kind == pa.float64():
        return [v if v is None else float(getattr(v, "spelling", v)) for v in values]
    if kind == pa.timestamp("us"):
        return [datetime.combine(v, time.min) if type(v) is date else v for v in values]
    return values
