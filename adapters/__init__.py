"""Backends: the lift from tokens to text, and the loaders of real models."""

from logprobe.adapters.token_backend import TokenBackend
from logprobe.adapters.torch_backend import load_torch

__all__ = ["TokenBackend", "load_torch"]
