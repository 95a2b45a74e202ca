"""What the attention kernels know of one layer."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Heads:
    """`keys` and `values` are [slots, key heads, size]; `cos` and `sin` are [context, size / 2].

    `norms` holds the query's and the key's weights, [2, size]. `window` counts the node itself.
    """

    keys: Tensor
    values: Tensor
    norms: Tensor | None
    cos: Tensor
    sin: Tensor
    rotates: bool
    window: int
    epsilon: float
    scale: float
