"""Loading a transformers model by hub id or folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from logprobe.contract import LoadError
from logprobe.contract.errors import first_sentence


def load_model(
    name: str, *, device: str = "auto", dtype: str = "auto", images: bool = False
) -> Any:
    """`dtype="auto"` is float32 on the CPU, and the stored type on a GPU. Runs no remote code.

    Without `images`, a vision model's encoder is left out where transformers can do that.
    """
    where = _device(device)
    if dtype == "auto" and where.type == "cpu":
        dtype = "float32"
    config = load_config(name)
    whole = has_vision(config) and (images or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
    loader = AutoModelForImageTextToText if whole else AutoModelForCausalLM
    try:
        loaded: Any = loader.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        model, report = loaded[0].to(where), loaded[1]
    except Exception as error:
        if "Unrecognized configuration class" in str(error):
            raise LoadError(
                f"'{name}' ({config.model_type}) is not a causal language model."
            ) from error
        raise LoadError(f"Cannot load '{name}': {first_sentence(error)}") from error
    # transformers fills in what is missing with random numbers, and would score with those.
    if missing := sorted(report["missing_keys"]):
        raise LoadError(f"'{name}' lacks weights that a causal model needs, such as {missing[0]}.")
    return model


def end_ids(model: Any) -> frozenset[int]:
    """The tokens at which the model's publisher has generation stop."""
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return frozenset([ends] if isinstance(ends, int) else ends or ())


def has_vision(config: Any) -> bool:
    """Whether this is a causal language model with an image encoder."""
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def load_config(name: str) -> Any:
    """Raises `LoadError`."""
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise LoadError(f"The folder '{name}' has no config.json, so it holds no model.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if Path(name).exists() or not isinstance(error, OSError):
            raise LoadError(f"Cannot load '{name}': {first_sentence(error)}") from error
        raise LoadError(
            f"'{name}' is neither a folder nor a model that could be fetched from the Hugging Face "
            "Hub: check the spelling and the connection, and set HF_TOKEN if it is gated."
        ) from error


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise LoadError(f"--device takes auto, cpu, cuda or cuda:N, not '{name}'.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LoadError(
            f"There is no device '{name}': torch sees {torch.cuda.device_count()} GPUs."
        )
    return device
