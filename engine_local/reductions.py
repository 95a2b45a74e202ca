"""From rows over the whole vocabulary to the few numbers that are reported."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from logprobe.contract import ZERO_PROBABILITY, ModelError, Readout, Rows
from logprobe.contract.rows import Floats, Ints
from logprobe.engine_local.arrays import Array, Arrays


def normalize(arrays: Arrays, logits: Array) -> Array:
    """Logits to logprobs, [n, vocab]. NaN logits raise."""
    logprobs = arrays.log_softmax(logits)
    if np.isnan(arrays.get(logprobs[:, 0])[0]).any():
        raise ModelError("The model gave logits that are NaN or infinite.")
    return logprobs


def temper(arrays: Arrays, rows: Array, temperatures: Sequence[float]) -> Array:
    """Logits, [n, vocab], to the logprobs at each row's temperature, where 0 counts as 1."""
    if all(temperature in (0, 1) for temperature in temperatures):
        return normalize(arrays, rows)
    divisors = np.array([max(temperature or 1, 1e-30) for temperature in temperatures], np.float32)
    # Shifting first keeps the best token at 0, however small the temperature is.
    shifted = rows - arrays.xp.amax(rows, axis=-1, keepdims=True)
    with np.errstate(over="ignore"):
        return normalize(arrays, shifted / arrays.put(divisors)[:, None])


def top(arrays: Arrays, rows: Array, k: int) -> tuple[Ints, Floats]:
    """The ids and values, each [n, k], of each row's k best: best first, ties by lower id."""
    count = len(rows)
    if k == 0:
        return np.empty((count, 0), np.int64), np.empty((count, 0), np.float32)
    ids, values = arrays.get(*arrays.best(rows, k))
    return ids, _floor(values)


def pick(arrays: Arrays, rows: Array, which: Ints, ids: Ints, best: Ints) -> tuple[Floats, Ints]:
    """The value and rank of `ids[i]` in `rows[which[i]]`.

    `best` is `top`'s ids for `rows`; a token among them needs no counting.
    """
    values = _floor(arrays.get(rows[arrays.put(which), arrays.put(ids)])[0])
    ranks = np.zeros(len(ids), np.int64)
    found, places = np.nonzero(best[which] == ids[:, None])
    ranks[found] = places + 1
    if len(rest := np.flatnonzero(ranks == 0)):
        ranks[rest] = arrays.get(
            arrays.ranks(rows, arrays.put(which[rest]), arrays.put(ids[rest]))
        )[0]
    return values, ranks


def read(arrays: Arrays, rows: Array, ids: Ints, readout: Readout) -> Rows:
    """Reports `rows`, [n, vocab], whose actual tokens are `ids`."""
    count = len(ids)
    if readout.logprobs_mode != "raw_logprobs":
        # Values below the floor are reported as equal, so they must also rank as equal.
        rows = arrays.xp.clip(rows, ZERO_PROBABILITY, None)
    named = np.unique(np.array(readout.logprob_token_ids, np.int64))
    top_ids, top_values = top(arrays, rows, 0 if len(named) else readout.k)
    values, ranks = pick(arrays, rows, np.arange(count), ids, top_ids)
    if not len(named):
        return Rows(ids, values, ranks, top_ids, top_values, first_ranks(count, readout.k))
    which = np.repeat(np.arange(count), len(named))
    named_values, named_ranks = (
        column.reshape(count, -1)
        for column in pick(arrays, rows, which, np.tile(named, count), top_ids)
    )
    order = np.argsort(named_ranks, axis=1)
    return Rows(
        ids,
        values,
        ranks,
        named[order],
        np.take_along_axis(named_values, order, axis=1).astype(np.float32),
        np.take_along_axis(named_ranks, order, axis=1).astype(np.int64),
    )


def first_ranks(count: int, k: int) -> Ints:
    """The ranks of a top-k list, [count, k]."""
    return np.broadcast_to(np.arange(1, k + 1), (count, k))


def _floor(values: Floats) -> Floats:
    return np.maximum(values, np.float32(ZERO_PROBABILITY))
