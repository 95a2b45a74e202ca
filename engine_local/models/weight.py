"""A weight that is read only when a runner asks for it, so that a model is never held twice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Weight:
    """`dtype` is the stored type. Two uses of one weight, as in a tied head, are one object."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Callable[[slice], Tensor]
    """Reads a range along the first axis."""

    def read(self, rows: slice = slice(None)) -> Tensor:
        """On any device, with any strides. The caller copies it, and never writes to it."""
        return self.source(rows)

    @classmethod
    def of(cls, tensor: Tensor) -> Weight:
        """A weight that is already in memory."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach().__getitem__)

    def map(self, change: Callable[[Tensor], Tensor]) -> Weight:
        """The result of `change`, which runs at each read, and so should be a view or small."""
        result = change(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        return Weight(tuple(result.shape), result.dtype, lambda rows: change(self.read())[rows])

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Weight:
        return self.map(lambda whole: whole[index])
