"""An adapter's part in layers that a runner computes as one product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logprobe.engine_local.models.ops import Linear
from logprobe.engine_local.models.weight import Weight


class JoinedLowRank(NamedTuple):
    """`ups` and `scales` are by layer. Each up reads all that `down` gives, with zeros for what
    belongs to another layer, so that two more products serve however many layers there are."""

    down: Linear
    ups: list[Linear]
    scales: list[Tensor] | None


def join_low_rank(layers: Sequence[Linear]) -> JoinedLowRank | None:
    """None if no adapter touches them. The parts of a fused layer share their `down`."""
    changes = [layer.low_rank for layer in layers if layer.low_rank]
    if not changes:
        return None
    downs = list(dict.fromkeys(change.down for change in changes))
    ups, scales = [], []
    for layer in layers:
        change, outputs = layer.low_rank, layer.weight.shape[0]
        blocks = [
            change.up.weight.read()
            if change and change.down is down
            else torch.zeros(outputs, down.shape[0])
            for down in downs
        ]
        ups.append(Linear(Weight.of(torch.cat(blocks, dim=1)), change.up.bias if change else None))
        scales.append(change.scales.read() if change and change.scales else torch.ones(outputs))
    down = Linear(Weight.of(torch.cat([down.read() for down in downs])))
    return JoinedLowRank(down, ups, scales if any(change.scales for change in changes) else None)
