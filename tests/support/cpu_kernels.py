"""Drives the CPU kernels step by step, with no engine in between."""

import platform

import numpy as np
import torch

from logprobe.engine_local.core.budget import Budget
from logprobe.engine_local.core.step import Packed
from logprobe.engine_local.models.ops import Linear
from logprobe.engine_local.runners.cpu.declarations import constant, structure
from logprobe.engine_local.runners.cpu.library import load_library
from logprobe.engine_local.runners.cpu.matrices import Matrices
from logprobe.engine_local.runners.cpu.memory import Arena
from logprobe.engine_local.runners.cpu.runner import CpuRunner
from support.plain_blocks import from_transformers

NATIVE = "-march=native" if platform.machine() == "x86_64" else ""


class Product:
    """Multiplies rows by one matrix."""

    def __init__(self, weight, dtype=torch.float32):
        self._library = load_library()
        self._matrices = Matrices(self._library, Arena(), 2, dtype)
        self.matrix = self._matrices.matrix(Linear(weight))
        self.bits = 8 * self._library.call("matrix_bytes", self.matrix) / np.prod(weight.shape)
        self.by_integers = self.matrix.arithmetic == constant("BY_INTEGERS")

    def __call__(self, rows, threads=1):
        result = np.full((len(rows), self.matrix.outputs), np.nan, np.float32)
        arguments = structure("Activation"), rows, np.arange(len(rows)), len(rows), result
        self._library.call("project_picked", threads, self.matrix, *arguments)
        return result


def activations(inputs, count=60):
    return np.random.default_rng(1).standard_normal((count, inputs), np.float32)


def cpu_runner(model, *, context=512, cache_bytes=2**24, threads=1, **options):
    return CpuRunner(
        from_transformers(model), Budget(context, True, cache_bytes), threads=threads, **options
    )


def packed(*segments):
    """Each segment is (ids, path, start, state_from, state_to)."""
    ids, paths, starts, state_from, state_to = zip(*segments, strict=True)
    depths = [np.arange(start, len(path)) for path, start in zip(paths, starts, strict=True)]

    def new(lists):
        return np.concatenate([np.array(one)[own] for one, own in zip(lists, depths, strict=True)])

    return Packed(
        ids=new(ids),
        depths=np.concatenate(depths),
        positions=np.concatenate(depths),
        slots=new(paths),
        token_starts=np.cumsum([0, *map(len, depths)]),
        paths=np.concatenate(paths),
        path_starts=np.cumsum([0, *map(len, paths[:-1])]),
        state_from=np.array(state_from),
        state_to=np.array(state_to),
    )


def forward(runner, *segments):
    """The logprobs of the segments' new nodes."""
    batch = packed(*segments)
    runner.forward(batch)
    return runner.arrays.log_softmax(runner.logits(batch.slots))


def score(runner, ids, ends=None):
    """The logprobs after each of `ids`, computed in steps that stop at `ends`."""
    ends = [*(ends or []), len(ids)]
    steps = zip([0, *ends], ends, strict=False)
    return np.concatenate(
        [forward(runner, (ids[:b], range(b), a, 0 if a else -1, 0)) for a, b in steps]
    )
