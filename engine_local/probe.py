"""The check at load: a runner's scores against a plain forward of the same model."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from logprobe.contract import Readout, Rows, Sampling, Task
from logprobe.contract.rows import Floats
from logprobe.engine_local.engine import Engine
from logprobe.engine_local.runner import Runner

Reference = Callable[[tuple[int, ...]], Floats]
"""From ids to the logprobs after each of them, [len(ids), vocab]."""

_NEW_TOKENS = 3
_FLOAT32_WORST_ROW = 1e-3
_ROUNDED_MEAN_ROW = 0.15
"""With fewer bits one row can be far off by rounding alone, as when another expert is chosen."""


class UnfitError(Exception):
    """A runner cannot give this model's numbers. The message completes "X cannot serve Y: "."""


def row_errors(runner: Runner, reference: Reference) -> Floats:
    """How far `runner` is from `reference`: for each row tried, the mean over its best tokens.

    The prompts branch, sit beside a stranger, continue from the cache and go on decoding, which
    are the things that a model with state outside its attention gets wrong.
    """
    engine = Engine(runner)
    readout = Readout(min(8, runner.vocab_size))
    # Low ids are common tokens in most vocabularies, so the rows are like those of real text.
    ids = np.random.default_rng(0).integers(3, min(runner.vocab_size, 2000), 40).tolist()
    rounds = [
        [(ids[:14], 0), (ids[:6] + ids[14:20], 0), (ids[20:29], 0)],
        [(ids[:14] + ids[29:36], _NEW_TOKENS)],
    ]
    errors = []
    for prompts in rounds:
        tasks = [
            Task(
                ids=prompt[: max(1, runner.context_length - new)],
                max_tokens=min(new, runner.context_length - 1),
                sampling=Sampling(temperature=0),
                logprobs=readout,
                prompt_logprobs=readout,
            )
            for prompt, new in prompts
        ]
        for task, output in zip(tasks, engine.run(tasks), strict=True):
            rows = Rows.join([r for r in (output.prompt_rows, output.rows) if r is not None and r])
            plain = reference((*task.ids, *output.ids))[: len(rows)]
            expected = np.take_along_axis(plain, rows.top_ids, axis=1)
            errors.append(np.abs(rows.top_logprobs - expected).mean(axis=1))
    return np.concatenate(errors)


def misfit(errors: Floats, *, exact: bool) -> float | None:
    """The error, if it is more than rounding explains. `exact` means float32 throughout."""
    error = float(errors.max(initial=0) if exact else errors.mean())
    return None if error <= (_FLOAT32_WORST_ROW if exact else _ROUNDED_MEAN_ROW) else error
