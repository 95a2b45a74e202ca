"""Qwen2 and 2.5: Llama with biases, and a window for some layers."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights


def read(config: Config, weights: Weights) -> Model:
    config.ignore("use_sliding_window", "max_window_layers")  # they show in layer_types

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = parts.attention(config, own / "self_attn", window=config.window(index))
        return parts.normed(config, own, attention, parts.mlp(own / "mlp", config.activation()))

    return parts.decoder(config, weights, layer)
