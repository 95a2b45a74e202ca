"""GPT-NeoX and Pythia: attention beside the MLP, rotating only a part of each head."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model, Parallel
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Mlp


def read(config: Config, weights: Weights) -> Model:
    config.ignore("hidden_dropout", "classifier_dropout", "is_decoder")
    epsilon, heads = config.layer_norm_eps, config.num_attention_heads

    def layer(index: int) -> list[Block]:
        own = weights / "layers" / index
        fused = own.linear("attention.query_key_value")
        query, key, value = parts.interleaved(fused, parts=3, groups=heads)
        attention = parts.attention(
            config,
            own / "attention",
            query=query,
            key=key,
            value=value,
            out=own.linear("attention.dense"),
            key_heads=heads,
        )
        up, down = own.linear("mlp.dense_h_to_4h"), own.linear("mlp.dense_4h_to_h")
        mlp = Mlp(gate=None, up=up, down=down, activation=config.activation())
        both = [
            Block(own.layer_norm("input_layernorm", epsilon), attention),
            Block(own.layer_norm("post_attention_layernorm", epsilon), mlp),
        ]
        return [Block(None, Parallel(tuple(both)))] if config.use_parallel_residual else both

    return Model(
        embedding=weights["embed_in.weight"],
        blocks=parts.blocks(config, layer),
        final_norm=weights.layer_norm("final_layer_norm", epsilon),
        head=weights.linear("lm_head"),
    )
