"""Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE for each type of layer."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.families import gemma2
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Attention


def read(config: Config, weights: Weights) -> Model:
    def attention(own: Weights, index: int) -> Attention:
        return parts.attention(
            config,
            own,
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.window(index),
            rope=config.rope(config.layer_types[index]),
            query_norm=own.norm_plus_one("q_norm", config.rms_norm_eps),
            key_norm=own.norm_plus_one("k_norm", config.rms_norm_eps),
        )

    return gemma2.around(config, weights, attention)
