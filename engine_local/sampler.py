"""Choosing the next token.

The steps, in order: repetition penalty (over prompt and reply), frequency and presence penalties
(over the reply), logit bias, the ban on ending before `min_tokens`, temperature, top-k, top-p,
min-p, the draw.
"""

from __future__ import annotations

import math

import numpy as np

from logprobe.contract import Sampling, Task
from logprobe.contract.rows import Ints
from logprobe.engine_local.arrays import Array, Arrays
from logprobe.engine_local.reductions import normalize, temper


def takes_best(task: Task, generated: int) -> bool:
    """Whether the next token is simply the model's likeliest."""
    sampling = task.sampling
    return (
        sampling.temperature == 0
        and sampling.repetition_penalty == 1
        and not (sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias)
        and generated >= sampling.min_tokens
    )


def distribution(arrays: Arrays, logits: Array, task: Task, ids: Ints) -> Array:
    """The logprobs to draw from, [vocab], given the logits that follow `ids`."""
    row = _adjust(arrays, logits, task, ids)
    if task.sampling.temperature == 0:
        # The best logprob and not the best logit, so that a tie is broken as the top list has it.
        best = arrays.xp.argmax(normalize(arrays, row[None])[0])
        row[:] = -math.inf
        row[best] = 0.0
        return row
    row = temper(arrays, row[None], task.sampling.temperature)[0]
    return _truncate(arrays, row, task.sampling)


def draw(arrays: Arrays, logprobs: Array, seed: int, position: int) -> int:
    """One token from `logprobs`, [vocab].

    The noise depends on the seed and the position alone, so neither a batch nor a repeated step
    moves it. With Gumbel noise, rounding can change the token only at a near-tie.
    """
    noise = arrays.gumbel((seed % 2**64, position), len(logprobs))
    return int(arrays.xp.argmax(logprobs + noise))


def _adjust(arrays: Arrays, logits: Array, task: Task, ids: Ints) -> Array:
    sampling, xp = task.sampling, arrays.xp
    row = arrays.copy(logits)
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
        row[arrays.put(np.fromiter(task.end_ids, np.int64))] = -math.inf
    return row


def _truncate(arrays: Arrays, row: Array, sampling: Sampling) -> Array:
    """Keeps every token as likely as the last one that top-k, top-p and min-p all allow."""
    xp = arrays.xp
    if not (sampling.top_k or sampling.top_p < 1 or sampling.min_p):
        return row
    best = arrays.descending(row)[: sampling.top_k or None]
    if sampling.top_p < 1:
        mass = xp.cumsum(xp.exp(best), axis=0, dtype=xp.float64)
        best = best[: 1 + int((mass < sampling.top_p * mass[-1]).sum())]
    least = best[-1]
    if sampling.min_p:
        least = xp.maximum(least, best[0] + math.log(sampling.min_p))
    return normalize(arrays, xp.where(row >= least, row, -math.inf)[None])[0]
