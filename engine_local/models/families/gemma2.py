"""Gemma 2: a norm before and after each op, and caps on scores and logits."""

from collections.abc import Callable
from functools import partial

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Attention


def read(config: Config, weights: Weights) -> Model:
    def attention(own: Weights, index: int) -> Attention:
        return parts.attention(
            config,
            own,
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.window(index),
            softcap=config.attn_logit_softcapping,
        )

    return around(config, weights, attention)


def around(
    config: Config, weights: Weights, attention: Callable[[Weights, int], Attention]
) -> Model:
    """All but the attention, which is where Gemma 3 differs."""
    config.require("use_bidirectional_attention", None, False)

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        norm = partial(own.norm_plus_one, epsilon=config.rms_norm_eps)
        mixer = attention(own / "self_attn", index)
        mlp = parts.mlp(own / "mlp", config.activation("hidden_activation"))
        return [
            Block(norm("input_layernorm"), mixer, norm("post_attention_layernorm")),
            Block(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        ]

    return Model(
        embedding=weights["embed_tokens.weight"],
        embedding_scale=config.hidden_size**0.5,
        blocks=parts.blocks(config, layer),
        final_norm=weights.norm_plus_one("norm", config.rms_norm_eps),
        head=weights.linear("lm_head"),
        softcap=config.final_logit_softcapping,
    )
