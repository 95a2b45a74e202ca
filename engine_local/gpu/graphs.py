"""Small steps as CUDA graphs: launching their kernels one by one takes longer than running them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logprobe.engine_local.gpu.plan import Layout, Plan, cut_tiles
from logprobe.engine_local.packing import Packed

BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
TILE_SIZE = 16
_MOST_PATH_SLOTS = 2**21


class Graphs:
    """One graph for each bucket of token counts. All read their plan from the same buffer."""

    def __init__(
        self, forward: Callable[[Plan], Tensor], group: int, spare_slot: int, device: torch.device
    ) -> None:
        self._group, self._spare_slot = group, spare_slot
        self._layouts = [Layout(n, n * -(-group // TILE_SIZE), TILE_SIZE) for n in BUCKETS]
        size = self._layouts[-1].paths_start + _MOST_PATH_SLOTS
        self._buffer = torch.zeros(size, dtype=torch.long, device=device)
        pool, stream = None, None
        if device.type == "cuda":  # torch's own capture stream stays on the first device it saw
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._replays: dict[Layout, Callable[[], Tensor]] = {}
        for layout in reversed(self._layouts):  # so that the small ones reuse the memory
            run = partial(forward, layout.read(self._buffer))
            self._replays[layout] = run if pool is None else _capture(run, pool, stream)

    def run(self, batch: Packed) -> Tensor | None:
        """The forward's result, good until the next call; None if the batch fits no graph."""
        layout = next((one for one in self._layouts if one.tokens >= len(batch.ids)), None)
        if layout is None or len(batch.paths) > _MOST_PATH_SLOTS:
            return None
        flat = layout.write(batch, cut_tiles(batch, self._group, TILE_SIZE), self._spare_slot)
        self._buffer[: len(flat)].copy_(torch.from_numpy(flat), non_blocking=True)
        return self._replays[layout]()[: len(batch.ids)]


def _capture(run: Callable[[], Tensor], pool: Any, stream: Any) -> Callable[[], Tensor]:
    run()  # whatever is set up on first use cannot be set up in a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
