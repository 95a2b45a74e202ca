"""An upstream's scores for one position, and the checks on their way into `Rows`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from logprobe.adapters.remote.failures import nonsense
from logprobe.contract import ZERO_PROBABILITY, Readout, Rows

_ROUNDING = 1e-3
_MOST_MASS = 1.05
"""Logprobs that were rounded to 16 bits can add up to a little more than everything."""


@dataclass(frozen=True)
class Row:
    """`top` holds the likeliest tokens, with none left out, and `others` any further values.

    `token` is in one of the two. Where it is in both, `top` counts.
    """

    token: int
    top: Mapping[int, Any]
    others: Mapping[int, Any] = field(default_factory=dict)
    rank: int = 0


def by_id(pairs: Iterable[Sequence[Any]] | None) -> dict[int, Any]:
    """From lists that start with a value and an id, as SGLang and LMDeploy write them."""
    return {pair[1]: pair[0] for pair in pairs or ()}


def check_ids(ids: Iterable[object], size: int) -> None:
    if not all(type(token) is int and 0 <= token < size for token in ids):
        raise nonsense("a token that the tokenizer does not have")


def check_values(values: Iterable[object]) -> None:
    if not all(type(value) in (int, float) and value <= _ROUNDING for value in values):  # type: ignore[operator]
        raise nonsense("a score that is no log-probability")


def to_rows(rows: Sequence[Row], readout: Readout, size: int) -> Rows:
    """Sorts, cuts and ranks. `size` bounds the ids."""
    width = len(readout.logprob_token_ids) or readout.k
    ids = np.empty((len(rows), 1 + width), np.int64)
    ranks, values = np.empty_like(ids), np.empty(ids.shape)
    for place, row in enumerate(rows):
        ids[place], values[place], ranks[place] = zip(*_cells(row, readout, size), strict=True)
    if (np.exp(values[:, 1:]).sum(axis=1) > _MOST_MASS).any():
        raise nonsense("probabilities that add up to more than 1")
    floats = values.clip(ZERO_PROBABILITY, 0).astype(np.float32)
    return Rows(ids[:, 0], floats[:, 0], ranks[:, 0], ids[:, 1:], floats[:, 1:], ranks[:, 1:])


def _cells(row: Row, readout: Readout, size: int) -> list[tuple[int, float, int]]:
    """The id, value and rank of the actual token, and then of each alternative."""
    known = {**row.others, **row.top}
    check_ids([row.token, *known], size)
    check_values(known.values())
    named = readout.logprob_token_ids
    if any(token not in known for token in (row.token, *named)):
        raise nonsense("a token without its score")
    if not named and len(row.top) < readout.k:
        raise nonsense("fewer alternatives than were asked for")

    def best_first(tokens: Iterable[int]) -> list[int]:
        return sorted(tokens, key=lambda token: (-known[token], token))

    # A token that was scored apart may, by rounding, beat one that was listed.
    order = best_first(known)[: len(row.top)]
    ranks = {row.token: row.rank} | {token: rank for rank, token in enumerate(order, 1)}
    shown = best_first(named) if named else order[: readout.k]
    return [(token, known[token], ranks.get(token, 0)) for token in (row.token, *shown)]
