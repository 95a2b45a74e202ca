"""Runs `LlamaWeights` on the kernels, by describing them as blocks."""

from __future__ import annotations

import numpy as np
import torch

from logprobe.contract.rows import Floats
from logprobe.engine_local import llama
from logprobe.engine_local.budget import Budget
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.ops import Activation, Attention, Linear, Mlp, Norm, Rope
from logprobe.engine_local.models.weight import Weight
from logprobe.engine_local.native.runner import CpuRunner


class NativeRunner(CpuRunner):
    def __init__(self, weights: llama.LlamaWeights[Floats], budget: Budget, threads: int) -> None:
        def weight(values: Floats) -> Weight:
            return Weight.of(torch.from_numpy(values))

        def linear(one: llama.Linear[Floats]) -> Linear:
            return Linear(weight(one.weight), None if one.bias is None else weight(one.bias))

        def norm(values: Floats | None) -> Norm | None:
            return None if values is None else Norm(weight(values), weights.epsilon)

        one = min(1, len(weights.cos) - 1)
        angles = np.arctan2(weights.sin[one], weights.cos[one], dtype=np.float64)
        rope, blocks = Rope(tuple(angles.tolist()), float(weights.cos[0, 0])), []
        for layer in weights.layers:
            attention = Attention(
                query=linear(layer.query),
                key=linear(layer.key),
                value=linear(layer.value),
                out=linear(layer.out),
                heads=weights.heads,
                key_heads=weights.key_heads,
                head_size=weights.head_size,
                scale=weights.scale,
                rope=rope if layer.rotates else None,
                window=layer.window,
                query_norm=norm(layer.query_norm),
                key_norm=norm(layer.key_norm),
            )
            gate, up, down = map(linear, (layer.gate, layer.up, layer.down))
            mlp = Mlp(gate=gate, up=up, down=down, activation=Activation("silu"))
            blocks += [
                Block(norm(layer.attention_norm), attention),
                Block(norm(layer.mlp_norm), mlp),
            ]
        model = Model(
            embedding=weight(weights.embedding),
            blocks=tuple(blocks),
            final_norm=Norm(weight(weights.final_norm), weights.epsilon),
            head=linear(weights.head),
        )
        super().__init__(model, budget, threads=threads)
