"""The weights of a Llama-family model, apart from any library's modules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Linear(Generic[T]):
    """`weight` is [outputs, inputs]."""

    weight: T
    bias: T | None


@dataclass(frozen=True, kw_only=True)
class LlamaLayer(Generic[T]):
    """RMS norm and attention, then RMS norm and a SiLU-gated MLP, each added to the state.

    The query and key norms act on each head. `window` counts the node itself.
    """

    attention_norm: T
    query: Linear[T]
    key: Linear[T]
    value: Linear[T]
    query_norm: T | None
    key_norm: T | None
    rotates: bool
    window: int | None
    out: Linear[T]
    mlp_norm: T
    gate: Linear[T]
    up: Linear[T]
    down: Linear[T]


@dataclass(frozen=True, kw_only=True)
class LlamaWeights(Generic[T]):
    """`cos` and `sin` are [context, head_size / 2], from the model's own rotary embedding."""

    embedding: T
    layers: Sequence[LlamaLayer[T]]
    final_norm: T
    head: Linear[T]
    cos: T
    sin: T
    hidden_size: int
    inner_size: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    scale: float

    @property
    def numbers_per_slot(self) -> int:
        """A node's keys, values and final hidden state."""
        return self.hidden_size + 2 * len(self.layers) * self.key_heads * self.head_size
