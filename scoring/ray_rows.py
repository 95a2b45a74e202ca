"""`measure_rows` on Ray Data. Import this inside `replicas.cluster.cluster`."""

from __future__ import annotations

import logging
import pickle
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import ray.data
from anyio.from_thread import start_blocking_portal
from ray.exceptions import RayError

from logprobe.adapters.replicas.cluster import Failure
from logprobe.contract import Backend, LogprobeError, ModelError
from logprobe.contract.errors import first_sentence
from logprobe.scoring.measures import Measure, Result, Row, measure_rows

T = TypeVar("T")

# A block takes a replica seconds: long beside Ray's cost, and short enough to share out evenly.
_BLOCK_ROWS = 128
_BLOCK_CHARACTERS = 64_000
_RESTARTS = 2
"""Ray's default has no end, which a row that kills its process would never reach."""


def measure_on_ray(
    load: Callable[[], Backend],
    replicas: int,
    share: Mapping[str, float],
    measure: Measure,
    rows: Iterable[tuple[T, Row]],
) -> Generator[tuple[T, Result | LogprobeError], None, None]:
    """Gives what `measure_rows` would, from `replicas` processes that each call `load`."""
    # As pickles, since Arrow would give each column one type, and change the user's values.
    blocks = [{"block": pickle.dumps(block)} for block in _blocks(measure, rows)]
    if not blocks:
        return
    logging.getLogger("ray.data").handlers = [logging.NullHandler()]
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # restarts have no other
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    dataset = ray.data.from_items(blocks, override_num_blocks=len(blocks)).map(
        _Worker,
        fn_constructor_args=(load, measure),
        compute=ray.data.ActorPoolStrategy(size=min(replicas, len(blocks))),
        num_cpus=share["num_cpus"],
        num_gpus=share["num_gpus"],
        max_restarts=_RESTARTS,
        max_task_retries=_RESTARTS,
    )
    del blocks
    try:
        for batch in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for block in cast(Any, batch)["block"].to_pylist():
                results, failure = pickle.loads(block)
                for key, result in results:
                    yield key, result.error() if isinstance(result, Failure) else result
                if failure is not None:
                    raise failure.error()
    except RayError as error:
        reason = first_sentence(getattr(error, "cause", None) or error)
        raise ModelError(f"A replica failed, and the run cannot go on: {reason}") from error


def _blocks(measure: Measure, rows: Iterable[tuple[T, Row]]) -> Iterator[list[tuple[T, Row]]]:
    block, weight = [], 0
    for key, row in rows:
        block.append((key, row))
        weight += measure.weight(row)
        if len(block) == _BLOCK_ROWS or weight >= _BLOCK_CHARACTERS:
            yield block
            block, weight = [], 0
    if block:
        yield block


class _Worker:
    """Answers a block with its results, and with the failure that cut them short, if any."""

    def __init__(self, load: Callable[[], Backend], measure: Measure) -> None:
        self._load, self._measure = load, measure
        self._loop = start_blocking_portal()
        self._portal = self._loop.__enter__()  # for as long as the process lives
        self._backend: Backend | None = None

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        results, failure = [], None
        try:
            self._backend = self._backend or self._load()
            rows = pickle.loads(item["block"])
            for key, result in measure_rows(self._portal, self._backend, self._measure, rows):
                results.append(
                    (key, Failure.of(result) if isinstance(result, LogprobeError) else result)
                )
        except LogprobeError as error:
            failure = Failure.of(error)
        return {"block": pickle.dumps((results, failure))}
