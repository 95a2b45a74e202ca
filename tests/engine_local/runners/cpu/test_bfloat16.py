"""--dtype bfloat16 on the processor's own instructions, or on plain C in their place."""

import numpy as np
import pytest
import torch

from logprobe.engine_local.models.ops import Linear
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.runners.cpu.declarations import constant, structure
from logprobe.engine_local.runners.cpu.library import load_library
from logprobe.engine_local.runners.cpu.matrices import Matrices
from logprobe.engine_local.runners.cpu.memory import Arena
from support.cpu_kernels import NATIVE, cpu_runner, score
from support.families import FAMILIES
from support.models import VOCAB, plain_logprobs


@pytest.fixture(params=["BY_PAIRS", "BY_TILE_REGISTERS"], autouse=True)
def arithmetic(request, monkeypatch):
    monkeypatch.setenv("LOGPROBE_CFLAGS", f"-O1 {NATIVE} -DBFLOAT16_ARITHMETIC={request.param}")
    if load_library().call("bfloat16_arithmetic") != constant(request.param):
        pytest.skip("the system does not allow these instructions")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_a_product_is_that_of_the_rounded_numbers_for_any_number_of_rows(stored):
    torch.manual_seed(0)
    weight, rows, bias = torch.randn(77, 2501).to(stored), torch.randn(300, 2501), torch.randn(77)
    rows[299, 5] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # a NaN
    expected = rows.bfloat16().double() @ weight.bfloat16().double().T + bias
    library, arena, results = load_library(), Arena(), {}
    linear = Linear(Weight.of(weight), Weight.of(bias))
    settings = Matrices(library, arena, 1, torch.bfloat16).matrix(linear), structure("Activation")
    for count in [300, *range(1, 35)]:
        out = results[count] = np.zeros((count + 1, 77), np.float32)
        library.call("project_picked", 2, *settings, rows.numpy(), np.arange(count), count, out)
        np.testing.assert_allclose(out[:count], expected[:count], atol=2e-3)
        np.testing.assert_array_equal(out[:count], results[300][:count])
        assert not out[count].any()


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_moe"])
def test_a_model_is_as_close_as_transformers_in_bfloat16_with_the_same_bits_in_any_chunks(name):
    ids = np.random.default_rng(0).integers(3, VOCAB, 90).tolist()
    model = FAMILIES[name]()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    runner, exact = cpu_runner(model, dtype=torch.bfloat16, threads=2), plain_logprobs(model, ids)
    whole = score(runner, ids)
    theirs = np.abs(plain_logprobs(model.bfloat16(), ids) - exact).mean()
    assert 1e-4 < np.abs(whole - exact).mean() < theirs
    assert (score(runner, ids, [1, 2, 19, 52, 89]) == whole).all()
