"""Every route's way to a backend: within the limit on a reply's size, and counted."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, cast

from logprobe.contract import Backend, Event, Finished, Job, Started
from logprobe.openai_layer.middleware.limits import Allowance, check_entries, entries_in
from logprobe.openai_layer.middleware.metrics import Metrics, ModelMeter
from logprobe.openai_layer.settings import Settings


def supervise(
    backends: Mapping[str, Backend], settings: Settings, metrics: Metrics
) -> dict[str, Backend]:
    """Names that shared a backend still do, and it is counted under the first of them."""
    wrapped: dict[int, _Supervised] = {}
    for name, backend in backends.items():
        if id(backend) not in wrapped:
            wrapped[id(backend)] = _Supervised(backend, settings, metrics.watch(name, backend))
    return {name: cast(Backend, wrapped[id(backend)]) for name, backend in backends.items()}


class _Supervised:
    """Not a subclass of `Backend`, whose defaults would hide the backend's own methods."""

    def __init__(self, backend: Backend, settings: Settings, meter: ModelMeter) -> None:
        self._backend = backend
        self._settings = settings
        self._meter = meter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def with_adapter(self, folder: Path) -> _Supervised:
        """Counted with its base, since a client chooses its name."""
        return _Supervised(self._backend.with_adapter(folder), self._settings, self._meter)

    def with_weights(self, folder: Path) -> _Supervised:
        return _Supervised(self._backend.with_weights(folder), self._settings, self._meter)

    async def run(self, jobs: Sequence[Job]) -> AsyncGenerator[Event, None]:
        began: float | None = time.perf_counter()
        await check_entries(jobs, self._backend, self._settings)
        allowance = Allowance(self._settings)
        async with aclosing(self._backend.run(jobs)) as events:
            async for event in events:
                if began is not None:
                    self._meter.first_output.observe(time.perf_counter() - began)
                    began = None
                if isinstance(event, Finished):
                    self._meter.count(event)
                elif event.rows is not None:
                    param = "prompt_logprobs" if isinstance(event, Started) else "logprobs"
                    allowance.spend(entries_in(event.rows), param)
                yield event
