"""OLMo 2: a norm after each op and none before, and norms over all query and key heads."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.families import qwen3
from logprobe.engine_local.models.named_weights import Weights


def read(config: Config, weights: Weights) -> Model:
    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = qwen3.normed_attention(config, own / "self_attn", window=None)
        mlp = parts.mlp(own / "mlp", config.activation())
        return [
            Block(None, attention, own.norm("post_attention_layernorm", config.rms_norm_eps)),
            Block(None, mlp, own.norm("post_feedforward_layernorm", config.rms_norm_eps)),
        ]

    return parts.decoder(config, weights, layer)
