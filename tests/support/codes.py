"""Random quantised matrices in each layout that a format uses."""

import math
import re

import torch

from logprobe.engine_local.models.checkpoint import Checkpoint
from logprobe.engine_local.models.codes import Codes
from logprobe.engine_local.models.quantised import QuantisedWeight, StoredCodes

F32, F16, BF16, I8, U8 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_BYTES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_ANY = tuple(torch.linspace(-1.2, 1.2, 16).tan().div(2.6).tolist())
_K = {"block": 256, "block_scales": F16}
_K_OFFSETS = _K | {"scales": U8, "offsets": U8, "block_offsets": F16}

# A type stands for a tensor of that type.
LAYOUTS = {
    "q8_0": {"bits": 8, "group": 32, "scales": F16, "zeros": 128},
    "q4_0": {"bits": 4, "group": 32, "scales": F16, "zeros": 8},
    "q5_1": {"bits": 5, "group": 32, "scales": F16, "offsets": F16},
    "q2_k": {"bits": 2, "group": 16, "small_scales": True, **_K_OFFSETS},
    "q3_k": {"bits": 3, "group": 16, "scales": I8, "zeros": 4, **_K},
    "q4_k": {"bits": 4, "group": 32, **_K_OFFSETS},
    "q6_k": {"bits": 6, "group": 16, "scales": I8, "zeros": 32, **_K},
    "iq4_xs": {"bits": 4, "group": 32, "scales": I8, "levels": _BYTES, **_K},
    "mxfp4": {"bits": 4, "group": 32, "scales": E8M0, "levels": _E2M1},
    "nvfp4": {"bits": 4, "group": 16, "scales": E4M3, "levels": _E2M1, "block": None}
    | {"block_scales": F32},
    "nf4": {"bits": 4, "group": 64, "scales": F32, "levels": _ANY},
    "gptq": {"bits": 4, "group": 128, "scales": F16, "zeros": U8},
    "mlx": {"bits": 8, "group": 64, "scales": BF16, "offsets": BF16},
    "fp8_blocks": {"bits": 8, "group": 128, "scales": F32, "codes": E4M3},
    "fp8_rows": {"bits": 8, "group": None, "scales": BF16, "codes": E4M3},
}


def random_codes(layout, rows, inputs, seed=0, spread=0.15):
    """The weights lie around 0, and their root mean square is near `spread`."""
    settings = LAYOUTS[layout] if isinstance(layout, str) else layout
    settings = {name: inputs if value is None else value for name, value in settings.items()}
    generator, top = torch.Generator().manual_seed(seed), 2 ** settings["bits"]

    def integers(low, high, size):
        return torch.randint(low, high, (rows, -(-inputs // size)), generator=generator)

    def numbers(name, size):
        if (dtype := settings[name]) in (U8, I8):
            most = top if name == "zeros" else 16 if settings.get("small_scales") else 64
            return integers(-most * (dtype == I8), most, size).to(dtype)
        return integers(500, 2000, size).div(1000).to(dtype)

    fields = dict(settings)
    for name in ("scales", "zeros", "offsets", "block_scales", "block_offsets"):
        if isinstance(settings.get(name), torch.dtype):
            fields[name] = numbers(name, settings["block" if "block" in name else "group"])
    fields["codes"] = integers(0, top, 1).to(U8)
    if settings.get("codes") == E4M3:
        fields["codes"] = fields["codes"].where(fields["codes"] % 128 != 127, 0).view(E4M3)

    def multiply(name, factor):
        name = f"block_{name}" if f"block_{name}" in fields else name
        fields[name] = (fields[name].float() * factor).to(fields[name].dtype)

    if "offsets" in fields:
        multiply("offsets", -(top - 1) / 2)
    factor = spread / Codes(**fields).unpack().square().mean().sqrt()
    for name in {"scales", "offsets"} & fields.keys():
        multiply(name, factor)
    return Codes(**fields)


def weight_of(codes, order=None):
    return QuantisedWeight(StoredCodes(*codes.codes.shape, codes.rows, order))


def by_definition(codes):
    """Each weight by itself, rounded once from its scale in float32."""
    column = torch.arange(codes.codes.shape[1])

    def spread(numbers, size, otherwise):
        is_tensor = isinstance(numbers, torch.Tensor)
        return numbers.float().double()[:, column // size] if is_tensor else otherwise

    level = codes.codes.float().double()
    if codes.levels:
        level = torch.tensor(codes.levels).double()[level.long()]
    scale = spread(codes.scales, codes.group, 1) * spread(codes.block_scales, codes.block, 1)
    scale = scale.float().double()
    offset = spread(codes.offsets, codes.group, 0) * spread(codes.block_offsets, codes.block, 1)
    return ((level - spread(codes.zeros, codes.group, codes.zeros)) * scale + offset).float()


def exact_product(rows, codes):
    return rows @ by_definition(codes).double().numpy().T


def quantise(model, layouts):
    """Gives each of a model's matrices random codes, in these layouts by turns.

    Returns its checkpoint with those codes. The model itself gets what they unpack to.
    """
    checkpoint, replaced = Checkpoint.of(model), {}
    swaps = model.config.model_type in ("gpt2", "gpt_oss")
    for name, old in checkpoint.weights.items():
        if old in replaced or len(old.shape) < 2 or re.search(r"bias|conv\.conv|conv1d", name):
            continue
        tensor, seed = old.read(), len(replaced)
        swapped = swaps and bool(re.search(r"\.c_|experts", name))
        *stack, inputs = (tensor.mT if swapped else tensor).shape
        layout = layouts[seed % len(layouts)]
        codes = random_codes(layout, math.prod(stack), inputs, seed, tensor.std())
        new = weight_of(codes)[torch.arange(math.prod(stack)).reshape(stack)]
        replaced[old] = new.transposed() if swapped else new
        numbers = by_definition(codes).reshape(*stack, inputs)
        tensor.copy_(numbers.mT if swapped else numbers)

    def changed(weights):
        return {key: replaced.get(weight, weight) for key, weight in weights.items()}

    return Checkpoint(model, changed(checkpoint.weights), changed(checkpoint.contents))
