"""Reads a transformers model of the Llama family as plain weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logprobe.engine_local.llama import Linear, LlamaLayer, LlamaWeights, T
from logprobe.engine_local.probe import UnfitError

_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "smollm3"}


def is_llama(model: Any) -> bool:
    return model.config.model_type in _FAMILY and model.config.hidden_act == "silu"


def read_llama(
    model: Any, windows: Sequence[int | None], context_length: int, convert: Callable[[Tensor], T]
) -> LlamaWeights[T]:
    """Shares the model's memory, if `convert` does. The check at load finds what this overlooks."""
    config, trunk = model.config, model.model

    def linear(module: Any) -> Linear[T]:
        if type(module) is not nn.Linear:
            raise UnfitError(f"it has {type(module).__name__} layers")
        return Linear(convert(module.weight), None if module.bias is None else convert(module.bias))

    def layer(block: Any, window: int | None) -> LlamaLayer[T]:
        attention, normed = block.self_attn, hasattr(block.self_attn, "q_norm")
        return LlamaLayer(
            attention_norm=convert(block.input_layernorm.weight),
            query=linear(attention.q_proj),
            key=linear(attention.k_proj),
            value=linear(attention.v_proj),
            query_norm=convert(attention.q_norm.weight) if normed else None,
            key_norm=convert(attention.k_norm.weight) if normed else None,
            rotates=bool(getattr(attention, "use_rope", True)),
            window=window,
            out=linear(attention.o_proj),
            mlp_norm=convert(block.post_attention_layernorm.weight),
            gate=linear(block.mlp.gate_proj),
            up=linear(block.mlp.up_proj),
            down=linear(block.mlp.down_proj),
        )

    size = trunk.layers[0].self_attn.head_dim
    positions = torch.arange(context_length, device=model.device)[None]
    cos, sin = trunk.rotary_emb(positions.float(), positions)
    if cos.shape[-1] != size:
        raise UnfitError("it rotates only a part of each head")
    return LlamaWeights(
        embedding=convert(trunk.embed_tokens.weight),
        layers=[layer(*both) for both in zip(trunk.layers, windows, strict=True)],
        final_norm=convert(trunk.norm.weight),
        head=linear(model.lm_head),
        cos=convert(cos[0, :, : size // 2].contiguous()),
        sin=convert(sin[0, :, : size // 2].contiguous()),
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=size,
        epsilon=config.rms_norm_eps,
        scale=trunk.layers[0].self_attn.scaling,
    )
