"""A step as one array of integers, which reaches the device in one copy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from logprobe.contract.rows import Ints
from logprobe.engine_local.packing import Packed

TILE_FIELDS = 5
"""Where the path starts; the segment's first token and its depth; the first query; their count."""


@dataclass(frozen=True)
class Plan:
    """The first three are by token.

    A tile is up to `tile_size` queries of one segment that share a key head, numbered by token
    and then by head within the group.
    """

    ids: Tensor
    depths: Tensor
    slots: Tensor
    tiles: Tensor
    paths: Tensor
    tile_size: int


@dataclass(frozen=True)
class Layout:
    """Room for so many tokens and tiles, and after them the paths."""

    tokens: int
    tiles: int
    tile_size: int

    @property
    def paths_start(self) -> int:
        return 3 * _aligned(self.tokens) + _aligned(self.tiles * TILE_FIELDS)

    def write(self, batch: Packed, tiles: Ints, spare_slot: int) -> Ints:
        """Spare tokens write to `spare_slot`, and spare tiles have no queries."""
        flat = np.zeros(self.paths_start + len(batch.paths), np.int64)
        ids, depths, slots, all_tiles, paths = (flat[part] for part in self._parts())
        count = len(batch.ids)
        ids[:count], depths[:count], slots[:count] = batch.ids, batch.depths, batch.slots
        slots[count:], all_tiles[: tiles.size], paths[:] = spare_slot, tiles.ravel(), batch.paths
        return flat

    def read(self, flat: Tensor) -> Plan:
        ids, depths, slots, tiles, paths = (flat[part] for part in self._parts())
        return Plan(ids, depths, slots, tiles.view(-1, TILE_FIELDS), paths, self.tile_size)

    def _parts(self) -> list[slice]:
        step = _aligned(self.tokens)
        return [
            *(slice(part * step, part * step + self.tokens) for part in range(3)),
            slice(3 * step, 3 * step + self.tiles * TILE_FIELDS),
            slice(self.paths_start, None),
        ]


def cut_tiles(batch: Packed, group: int, tile_size: int) -> Ints:
    """[tiles, TILE_FIELDS], where `group` query heads share a key head."""
    queries = np.diff(batch.token_starts) * group
    counts = -(-queries // tile_size)
    segment = np.repeat(np.arange(len(counts)), counts)
    first = (np.arange(len(segment)) - (np.cumsum(counts) - counts)[segment]) * tile_size
    token = batch.token_starts[segment]
    size = np.minimum(tile_size, queries[segment] - first)
    return np.stack([batch.path_starts[segment], token, batch.depths[token], first, size], axis=1)


def _aligned(count: int) -> int:
    """Triton compiles anew for a pointer that is not a multiple of 16 bytes."""
    return count + count % 2
