"""The GPU path against plain forwards: on CUDA, or else in Triton's interpreter without graphs.

Needs only torch, triton, transformers, numpy and pytest.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from logprobe.contract import Readout, Sampling, Task
from logprobe.engine_local import Engine
from logprobe.engine_local.budget import Budget
from logprobe.engine_local.probe import UnfitError
from logprobe.engine_local.pytorch import build_runner
from logprobe.engine_local.pytorch.build import gpu_runner
from logprobe.engine_local.pytorch.network import Network
from support.llamas import LLAMAS, long_and_short_tasks, tiny_llama
from support.models import assert_output_matches, plain_logprobs, tiny_model

pytest.importorskip("triton")
from logprobe.engine_local.gpu import check, graphs, kernels
from logprobe.engine_local.gpu.decoder import GpuRunner

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
# The rows that pad a batch hold whatever was in memory.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
on_cuda = pytest.mark.skipif(not CUDA, reason="needs a GPU")


def gpu_engine(model):
    model = model.to(DEVICE)
    if CUDA:
        runner = build_runner(model, cache_gb=0.1)
    else:
        with torch.inference_mode():
            runner = gpu_runner(Network(model), Budget(128, True, 2**24))
    assert isinstance(runner, GpuRunner)
    return Engine(runner)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """The interpreter is too slow for steps that outgrow the real ones."""
    if not CUDA:
        monkeypatch.setattr(graphs, "BUCKETS", (1, 8))
        monkeypatch.setattr(check, "_DEPTH", 4)


@pytest.mark.parametrize("name", LLAMAS if CUDA else ["llama", "qwen2", "qwen3"])
def test_scores_match_the_plain_forward(name):
    tasks = long_and_short_tasks(400 if CUDA else 80)[: None if CUDA else 3]
    for task, output in zip(tasks, gpu_engine(tiny_llama(name)).run(tasks), strict=True):
        assert_output_matches(tiny_llama(name), task, output, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=on_cuda)])
def test_sixteen_bits_are_no_worse_than_in_transformers(dtype):
    ids = list(range(3, 23))

    def error(scores):
        exact = plain_logprobs(tiny_llama("smollm3").to(dtype).float(), ids)[range(19), ids[1:]]
        return np.abs(scores - exact).mean()

    engine = gpu_engine(tiny_llama("smollm3").to(dtype))
    ours = engine.run([Task(ids=ids, prompt_logprobs=Readout())])[0].prompt_rows.logprobs
    theirs = plain_logprobs(tiny_llama("smollm3").to(DEVICE, dtype), ids)[range(19), ids[1:]]
    assert error(ours) < 1.5 * error(theirs)


@pytest.mark.parametrize("name", ["add_and_norm", "gate", "attention", "log_softmax", "ranks"])
def test_a_wrong_kernel_is_found_at_load(monkeypatch, name):
    right = getattr(kernels, name)
    monkeypatch.setattr(kernels, name, lambda *arguments: right(*arguments) + 1)
    with pytest.raises(UnfitError, match=name), torch.inference_mode():
        gpu_runner(Network(tiny_llama("llama").to(DEVICE)), Budget(8, True, 2**24))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_no_distribution_comes_out_as_nan(bad):
    rows = torch.zeros(2, 5000, device=DEVICE)
    rows[0, 4500], rows[1, 1:] = bad, -torch.inf
    with np.errstate(all="ignore"):
        result = kernels.log_softmax(rows)
    assert result[0].isnan().all()
    assert result[1].tolist() == rows[1].tolist()


def test_the_device_is_asked_no_more_often_for_many_requests_than_for_one(monkeypatch):
    engine, reads = gpu_engine(tiny_llama("llama")), []
    get = engine.runner.arrays.get
    monkeypatch.setattr(engine.runner.arrays, "get", lambda array: reads.append(1) or get(array))
    counts = []
    for size in (1, 8):
        sampling = Sampling(top_p=0.5, frequency_penalty=1, seed=0)
        for token in range(size):
            engine.add(
                [Task(ids=[size + token], max_tokens=1, sampling=sampling, logprobs=Readout(20))]
            )
        reads.clear()
        assert len(engine.step()) == size
        counts.append(len(reads))
    assert counts[0] == counts[1]


@pytest.mark.skipif(CUDA, reason="the other tests compile them")
def test_every_program_compiles_for_a_real_card():
    script = Path(__file__).with_name("compile_for_hopper.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(set(done.stdout.split())) == 6


@on_cuda
@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "bloom"])
def test_other_architectures_run_on_the_device(kind):
    runner, tasks = build_runner(tiny_model(kind).cuda(), cache_gb=0.1), long_and_short_tasks(100)
    for task, output in zip(tasks, Engine(runner).run(tasks), strict=True):
        assert_output_matches(tiny_model(kind), task, output, 1e-3)
