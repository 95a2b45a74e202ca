"""Compiles every program for an H100 as a real launch would, on a machine with no GPU.

The interpreter runs them as Python, and so lets through what only the compiler refuses.
"""

import functools
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from logprobe.engine_local.gpu import kernels
from logprobe.engine_local.gpu.layer import Heads
from logprobe.engine_local.gpu.plan import Layout

SHARED_MEMORY = 99 * 1024
"""The least among the cards since Ampere."""

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)


def compile_only(program, grid, *arguments, **options):
    compiled = program.run(*arguments, grid=grid, warmup=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY
    print(compiled.name)


triton.JITFunction.__getitem__ = lambda self, grid: functools.partial(compile_only, self, grid)

rows = torch.zeros(2, 4096, dtype=torch.bfloat16)
kernels.add_and_norm(rows.float(), rows, rows[0], 1e-5)
kernels.gate(rows)
kernels.log_softmax(rows.float())
kernels.ranks(rows.float(), torch.tensor([0]), torch.tensor([0]))
for dtype, group, tile_size in [
    (torch.bfloat16, 4, 64),
    (torch.float16, 1, 16),
    (torch.float32, 3, 16),
]:
    pool, table = torch.zeros(4, 8, 128, dtype=dtype), torch.zeros(4, 64)
    layer = Heads(
        keys=pool,
        values=pool,
        norms=pool[0, :2] if group > 1 else None,
        cos=table,
        sin=table,
        rotates=True,
        window=8192,
        epsilon=1e-5,
        scale=0.1,
    )
    plan = Layout(2, 1, tile_size).read(torch.zeros(64, dtype=torch.long))
    kernels.attention(torch.zeros(2, (group + 2) * 1024, dtype=dtype), layer, plan)
