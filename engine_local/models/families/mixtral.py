"""Mixtral: Mistral with experts."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Experts


def read(config: Config, weights: Weights) -> Model:
    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        attention = parts.attention(config, own / "self_attn", window=config.sliding_window)
        experts = Experts(
            router=own.linear("mlp.gate"),
            experts=parts.experts(own / "mlp.experts", config.num_experts, config.activation()),
            chosen=config.num_experts_per_tok,
            renormalizes=True,
        )
        return parts.normed(config, own, attention, experts)

    return parts.decoder(config, weights, layer)
