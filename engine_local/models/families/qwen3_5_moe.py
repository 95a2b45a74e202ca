"""Qwen3.5 with experts, beside which every token passes through a shared one."""

from dataclasses import replace

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model, Parallel
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.families import qwen3_5
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Experts


def read(config: Config, weights: Weights) -> Model:
    config.ignore("shared_expert_intermediate_size")  # it shows in the weights

    def feed_forward(own: Weights) -> Parallel:
        experts = Experts(
            router=own.linear("gate"),
            experts=parts.experts(own / "experts", config.num_experts, config.activation()),
            chosen=config.num_experts_per_tok,
            renormalizes=True,
        )
        shared = parts.mlp(own / "shared_expert", config.activation())
        shared = replace(shared, out_gate=own.linear("shared_expert_gate"))
        return Parallel((Block(None, experts), Block(None, shared)))

    return qwen3_5.around(config, weights, feed_forward)
