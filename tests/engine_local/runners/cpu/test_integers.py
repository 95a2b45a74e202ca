"""Small codes multiplied as integers: on VNNI, or on plain C in its place."""

import dataclasses

import numpy as np
import pytest
import torch

from logprobe.engine_local.core.budget import Budget
from logprobe.engine_local.models.read import read_model
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.runners.cpu.library import load_library
from logprobe.engine_local.runners.cpu.runner import CpuRunner
from support.codes import LAYOUTS, by_definition, exact_product, quantise, random_codes, weight_of
from support.cpu_kernels import NATIVE, Product, activations, score
from support.families import tiny_family
from support.models import VOCAB, plain_logprobs

SMALL = {
    name: LAYOUTS[name]
    for name in ("q2_k", "q3_k", "q4_0", "q4_k", "q5_1", "q6_k", "mxfp4", "nvfp4", "gptq")
} | {"mlx_6": LAYOUTS["mlx"] | {"bits": 6}}


@pytest.fixture(autouse=True)
def by_integers(monkeypatch):
    monkeypatch.delenv("LOGPROBE_CFLAGS", raising=False)
    if not load_library().call("code_arithmetic"):
        monkeypatch.setenv("LOGPROBE_CFLAGS", f"-O1 {NATIVE} -DCODE_ARITHMETIC=BY_INTEGERS")


def test_only_small_integer_levels_are_multiplied_so():
    chosen = {name for name in LAYOUTS if Product(weight_of(random_codes(name, 1, 32))).by_integers}
    assert chosen == SMALL.keys() & LAYOUTS.keys()


@pytest.mark.parametrize("layout", SMALL)
def test_a_product_is_right_and_has_the_same_bits_in_any_batch(layout):
    for outputs, inputs in [(37, 72), (133, 600)]:
        codes, rows = random_codes(SMALL[layout], outputs, inputs), activations(inputs, 400)
        product = Product(weight_of(codes))
        whole = product(rows, threads=2)
        np.testing.assert_allclose(whole, exact_product(rows, codes), atol=2e-5)
        for count in (*range(1, 10), 17, 37):
            assert (product(rows[-count:], threads=1 + count % 3) == whole[-count:]).all()


@pytest.mark.parametrize("layout", SMALL)
def test_the_largest_sums_do_not_overflow(layout):
    """An output has one code throughout, and a row has one number."""
    count = 2 ** SMALL[layout]["bits"]
    same = torch.arange(count, dtype=torch.uint8)[:, None].repeat(1, 64)
    codes = dataclasses.replace(random_codes(SMALL[layout], count, 64), codes=same)
    rows = np.array([[1], [-1], [3e30], [-1e-25]], np.float32).repeat(64, axis=1)
    product, sizes = Product(weight_of(codes)), np.abs(rows[:, :1])
    whole = product(rows)
    np.testing.assert_allclose(whole / sizes, exact_product(rows, codes) / sizes, atol=1e-5)
    assert all((product(row[None]) == own).all() for row, own in zip(rows, whole, strict=True))


@pytest.mark.parametrize("outlier", [1, 1e2, 1e4, 1e6])
@pytest.mark.parametrize("layout", ["q4_k", "q6_k", "mxfp4"])
def test_it_is_as_precise_as_float32_beside_outliers(layout, outlier):
    codes, rows = random_codes(layout, 64, 2048), activations(2048)
    rows[:, [3, 700, 1400]] *= outlier
    exact = exact_product(rows, codes)
    ours, floats = (
        np.abs(Product(weight)(rows) - exact).mean()
        for weight in (weight_of(codes), Weight.of(by_definition(codes)))
    )
    assert ours < floats


@pytest.mark.parametrize("outlier", [1e2, 1e3, 1e5, 1e8])
@pytest.mark.parametrize(("layout", "zero"), [("q4_0", 8), ("q6_k", 32), ("mxfp4", 0)])
def test_outliers_whose_weights_are_zero_cost_their_neighbours_nothing(layout, zero, outlier):
    codes, rows = random_codes(layout, 70, 2048), activations(2048, 40)
    codes.codes[:, columns := [3, 5, 700, 2047]] = zero
    rows[::2, columns] = outlier * np.array([1, -1, 0.3, 2])
    product = Product(weight_of(codes))
    whole = product(rows, threads=2)
    np.testing.assert_allclose(whole, exact_product(rows, codes), atol=1e-4)
    for count in (1, 2, 9):
        assert (product(rows[:count]) == whole[:count]).all()


@pytest.mark.parametrize("layout", SMALL)
def test_an_outlier_meets_the_very_weights_of_its_column(layout):
    codes = random_codes(SMALL[layout], 37, 300)
    results = Product(weight_of(codes))(np.eye(300, dtype=np.float32))
    np.testing.assert_allclose(results, by_definition(codes).T, rtol=1e-6, atol=1e-7)


def test_more_outliers_than_are_taken_out():
    codes, rows = random_codes("q4_k", 40, 2048), activations(2048, 3)
    rows[:, ::64] *= 1e4
    results = Product(weight_of(codes))(rows)
    np.testing.assert_allclose(results / 1e4, exact_product(rows, codes) / 1e4, atol=1e-5)


def test_zeros_give_zeros_and_what_is_not_finite_stays_so_in_its_own_row():
    product, rows = Product(weight_of(random_codes("q4_0", 40, 300))), activations(300, 5)
    sound = product(rows)
    rows[0], rows[1, 299], rows[2, 0], rows[3, 50] = 0, np.nan, np.inf, -np.inf
    for results in product(rows), np.concatenate([product(row[None]) for row in rows]):
        assert not results[0].any() and not np.isfinite(results[1:4]).any()
        assert (results[4] == sound[4]).all()


def test_more_rows_than_are_rounded_at_once():
    """They take 20 MB, and the threads share 8."""
    codes, rows = random_codes("q4_k", 3, 16384), activations(16384, 300)
    results = Product(weight_of(codes))(rows, threads=2)
    np.testing.assert_allclose(results, exact_product(rows, codes), atol=2e-4)


def test_columns_in_another_order():
    codes, rows = random_codes("gptq", 40, 300), activations(300)
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    results = Product(weight_of(codes, order))(rows)
    np.testing.assert_allclose(results, exact_product(rows[:, order], codes), atol=2e-5)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5_moe"])
def test_a_model_with_matrices_of_both_kinds(name):
    model, ids = tiny_family(name), np.random.default_rng(0).integers(3, VOCAB, 90).tolist()
    blocks = read_model(quantise(model, [*SMALL.values(), "q8_0"]))
    runner = CpuRunner(blocks, Budget(512, True, 2**24), threads=2)
    whole = score(runner, ids)
    np.testing.assert_allclose(whole, plain_logprobs(model, ids), atol=3e-4, rtol=0)
    assert (score(runner, ids, [1, 2, 7, 20, 89]) == whole).all()
