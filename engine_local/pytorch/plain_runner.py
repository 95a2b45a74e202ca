"""The fallback: the model's own forward, a prompt at a time. Slower, and right for any model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logprobe.engine_local.budget import Budget
from logprobe.engine_local.packing import Packed
from logprobe.engine_local.pytorch.hidden_runner import HiddenRunner
from logprobe.engine_local.pytorch.network import Network
from logprobe.engine_local.runner import Segment
from logprobe.engine_local.tree import tree_keys

_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What models call their cache, both in their output and as an argument."""
_MOST_STATES = 64


class PlainRunner(HiddenRunner):
    """With `keep_state`, decoding continues from the model's own cache, one token at a time."""

    reuses_prefixes = False

    def __init__(self, network: Network, budget: Budget, *, keep_state: bool) -> None:
        # The model's own cache is opaque. It is reckoned as full attention in every layer.
        layers = getattr(network.model.config.get_text_config(), "num_hidden_layers", 1)
        vectors = 1 + 2 * layers * keep_state
        super().__init__(
            network, budget.cache_size(vectors * network.hidden_size * network.dtype.itemsize)
        )
        self.name = "torch-cache" if keep_state else "torch-plain"
        self._keep_state = keep_state
        self._states: dict[
            tuple[object, ...], dict[str, Any]
        ] = {}  # by salt and keys; oldest first

    def forward(self, segments: Sequence[Segment], batch: Packed) -> Tensor:
        return torch.cat([self._forward_one(segment) for segment in segments])

    def arguments(self, segment: Segment, *, resumed: bool) -> dict[str, Any]:
        """What the model takes beside ids: all of the segment's or, if `resumed`, the last."""
        return {}

    def _forward_one(self, segment: Segment) -> Tensor:
        keys = (segment.cache_salt, *tree_keys(segment.ids, segment.images))
        new = len(segment.ids) - segment.start
        one_word = new == 1 and all(image.end <= segment.start for image in segment.images)
        state = self._states.pop(keys[:-1], {}) if one_word else {}
        more = self.arguments(segment, resumed=bool(state))
        fed = self.arrays.put(segment.ids[-1:] if state else segment.ids)
        hidden, output = self.network.trunk(fed, use_cache=self._keep_state, **state, **more)
        if self._keep_state and (name := next((n for n in _STATE_NAMES if n in output), None)):
            self._states[keys] = {name: output[name]}
            while len(self._states) > _MOST_STATES or sum(map(len, self._states)) > self.slots:
                del self._states[next(iter(self._states))]
        return hidden[-new:]
