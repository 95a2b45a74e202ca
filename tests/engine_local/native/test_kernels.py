"""The C kernels against plain forwards, and the way back to torch where they cannot be had."""

import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from logprobe.contract import ModelError, Task
from logprobe.engine_local import Engine
from logprobe.engine_local.native.decoder import NativeRunner
from logprobe.engine_local.native.library import load_library
from logprobe.engine_local.native.matrices import Matrices
from logprobe.engine_local.pytorch import build_runner
from support.llamas import LLAMAS, long_and_short_tasks, tiny_llama
from support.models import assert_output_matches

# Vectors of 4 and of 8 floats, beside whatever this machine has.
TARGETS = [None, "", "-mavx2 -mfma"] if platform.machine() == "x86_64" else [None]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    if request.param is not None:
        monkeypatch.setenv("LOGPROBE_CFLAGS", request.param)


def check(make, *, native=True):
    runner, tasks = build_runner(make(), cache_gb=0.05), long_and_short_tasks(200)
    assert isinstance(runner, NativeRunner) == native
    runner.step_tokens = 150
    for task, output in zip(tasks, Engine(runner).run(tasks), strict=True):
        assert_output_matches(make(), task, output, 2e-4)


@pytest.mark.parametrize("name", LLAMAS)
def test_scores_match_the_plain_forward(target, name):
    check(lambda: tiny_llama(name))


def test_weights_stored_in_bfloat16_give_float32_results(target):
    check(lambda: tiny_llama("llama").bfloat16().float())


@pytest.mark.parametrize("narrow", [False, True])
def test_a_product_is_right_for_any_number_of_rows(target, narrow):
    rng, matrices = np.random.default_rng(0), Matrices(load_library())
    weight, rows, bias = (rng.standard_normal(s, np.float32) for s in [(77, 2500), (120, 2500), 77])
    weight = np.round(weight * 8) if narrow else weight
    matrix = matrices.matrix(weight, bias)
    assert matrix.narrow == narrow
    for count in [*range(1, 27), 120]:
        out = np.full((count + 1, 77), np.nan, np.float32)
        matrices.multiply(matrix, rows[:count], out[:count])
        np.testing.assert_allclose(
            out[:count], rows[:count] @ weight.T.astype(float) + bias, atol=1e-2
        )
        assert np.isnan(out[count]).all()


def test_models_on_several_threads_share_the_kernels_threads():
    load_library().call("use_threads", 3)
    engines = [Engine(build_runner(tiny_llama("qwen3"), cache_gb=0.05)) for _ in range(3)]
    tasks = long_and_short_tasks(400)
    with ThreadPoolExecutor(3) as threads:
        for outputs in threads.map(lambda engine: engine.run(tasks), engines):
            assert_output_matches(tiny_llama("qwen3"), tasks[0], outputs[0], 2e-4)


def test_a_nan_fails_its_request_though_no_row_is_read():
    model = tiny_llama("llama")
    engine = Engine(build_runner(model, cache_gb=0.05))
    model.get_input_embeddings().weight.data[66] = np.nan
    with pytest.raises(ModelError, match="NaN"):
        engine.run([Task(ids=[1, 66, 3])])


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_torch_serves(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    check(lambda: tiny_llama("llama"), native=False)
    assert "C compiler" in caplog.text


def test_a_cache_folder_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("LOGPROBE_CFLAGS", "-O0")
    check(lambda: tiny_llama("llama"))


def test_a_model_that_only_looks_like_a_llama_is_left_to_torch():
    def altered():
        model = tiny_llama("llama")
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * 1.01)
        return model

    check(altered, native=False)
