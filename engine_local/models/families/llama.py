"""Llama 1 to 3, and the many models that take its name, such as SmolLM2."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights


def read(config: Config, weights: Weights) -> Model:
    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = parts.attention(config, own / "self_attn")
        return parts.normed(config, own, attention, parts.mlp(own / "mlp", config.activation()))

    return parts.decoder(config, weights, layer)
