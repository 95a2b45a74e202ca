"""OLMo 3: OLMo 2 with a window for most layers, and a RoPE for each type of layer."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights


def read(config: Config, weights: Weights) -> Model:
    epsilon = config.rms_norm_eps

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = parts.attention(
            config,
            own / "self_attn",
            window=config.window(index),
            rope=config.rope(config.layer_types[index]),
            query_norm=own.norm("self_attn.q_norm", epsilon),
            key_norm=own.norm("self_attn.k_norm", epsilon),
        )
        mlp = parts.mlp(own / "mlp", config.activation())
        return [
            Block(None, attention, own.norm("post_attention_layernorm", epsilon)),
            Block(None, mlp, own.norm("post_feedforward_layernorm", epsilon)),
        ]

    return parts.decoder(config, weights, layer)
