"""A transformers config that notes which fields a family reads, so that none is overlooked."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from logprobe.engine_local.models.ops import Activation, Rope
from logprobe.engine_local.probe import UnfitError

_NO_ARITHMETIC = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "use_cache"),
    *("initializer_range", "attention_dropout", "resid_pdrop", "embd_pdrop", "pretraining_tp"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}
_SHOWN_BY_WEIGHTS = {
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings"),
}
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu", "gelu_python"), Activation("gelu")),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Activation("gelu_tanh")),
}
_ROPE_TYPES = {"linear", "dynamic", "yarn", "longrope", "llama3", "proportional"}
"""Those whose frequencies are fixed within the context that is served."""


class Config:
    """Any attribute that is not defined here is the field of that name."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._known = _NO_ARITHMETIC | _SHOWN_BY_WEIGHTS
        self._ropes: dict[str | None, Rope] = {}

    def __getattr__(self, name: str) -> Any:
        self._known.add(name)
        return getattr(self._config, self._config.attribute_map.get(name, name))

    def ignore(self, *names: str) -> None:
        """For fields that serve training, or that show in other fields or in the weights."""
        self._known.update(names)

    def require(self, name: str, *allowed: object) -> None:
        if (value := getattr(self, name)) not in allowed:
            raise UnfitError(f"its config sets {name} to {value!r}")

    def require_all_read(self) -> None:
        """Refuses a field that is off its default and that the family never asked for.

        A field that transformers does not declare for this model changes nothing there either,
        except for `is_causal`, which every model obeys.
        """
        config = self._config
        known = {config.attribute_map.get(name, name) for name in self._known}
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        for name, default in (defaults | {"is_causal": True}).items():
            name = config.attribute_map.get(name, name)
            if name not in known and vars(config).get(name, default) != default:
                raise UnfitError(f"its config sets {name} to {vars(config)[name]!r}")
        if config.is_heterogeneous and "per_layer_config" not in known:
            raise UnfitError("its config sets per_layer_config")

    @property
    def layers(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def head_size(self) -> int:
        return int(getattr(self, "head_dim", None) or self.hidden_size // self.num_attention_heads)

    def activation(self, field: str = "hidden_act") -> Activation:
        self.require(field, *_ACTIVATIONS)
        return _ACTIVATIONS[getattr(self, field)]

    def layer_type(self, index: int, *allowed: str) -> str:
        """One of `allowed`, or "full_attention"."""
        kind: str = self.layer_types[index]
        if kind not in ("full_attention", *allowed):
            raise UnfitError(f"it has layers of the type {kind!r}")
        return kind

    def window(self, index: int) -> int | None:
        """For a model whose `layer_types` say which layers have the window."""
        window: int | None = self.sliding_window
        return None if self.layer_type(index, "sliding_attention") == "full_attention" else window

    def rope(self, layer_type: str | None = None, *, partial: bool = False) -> Rope:
        """One object for all layers of a type. `partial` obeys `partial_rotary_factor`."""
        if layer_type not in self._ropes:
            self._ropes[layer_type] = self._read_rope(layer_type, partial)
        return self._ropes[layer_type]

    def _read_rope(self, layer_type: str | None, partial: bool) -> Rope:
        config, options = self._config, self.rope_parameters
        if layer_type is not None:
            config, options = config.per_layer_config[layer_type], options[layer_type]
        kind, factor = options["rope_type"], 1.0
        if kind == "default":
            share = options.get("partial_rotary_factor", 1) if partial else 1
            size = int(Config(config).head_size * share)
            frequencies = 1 / options["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        elif kind in _ROPE_TYPES:
            frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        else:
            raise UnfitError(f"its config sets rope_type to {kind!r}")
        return Rope(tuple(frequencies.tolist()), float(factor))
