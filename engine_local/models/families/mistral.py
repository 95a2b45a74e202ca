"""Mistral: Llama with one window for all layers."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights


def read(config: Config, weights: Weights) -> Model:
    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = parts.attention(config, own / "self_attn", window=config.sliding_window)
        return parts.normed(config, own, attention, parts.mlp(own / "mlp", config.activation()))

    return parts.decoder(config, weights, layer)
