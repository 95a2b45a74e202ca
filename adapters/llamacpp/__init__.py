"""GGUF models on the local engine, through llama-cpp-python's low-level bindings."""

from logprobe.adapters.llamacpp.loading import load_llamacpp

__all__ = ["load_llamacpp"]
