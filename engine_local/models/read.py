"""From a config and named weights to blocks, by way of the file of the model's family."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from logprobe.engine_local.models import families
from logprobe.engine_local.models.blocks import Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.probe import UnfitError

FAMILIES = frozenset(module.name for module in pkgutil.iter_modules(families.__path__))


def family_of(config: Any) -> str | None:
    """The name of the file in `families` that reads this model's text part."""
    name: str = config.get_text_config().model_type.removesuffix("_text")
    return name if name in FAMILIES else None


def read_model(config: Any, named: Mapping[str, Weight]) -> Model:
    """Raises `UnfitError` unless the family accounts for every config field and every weight."""
    if (family := family_of(config)) is None:
        raise UnfitError(f"there are no kernels for the family {config.model_type}")
    fields, weights = Config(config.get_text_config()), Weights(named)
    model: Model = importlib.import_module(f"{families.__name__}.{family}").read(fields, weights)
    fields.require_all_read()
    weights.require_all_taken()
    return model


def from_transformers(model: Any) -> Model:
    """The text part of a loaded model. Its weights stay where they are, and are not copied."""
    tensors = text_tensors(model)
    weights = {id(tensor): Weight.of(tensor) for tensor in tensors.values()}
    return read_model(model.config, {name: weights[id(t)] for name, t in tensors.items()})


def text_tensors(model: Any) -> dict[str, Tensor]:
    """By the names that families use. Tied weights are one object."""
    head = model.get_output_embeddings().state_dict(prefix="lm_head.", keep_vars=True)
    return {**model.get_decoder().state_dict(keep_vars=True), **head}
