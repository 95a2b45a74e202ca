"""Turns quantised weights into the stripes of kernels/codes.h, without changing any of them."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logprobe.engine_local.core.runner import UnfitError
from logprobe.engine_local.models.codes import Codes
from logprobe.engine_local.models.quantised import QuantisedWeight, StoredCodes, layout_of
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.runners.cpu.declarations import address, constant, structure
from logprobe.engine_local.runners.cpu.library import Library
from logprobe.engine_local.runners.cpu.memory import Arena

TYPES = {
    torch.float32: "FLOAT32",
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float8_e4m3fn: "FLOAT8",
    torch.float8_e8m0fnu: "POWER_OF_TWO",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
}
_CHUNK, _STRIPE, _LEAST_GROUP = 32, 256, 16
_FLOAT8_BIAS = 2.0**120
"""What the kernels leave out when they read a weight in float8, and its scale makes up for."""
_MIDDLE_LEVEL = 16
"""kernels/pieces.h takes a table of levels below twice this, in which this one stands for 0."""
_NUMBERS = ("scales", "offsets", "block_scales", "block_offsets")


def packed_layout(weight: Weight) -> Hashable:
    """Equal for weights that the kernels hold as codes in one way. None if they hold floats."""
    if not (isinstance(weight, QuantisedWeight) and weight.is_matrix):
        return None
    codes = weight.stored.sample
    fits = codes.bits in (2, 3, 4, 5, 6, 8) and _group(codes) >= _LEAST_GROUP
    block_fits = codes.block % _STRIPE == 0 or codes.block >= weight.shape[1]
    return layout_of(weight) if fits and block_fits else None


def describe(matrix: Any, stored: StoredCodes, arena: Arena, library: Library) -> None:
    """Sets the fields of a C `Matrix` that say how it holds the rows of `stored`."""
    codes, coding, lanes = stored.sample, matrix.coding, library.lanes
    if _has_small_levels(codes):
        matrix.arithmetic = library.call("code_arithmetic")
    by_integers = matrix.arithmetic == constant("BY_INTEGERS")
    coding.bits, coding.group_shift = codes.bits, _group(codes).bit_length() - 1
    coding.offsets_are_zeros = isinstance(codes.zeros, Tensor)
    coding.zero, coding.factor = 0 if coding.offsets_are_zeros else codes.zeros, 1
    kind, coding.small_factor = f"CODES_{codes.bits}", 2.0**-codes.bits
    if codes.codes.dtype == torch.float8_e4m3fn:
        kind, coding.factor = "FLOAT8", _FLOAT8_BIAS
    # AVX-512 looks up floats in one instruction. Narrower vectors, and integers, want bytes.
    elif codes.levels and (by_integers or lanes < 16) and (factor := _factor_to_bytes(codes)):
        kind, coding.small_factor = "BYTE_LEVELS", 2.0**-8
        zero = _MIDDLE_LEVEL if by_integers else 128
        coding.levels = _kept((np.array(codes.levels) * factor + zero).astype(np.uint8), arena)
        coding.zero, coding.factor = zero, 1 / factor
    elif codes.levels:
        kind, coding.levels = "FLOAT_LEVELS", _kept(np.array(codes.levels, np.float32), arena)
    matrix.type = constant(kind)
    if stored.order is not None:
        matrix.order = _kept(stored.order.int().numpy(), arena)

    numbers, start = _by_stripe(codes), 0
    for name in _NUMBERS:
        own = numbers.get(name)
        kind = "ABSENT" if own is None else TYPES[own.dtype]
        setattr(coding, name, structure("Numbers", type=constant(kind), start=start))
        start += 0 if own is None else 2 * lanes * own[0, 0].nbytes
    if codes.small_scales:
        coding.scales.type = constant("LOW_NIBBLE")
        coding.offsets = structure("Numbers", type=constant("HIGH_NIBBLE"))
    coding.codes_start = start + -start % (4 * lanes)


def arrays(codes: Codes) -> dict[str, Any]:
    """The fields of a C `Packing` for these rows. Raises `UnfitError`."""
    numbers = _by_stripe(codes) | {"rows": codes.codes}
    for own in numbers.values():
        # The kernels would take this code for 480.
        if own.dtype == torch.float8_e4m3fn and (own.view(torch.uint8) | 128).max() == 255:
            raise UnfitError("one of its weights is NaN")
    padding = 0, -codes.codes.shape[1] % _CHUNK
    numbers["rows"] = torch.nn.functional.pad(codes.codes.view(torch.uint8), padding)
    return {name: as_bytes(own) for name, own in numbers.items()}


def as_bytes(tensor: Tensor) -> Any:
    return tensor.contiguous().view(torch.uint8).numpy()


def _has_small_levels(codes: Codes) -> bool:
    """Whether kernels/integers.h can multiply them: codes of up to 6 bits, or FP4."""
    if not codes.levels:
        return codes.bits <= 6
    factor = _factor_to_bytes(codes)
    return factor is not None and factor * max(map(abs, codes.levels)) < _MIDDLE_LEVEL


def _factor_to_bytes(codes: Codes) -> int | None:
    """1 or 2, if the levels times that fit in signed bytes and a weight is level * scale."""
    if codes.offsets is not None or isinstance(codes.zeros, Tensor) or codes.zeros:
        return None
    levels = np.array(codes.levels)
    return next((f for f in (1, 2) if np.isin(levels * f, range(-128, 128)).all()), None)


def _group(codes: Codes) -> int:
    """The kernels' groups divide a stripe. A larger group's numbers are repeated."""
    return _STRIPE if codes.group >= codes.codes.shape[1] else math.gcd(codes.group, _STRIPE)


def _by_stripe(codes: Codes) -> dict[str, Tensor]:
    """Those of `_NUMBERS` that the kernels store, each as [rows, stripes, groups in a stripe]."""
    numbers = {name: getattr(codes, name) for name in _NUMBERS}
    if isinstance(codes.zeros, Tensor):
        numbers["offsets"] = codes.zeros
    if codes.small_scales:
        numbers |= {"scales": codes.scales | numbers["offsets"] << 4, "offsets": None}
    inputs = codes.codes.shape[1]

    def spread(name: str, own: Tensor) -> Tensor:
        size, step = (codes.block, _STRIPE) if "block" in name else (codes.group, _group(codes))
        firsts = torch.arange(0, inputs + -inputs % _STRIPE, step).clamp(max=inputs - 1)
        if size != step or len(firsts) != own.shape[1]:
            own = own[:, firsts // size]
        return own.reshape(len(own), -1, _STRIPE // step)

    return {name: spread(name, own) for name, own in numbers.items() if own is not None}


def _kept(values: Any, arena: Arena) -> int:
    copy = arena.take(values.nbytes // 4).view(values.dtype)
    copy[:] = values
    return address(copy)
