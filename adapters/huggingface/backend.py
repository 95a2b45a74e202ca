"""A transformers model on the local engine, as a backend."""

from __future__ import annotations

from typing import Literal

from logprobe.adapters.extras import require
from logprobe.adapters.token_backend import TokenBackend
from logprobe.engine_local import Engine, EngineModel


def load_torch(
    model: str,
    *,
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    max_model_len: int | None = None,
    cache_gb: float | None = None,
) -> TokenBackend:
    """Loads a causal language or vision model by hub id or folder. Raises `LoadError`."""
    require("torch", "torch", "transformers", "jinja2", "PIL")
    from logprobe.adapters.huggingface.images import load_images
    from logprobe.adapters.huggingface.tokenizer import HFTokenizer, load_tokenizer
    from logprobe.engine_local.pytorch import build_runner
    from logprobe.engine_local.pytorch.vision_build import build_vision_runner
    from logprobe.engine_local.pytorch.weights import end_ids, has_vision, load_config, load_model

    config = load_config(model)
    images = load_images(model, config) if has_vision(config) else None
    network = load_model(model, device=device, dtype=dtype, images=images is not None)
    ends = end_ids(network)
    if images is None:
        runner = build_runner(network, max_model_len=max_model_len, cache_gb=cache_gb)
        tokenizer = load_tokenizer(model, vocab_size=runner.vocab_size, end_ids=ends)
    else:
        runner = build_vision_runner(
            network, images.sample, max_model_len=max_model_len, cache_gb=cache_gb
        )
        tokenizer = HFTokenizer(images.tokenizer, vocab_size=runner.vocab_size, end_ids=ends)
    return TokenBackend(EngineModel(Engine(runner)), tokenizer, images)
