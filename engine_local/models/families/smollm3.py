"""SmolLM3: Llama with some layers that do not rotate."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights


def read(config: Config, weights: Weights) -> Model:
    config.ignore("use_sliding_window", "no_rope_layer_interval")  # they show in the lists

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        # Despite the list's name, a 1 in it means that the layer rotates.
        rope = config.rope() if config.no_rope_layers[index] else None
        attention = parts.attention(
            config, own / "self_attn", rope=rope, window=config.window(index)
        )
        return parts.normed(config, own, attention, parts.mlp(own / "mlp", config.activation()))

    return parts.decoder(config, weights, layer)
