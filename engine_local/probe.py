"""The check at load: a runner's scores against a plain forward of the same model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from logprobe.contract import Readout, Rows, Sampling, Task
from logprobe.contract.rows import Floats
from logprobe.engine_local.engine import Engine
from logprobe.engine_local.runner import Runner

Reference = Callable[[tuple[int, ...]], Floats]
"""From ids to the logprobs after each of them, [len(ids), vocab]."""

_NEW_TOKENS = 4
_LAST_ROWS = 6
"""Of each prompt: those past its branching point."""
_FLOAT32_WORST_ROW = 1e-3
_ROUNDED_MEAN_ROW = 0.15
"""With fewer bits one row can be far off by rounding alone, as when another expert is chosen."""
_ROUNDED_MEAN_OF_A_KIND = 0.45
"""A fault may show in one kind of row alone. These are few, so their mean is noisier."""


class UnfitError(Exception):
    """A runner cannot give this model's numbers. The message completes "X cannot serve Y: "."""


def row_errors(runner: Runner, reference: Reference) -> list[Floats]:
    """How far `runner` is from `reference`: for all rows, and then for each kind of row.

    A row's error is the mean over its best tokens. The prompts branch, sit beside a stranger,
    continue from the cache and go on decoding side by side, which are the things that a model
    with state outside its attention gets wrong.
    """
    engine = Engine(runner)
    readout = Readout(min(8, runner.vocab_size))
    # Low ids are common tokens in most vocabularies, so the rows are like those of real text.
    ids = np.random.default_rng(0).integers(3, min(runner.vocab_size, 2000), 40).tolist()
    rounds = [
        [(ids[:14], 0), (ids[:6] + ids[14:20], 0), (ids[20:29], 0)],
        [(ids[:14] + ids[29:36], _NEW_TOKENS), (ids[36:], _NEW_TOKENS)],
    ]
    all_rows, scored, decoded = [], [], []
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
            errors = np.abs(rows.top_logprobs - expected).mean(axis=1)
            scored.append(errors[: len(task.ids)][-_LAST_ROWS:])
            decoded.append(errors[len(task.ids) :])
            all_rows.append(errors)
    return [np.concatenate(all_rows), np.concatenate(decoded), *scored]


def misfit(errors: Sequence[Floats], *, exact: bool) -> float | None:
    """The error, if it is more than rounding explains. `exact` means float32 throughout."""
    rows, *kinds = errors
    found = [(rows.max(initial=0), _FLOAT32_WORST_ROW)]
    if not exact:
        found = [(rows.mean(), _ROUNDED_MEAN_ROW)]
        found += [(kind.mean(), _ROUNDED_MEAN_OF_A_KIND) for kind in kinds if len(kind)]
    return next((float(error) for error, most in found if not error <= most), None)


def require_close(errors: Sequence[Floats], *, exact: bool) -> None:
    """Raises `UnfitError` if rounding cannot explain `errors`. `exact` means float32 throughout."""
    if (error := misfit(errors, exact=exact)) is not None:
        raise UnfitError(f"its scores were off by {error:.2g}")
