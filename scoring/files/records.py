"""A row of a file, and how a column is found by its name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rapidfuzz import fuzz, process

from logprobe.scoring.errors import quoted

TEXT = "text"
"""The column that is read where none is named."""

RAW_LINE = "raw_line"
"""The only field of a line that could not be read as JSON."""


@dataclass(frozen=True)
class Number:
    """A JSON number as it was written, which a float would round, shorten or overflow."""

    spelling: str


@dataclass(frozen=True)
class Record:
    """The `fields` that start on `line`. `problem` says why they cannot be trusted."""

    line: int
    fields: Mapping[str, Any]
    problem: str | None = None
    doubt: str | None = None
    """Why a row that is scored may not be what its writer meant."""


def matches(wanted: str, names: Iterable[str]) -> list[str]:
    """The names that are `wanted`: exactly or, failing that, but for case and spacing."""
    names = list(names)
    return [name for name in names if name == wanted] or [
        name for name in names if _folded(name[:200]) == _folded(wanted[:200])
    ]


def no_such_column(wanted: str, names: Iterable[str]) -> str:
    """A message that lists the `names` there are."""
    names = list(names)
    listed = ", ".join(quoted(name, 30) for name in names[:12]) + ", …" * (len(names) > 12)
    near = process.extractOne(wanted, names, scorer=fuzz.ratio, processor=_folded, score_cutoff=70)
    advice = f"Did you mean {quoted(near[0])}?" if near else "Choose one with --column."
    return f"It has no column {quoted(wanted)}, only {listed}. {advice}"


@lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_\-\u200b]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
