"""Phi-3 and Phi-4: Mistral with fused projections, which may rotate only a part of each head."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Mlp


def read(config: Config, weights: Weights) -> Model:
    config.ignore("original_max_position_embeddings")  # it shows in the RoPE
    queries = config.num_attention_heads * config.head_size
    keys = config.num_key_value_heads * config.head_size

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        query, key, value = parts.split(own.linear("self_attn.qkv_proj"), queries, keys, keys)
        attention = parts.attention(
            config,
            own / "self_attn",
            query=query,
            key=key,
            value=value,
            window=config.sliding_window,
        )
        gate, up = parts.interleaved(own.linear("mlp.gate_up_proj"), parts=2, groups=1)
        down = own.linear("mlp.down_proj")
        mlp = Mlp(gate=gate, up=up, down=down, activation=config.activation())
        return parts.normed(config, own, attention, mlp)

    return parts.decoder(config, weights, layer)
