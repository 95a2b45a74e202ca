"""A step as flat arrays, for runners that compute all of its nodes in one forward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logprobe.contract import ModelError
from logprobe.contract.rows import Ints
from logprobe.engine_local.runner import Segment, Step


@dataclass(frozen=True, eq=False)
class Packed:
    """The first three are by new node. The starts are by segment, and end with the total."""

    ids: Ints
    depths: Ints
    slots: Ints
    paths: Ints
    path_starts: Ints
    token_starts: Ints


def pack(segments: Sequence[Segment]) -> Packed:
    return Packed(
        ids=np.concatenate([s.ids[s.start :] for s in segments]),
        depths=np.concatenate([np.arange(s.start, len(s.path)) for s in segments]),
        slots=np.concatenate([s.path[s.start :] for s in segments]),
        paths=np.concatenate([s.path for s in segments]),
        path_starts=np.cumsum([0, *(len(s.path) for s in segments)]),
        token_starts=np.cumsum([0, *(len(s.path) - s.start for s in segments)]),
    )


def wanted_slots(step: Step, most: int) -> list[Ints]:
    """The slots whose rows are read, in even chunks of at most `most`."""
    if not step.reads:
        return []
    wanted = np.concatenate([read.path[read.positions] for read in step.reads])
    return [wanted] if len(wanted) <= most else np.array_split(wanted, -(-len(wanted) // most))


def not_finite() -> ModelError:
    """Raised for a hidden state, so that a NaN is never published, even where no row is read."""
    return ModelError("The model gave values that are NaN or infinite.")
