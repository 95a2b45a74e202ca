"""Quantised matrices give the products of the float32 matrices that they unpack to."""

import ctypes
import dataclasses
import mmap

import numpy as np
import pytest
import torch

from logprobe.engine_local.core.budget import Budget
from logprobe.engine_local.core.runner import UnfitError
from logprobe.engine_local.models.read import read_model
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.runners.cpu.memory import Arena, reserve
from logprobe.engine_local.runners.cpu.runner import CpuRunner
from support.codes import LAYOUTS, by_definition, exact_product, quantise, random_codes, weight_of
from support.cpu_kernels import Product, activations, score
from support.families import FAMILIES, tiny_family
from support.models import VOCAB, plain_logprobs

IDS = np.random.default_rng(0).integers(3, VOCAB, 90).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_is_that_of_the_unpacked_matrix_in_any_batch(target, layout):
    for outputs, inputs in [(37, 72), (101, 2348)]:
        codes, rows = random_codes(layout, outputs, inputs), activations(inputs)
        weights, packed = by_definition(codes), Product(weight_of(codes))
        whole = packed(rows)
        if target != "sse2" and not packed.by_integers:  # SSE2 has no fused multiply-add
            assert (whole == Product(Weight.of(weights))(rows)).all()
        np.testing.assert_allclose(whole, exact_product(rows, codes), atol=1e-4)
        assert packed.matrix.coding.bits == codes.bits
        for count in (1, 2, 3, 4, 5, 11, 17, 60):
            assert (packed(rows[:count], threads=1 + count % 3) == whole[:count]).all()


@pytest.mark.parametrize(
    ("layout", "stored_bits"),
    {
        **{"q8_0": 8.5, "q4_0": 4.5, "q5_1": 6, "q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5},
        **{"q6_k": 6.5625, "iq4_xs": 4.25, "mxfp4": 4.25, "nvfp4": 4.5, "nf4": 4.5},
        **{"gptq": 4 + 20 / 128, "mlx": 8.5, "fp8_blocks": 8, "fp8_rows": 8},
    }.items(),
)
def test_a_matrix_takes_little_more_than_its_format_does(layout, stored_bits):
    assert Product(weight_of(random_codes(layout, 64, 1024))).bits <= 1.04 * stored_bits


@pytest.mark.parametrize("layout", ["q8_0", "q4_k", "q6_k"])
def test_nothing_is_read_past_the_end_of_a_matrix(layout, monkeypatch):
    """A large embedding has a mapping to itself, which it may fill to the last byte."""
    regions = []

    def take_before_a_closed_page(arena, count):
        page = mmap.PAGESIZE // 4
        regions.append(region := reserve(count + -count % page + page))
        last_page = ctypes.c_void_p(region[-page:].ctypes.data)
        assert ctypes.CDLL(None).mprotect(last_page, mmap.PAGESIZE, 0) == 0
        return region[:-page][-(count + -count % 16) :][:count]

    weight, rows = weight_of(random_codes(layout, 64, 512)), activations(512)
    expected = Product(weight)(rows)
    monkeypatch.setattr(Arena, "take", take_before_a_closed_page)
    for count in (1, 60):
        assert (Product(weight)(rows[:count]) == expected[:count]).all()


def test_every_float8_has_its_value(target):
    values = torch.arange(256, dtype=torch.uint8)
    values = values.where(values % 128 != 127, 0).view(torch.float8_e4m3fn)
    codes = dataclasses.replace(
        random_codes("fp8_rows", 1, 256), codes=values[None], scales=torch.ones(1, 1)
    )
    results = Product(weight_of(codes))(np.eye(256, dtype=np.float32))
    assert results[:, 0].tolist() == values.float().tolist()


def test_a_float8_that_is_nan_is_refused():
    codes = random_codes("fp8_blocks", 3, 128)
    codes.codes[2, 5] = torch.nan
    with pytest.raises(UnfitError, match="NaN"):
        Product(weight_of(codes))


@pytest.mark.parametrize(("group", "stays_packed"), [(96, True), (512, True), (8, False)])
def test_groups_that_do_not_divide_a_stripe(group, stays_packed):
    codes, rows = random_codes(LAYOUTS["gptq"] | {"group": group}, 9, 1000), activations(1000)
    packed = Product(weight_of(codes))
    assert bool(packed.matrix.coding.bits) == stays_packed
    np.testing.assert_allclose(packed(rows), exact_product(rows, codes), atol=1e-4)
    if not packed.by_integers:
        assert (packed(rows) == Product(Weight.of(by_definition(codes)))(rows)).all()


def test_columns_in_another_order(target):
    codes, rows = random_codes("gptq", 40, 300), activations(300)
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    packed = Product(weight_of(codes, order))
    in_order = weight_of(codes) if packed.by_integers else Weight.of(by_definition(codes))
    expected = Product(in_order)(np.ascontiguousarray(rows[:, order]))
    assert (packed(rows) == expected).all() and (packed(rows[:1]) == expected[:1]).all()


def test_bfloat16_rounds_neither_the_weights_nor_their_inputs():
    weight, rows = weight_of(random_codes("q4_k", 40, 512)), activations(512)
    assert (Product(weight, torch.bfloat16)(rows) == Product(weight)(rows)).all()


@pytest.mark.parametrize("layouts", [["q4_k"], list(LAYOUTS)], ids=["one", "mixed"])
@pytest.mark.parametrize("name", [*FAMILIES, "granite", "qwen3_next"])
def test_a_family_on_quantised_weights(name, layouts):
    model = tiny_family(name)
    blocks = read_model(quantise(model, layouts))
    runner = CpuRunner(blocks, Budget(512, True, 2**24), threads=2)
    whole = score(runner, IDS)
    np.testing.assert_allclose(whole, plain_logprobs(model, IDS), atol=3e-4, rtol=0)
    assert (score(runner, IDS, [1, 2, 4, 7, 20, 63, 64, 88, 89]) == whole).all()
    matrices = runner.weights.matrices._packed.values()
    assert sum(matrix.coding.bits == 0 for matrix in matrices) <= 4 * (name == "gemma4")
