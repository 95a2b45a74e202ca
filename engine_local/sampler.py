"""Choosing the next token, for many streams at once.

The steps, in order: repetition penalty (over prompt and reply), frequency and presence penalties
(over the reply), logit bias, the ban on ending before `min_tokens`, the grammar, temperature,
top-k, top-p, min-p, the draw. Nothing is read back from the device for a single stream.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from logprobe.contract import Sampling, Task
from logprobe.contract.rows import Ints
from logprobe.engine_local.arrays import Array, Arrays
from logprobe.engine_local.noise import draw_keys, scramble
from logprobe.engine_local.reductions import normalize, temper
from logprobe.engine_local.stream import Stream


def takes_best(task: Task, generated: int) -> bool:
    """Whether the next token is simply the model's likeliest."""
    sampling = task.sampling
    return (
        sampling.temperature == 0
        and sampling.repetition_penalty == 1
        and not (sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias)
        and generated >= sampling.min_tokens
        and task.grammar is None
    )


def distributions(arrays: Arrays, logits: Array, streams: Sequence[Stream]) -> Array:
    """The logprobs to draw from, [streams, vocab], given their logits, which it overwrites."""
    for index, stream in enumerate(streams):
        _adjust(arrays, logits[index], stream.task, stream.ids)
    settings = [stream.task.sampling for stream in streams]
    rows = temper(arrays, logits, [sampling.temperature for sampling in settings])
    greedy = np.array([sampling.temperature == 0 for sampling in settings])
    cut = np.array([bool(s.top_k or s.top_p < 1 or s.min_p) for s in settings]) & ~greedy
    if greedy.any():
        which = arrays.put(np.flatnonzero(greedy))
        # The best logprob and not the best logit, so that a tie is broken as the top list has it.
        best = arrays.xp.argmax(rows[which], axis=1)
        rows[which] = -math.inf
        rows[which, best] = 0.0
    if cut.any():
        which = arrays.put(places := np.flatnonzero(cut))
        rows[which] = _truncate(arrays, rows[which], [settings[place] for place in places])
    return rows


def draw(arrays: Arrays, logprobs: Array, streams: Sequence[Stream]) -> Ints:
    """One token from each row of `logprobs`, [streams, vocab].

    The noise depends on the seed and the position alone, so neither a batch nor a repeated step
    moves it. With Gumbel noise, rounding can change the token only at a near-tie.
    """
    seeds = scramble(np.array([stream.seed % 2**64 for stream in streams], np.uint64))
    keys = draw_keys(seeds, np.array([stream.generated for stream in streams]))
    warm = np.array([stream.task.sampling.temperature > 0 for stream in streams], np.float32)
    return arrays.get(arrays.draw(logprobs, *map(arrays.put, (np.arange(len(keys)), warm, keys))))[
        0
    ]


def _adjust(arrays: Arrays, row: Array, task: Task, ids: Ints) -> None:
    sampling, xp = task.sampling, arrays.xp
    reply = ids[len(task.ids) :]
    if sampling.repetition_penalty != 1:
        penalty = min(max(sampling.repetition_penalty, 1e-20), 1e20)  # stays finite in float32
        seen = arrays.put(np.unique(ids))
        row[seen] = xp.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if (sampling.frequency_penalty or sampling.presence_penalty) and len(reply):
        tokens, counts = np.unique(reply, return_counts=True)
        cost = counts * sampling.frequency_penalty + sampling.presence_penalty
        row[arrays.put(tokens)] -= arrays.put(cost.astype(np.float32))
    if sampling.logit_bias:
        biased = arrays.put(np.fromiter(sampling.logit_bias, np.int64))
        row[biased] += arrays.put(np.fromiter(sampling.logit_bias.values(), np.float32))
    if len(reply) < sampling.min_tokens and task.end_ids:
        row[arrays.put(np.fromiter(task.end_ids, np.int64))] -= math.inf
    if task.grammar is not None:
        row += arrays.put(np.where(task.grammar.allowed(reply), np.float32(0), np.float32(-np.inf)))


def _truncate(arrays: Arrays, rows: Array, settings: Sequence[Sampling]) -> Array:
    """Keeps every token as likely as the last one that top-k, top-p and min-p all allow."""
    xp, size = arrays.xp, rows.shape[1]
    counts = np.array([min(sampling.top_k or size, size) for sampling in settings])
    shares = np.array([s.top_p if s.top_p < 1 else math.inf for s in settings])
    gaps = np.array([math.log(s.min_p) if s.min_p else -math.inf for s in settings], np.float32)
    each, last = arrays.put(np.arange(len(rows))), arrays.put(counts - 1)
    best = arrays.descending(rows)[:, : counts.max()]
    mass = xp.cumsum(xp.exp(best), axis=1, dtype=xp.float64)
    last = xp.minimum(last, (mass < (arrays.put(shares) * mass[each, last])[:, None]).sum(axis=1))
    least = xp.maximum(best[each, last], best[:, 0] + arrays.put(gaps))
    return normalize(arrays, xp.where(rows >= least[:, None], rows, -math.inf))
