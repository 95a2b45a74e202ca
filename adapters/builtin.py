"""The backends that come with logprobe. They register as any plugin does, in pyproject.toml."""

from __future__ import annotations

from importlib import import_module

from logprobe.adapters.registry import Plugin
from logprobe.adapters.torch_backend import load_torch
from logprobe.contract import Backend


def _load_llamacpp(
    model: str,
    *,
    threads: int | None = None,
    gpu_layers: int | None = None,
    kv_type: str | None = None,
    max_model_len: int | None = None,
    cache_gb: float | None = None,
) -> Backend:
    given = {key: value for key, value in locals().items() if value is not None}
    backend: Backend = import_module("logprobe.adapters.llamacpp").load_llamacpp(**given)
    return backend


def _is_url(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


torch = Plugin(load=load_torch, summary="A transformers model, by hub id or folder. The default.")
llamacpp = Plugin(
    load=_load_llamacpp,
    summary="A GGUF file, as FILE.gguf or OWNER/REPO:FILE.gguf.",
    claims=lambda model: model.lower().endswith(".gguf") and not _is_url(model),
)
