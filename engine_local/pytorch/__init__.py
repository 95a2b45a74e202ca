"""Runners for transformers models, on the CPU or CUDA."""

from logprobe.engine_local.pytorch.build import build_runner

__all__ = ["build_runner"]
