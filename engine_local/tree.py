"""All live and cached prompts as one tree of tokens.

A node is a slot number. Runners keep what they compute for a node, such as its keys and values,
under that number. A path is the slots from a prompt's first token down to one of its tokens.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from logprobe.contract.rows import Ints
from logprobe.contract.token_model import PlacedImage
from logprobe.engine_local.row_cache import WIDTH, RowCache

HOST_BYTES_PER_SLOT = 8 * WIDTH + 280
"""The row cache, the arrays below and one dictionary entry."""


def _root(salt: str | None) -> int:
    """Each salt has a root of its own, which is no slot, so that salts share no node."""
    if salt is None:
        return -1
    return -2 - int.from_bytes(hashlib.sha256(salt.encode(errors="surrogatepass")).digest())


def tree_keys(ids: Ints, images: Sequence[PlacedImage]) -> list[int]:
    """What tells siblings apart: a token's id or, since all images share one, its image's hash."""
    keys: list[int] = ids.tolist()
    for image in images:
        key = -1 - image.pixels.key
        for position in image.positions.tolist():
            keys[position] = key
    return keys


class PrefixTree:
    """Paths in use are pinned. The rest stay until their slots are needed, oldest leaves first."""

    def __init__(self, slots: int, vocab_size: int) -> None:
        self.slots = slots
        self.pinned = 0
        self.rows = RowCache(slots, vocab_size)
        self.ready = np.zeros(slots, bool)
        """Set once a step that computed the node has succeeded."""
        self._pins = np.zeros(slots, np.int32)
        self._depth = np.zeros(slots, np.int32)
        self._used = np.zeros(slots, np.int64)
        self._clock = 0
        self._child: dict[tuple[int, int], int] = {}
        self._edge: list[tuple[int, int]] = []  # by slot; grows as slots are first used
        self._free: list[int] = []

    def extend(
        self, path: Ints, keys: list[int], spare: int = 0, salt: str | None = None
    ) -> Ints | None:
        """Continues the pinned `path` by `keys`, adding the nodes that are missing.

        Gives None, and changes nothing, if that would not leave `spare` slots unpinned.
        """
        node = int(path[-1]) if len(path) else _root(salt)
        found = []
        for key in keys:
            child = self._child.get((node, key))
            if child is None:
                break
            found.append(node := child)
        shared = np.array(found, np.int64)
        missing = keys[len(found) :]
        pinned = self.pinned + int(np.count_nonzero(self._pins[shared] == 0)) + len(missing)
        if pinned + spare > self.slots:
            return None
        self.pinned = pinned
        self._pins[shared] += 1
        if not missing:
            return np.concatenate([path, shared])
        return np.concatenate([path, shared, self._grow(node, len(path) + len(found), missing)])

    def release(self, path: Ints) -> None:
        """Unpins `path`. Its computed nodes stay as cache."""
        self._clock += 1
        self._used[path] = self._clock
        self._pins[path] -= 1
        loose = path[self._pins[path] == 0]
        self.pinned -= len(loose)
        self._remove(loose[~self.ready[loose]])

    def _grow(self, node: int, depth: int, keys: list[int]) -> Ints:
        short = len(keys) - len(self._free) - (self.slots - len(self._edge))
        if short > 0:
            self._evict(short)
        added = []
        for key in keys:
            edge = (node, key)
            if self._free:
                node = self._free.pop()
                self._edge[node] = edge
            else:
                node = len(self._edge)
                self._edge.append(edge)
            self._child[edge] = node
            added.append(node)
        slots = np.array(added, np.int64)
        self._pins[slots] = 1
        self._depth[slots] = np.arange(depth, depth + len(slots))
        self.rows.forget(slots)
        return slots

    def _evict(self, count: int) -> None:
        # A path is pinned and stamped whole, so no node is older than its descendants, and this
        # order takes leaves first. Taking a batch spreads the cost of the sort.
        loose = np.flatnonzero(self.ready & (self._pins == 0))
        order = np.lexsort((-self._depth[loose], self._used[loose]))
        self._remove(loose[order[: max(count, self.slots // 64)]])

    def _remove(self, slots: Ints) -> None:
        self.ready[slots] = False
        # Handed out again in rising order, so that a prompt's slots tend to be contiguous.
        for slot in np.sort(slots)[::-1].tolist():
            del self._child[self._edge[slot]]
            self._free.append(slot)
