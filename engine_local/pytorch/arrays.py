"""The engine's array operations on torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logprobe.contract.rows import Floats, Ints
from logprobe.engine_local.arrays import Array, Arrays

_BLOCK = 64


class TorchArrays(Arrays):
    """Operations that are right on any device."""

    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def put(self, host: NDArray[Any]) -> Array:
        return torch.from_numpy(np.ascontiguousarray(host)).to(self.device, non_blocking=True)

    def get(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.cpu().numpy())

    def copy(self, array: Array) -> Array:
        return array.clone()

    def log_softmax(self, rows: Array) -> Array:
        return torch.log_softmax(rows, dim=-1)

    def descending(self, rows: Array) -> Array:
        return rows.sort(descending=True).values

    def largest(self, rows: Array, k: int) -> tuple[Ints, Floats]:
        count, size = rows.shape
        blocks = size // _BLOCK
        if blocks < 4 * k:
            values, ids = rows.topk(k, sorted=False)
            return self.get(ids), self.get(values)
        # The k largest lie in the k blocks with the largest maxima, or in the odd end. Maxima are
        # vectorised and `topk` is not.
        peaks = rows[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(dim=2)
        firsts = peaks.topk(k, sorted=False).indices * _BLOCK
        inside = (firsts[:, :, None] + torch.arange(_BLOCK, device=self.device)).flatten(1)
        rest = torch.arange(blocks * _BLOCK, size, device=self.device)
        ids = torch.cat([inside, rest.expand(count, -1)], dim=1)
        values, places = rows.gather(1, ids).topk(k, sorted=False)
        return self.get(ids.gather(1, places)), self.get(values)

    def ranks(self, rows: Array, which: Ints, ids: Ints) -> Ints:
        columns = torch.arange(rows.shape[1], device=self.device)
        batch = max(1, 2**24 // rows.shape[1])
        counts = []
        for some, tokens in zip(
            self.put(which).split(batch), self.put(ids).split(batch), strict=True
        ):
            chosen = rows[some]
            own = chosen.gather(1, tokens[:, None])
            counts.append(
                torch.where(columns < tokens[:, None], chosen >= own, chosen > own).sum(1)
            )
        return self.get(torch.cat(counts) + 1)

    def gumbel(self, seed: tuple[int, ...], size: int) -> Array:
        generator = torch.Generator(self.device)
        generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]))
        waits = torch.empty(size, device=self.device).exponential_(generator=generator)
        return -waits.clamp_(min=1e-30).log_()


class CpuArrays(TorchArrays):
    """Takes numpy's operation where that is the faster one; the two share memory here."""

    _numpy = Arrays()

    def descending(self, rows: Array) -> Array:
        return self.put(self._numpy.descending(rows.numpy()))

    def ranks(self, rows: Array, which: Ints, ids: Ints) -> Ints:
        return self._numpy.ranks(rows.numpy(), which, ids)

    def gumbel(self, seed: tuple[int, ...], size: int) -> Array:
        return self.put(self._numpy.gumbel(seed, size))


def arrays_for(device: torch.device) -> TorchArrays:
    return CpuArrays(device) if device.type == "cpu" else TorchArrays(device)
