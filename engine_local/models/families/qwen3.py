"""Qwen3: Qwen2 with a norm on each query and key head."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Attention


def read(config: Config, weights: Weights) -> Model:
    config.ignore("use_sliding_window", "max_window_layers")  # they show in layer_types

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = normed_attention(config, own / "self_attn", config.window(index))
        return parts.normed(config, own, attention, parts.mlp(own / "mlp", config.activation()))

    return parts.decoder(config, weights, layer)


def normed_attention(config: Config, weights: Weights, window: int | None) -> Attention:
    return parts.attention(
        config,
        weights,
        window=window,
        query_norm=weights.norm("q_norm", config.rms_norm_eps),
        key_norm=weights.norm("k_norm", config.rms_norm_eps),
    )
