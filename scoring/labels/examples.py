"""Solved rows from a file, to show the model before each row that it labels."""

from __future__ import annotations

from pathlib import Path

from logprobe.scoring.errors import FileError
from logprobe.scoring.files.records import Hints, value_in
from logprobe.scoring.files.source import blaming, open_source
from logprobe.scoring.labels.classification import Classification
from logprobe.scoring.labels.lists import label_column

_MOST = 2000


def with_examples_from(path: Path, measure: Classification, gold: str | None) -> Classification:
    """The file has the columns that `measure` reads, and `gold` or another column of labels."""
    with open_source(path, measure.inputs, Hints()) as source, blaming(path):
        others = [name for name in source.columns if name not in measure.inputs]
        if (column := label_column(others, gold)) is None:
            raise FileError(
                "Head the column of the examples' labels 'label', or name it in --gold."
            )
        if source.rows > _MOST:
            raise FileError(f"Every row is put in every prompt, so it may have {_MOST:,} at most.")
        records = list(source.records())
        if bad := next((record for record in records if record.problem), None):
            raise FileError(f"Line {bad.line}: {bad.problem}")
    return measure.with_examples((r.fields, value_in(r.fields, column)) for r in records)
