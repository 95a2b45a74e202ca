"""The weights in safetensors files, each mapped only for as long as it is being read."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.probe import UnfitError

_TYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    # Old checkpoints hold their attention masks in these two.
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LENGTH_BYTES = 8


def stored_weights(path: Path) -> dict[str, Weight]:
    """By their names in the file.

    The safetensors library checks the file, but does not read it here: it keeps all of a file
    mapped, and every page that was touched would count as memory until the last tensor is done.
    """
    stamp = _stamp(path)
    with safe_open(path, "pt"), path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        if (dtype := _TYPES.get(entry["dtype"])) is None:
            raise UnfitError(f"its weight {name} is of the type {entry['dtype']}")
        start, end = (_LENGTH_BYTES + length + offset for offset in entry["data_offsets"])
        weights[name] = _mapped(path, stamp, range(start, end), tuple(entry["shape"]), dtype)
    return weights


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _mapped(
    path: Path, stamp: tuple[int, int], place: range, shape: tuple[int, ...], dtype: torch.dtype
) -> Weight:
    def read(rows: slice) -> Tensor:
        if _stamp(path) != stamp:
            raise UnfitError(f"the file {path} has been written again since it was opened")
        mapped = np.memmap(path, np.uint8, "c", place.start, len(place))
        return torch.from_numpy(mapped).view(dtype).view(shape)[rows]

    return Weight(shape, dtype, read)
