"""GPT-2: learned positions, layer norms, and weights that are stored as [inputs, outputs]."""

from logprobe.engine_local.models import parts
from logprobe.engine_local.models.blocks import Block, Model
from logprobe.engine_local.models.config import Config
from logprobe.engine_local.models.named_weights import Weights
from logprobe.engine_local.models.ops import Attention, Mlp


def read(config: Config, weights: Weights) -> Model:
    config.ignore("n_inner", "attn_pdrop", "reorder_and_upcast_attn")
    config.ignore("summary_type", "summary_use_proj", "summary_activation")  # for classifiers
    config.ignore("summary_proj_to_labels", "summary_first_dropout")
    epsilon = config.layer_norm_epsilon
    scale = config.head_size**-0.5 if config.scale_attn_weights else 1.0

    def layer(index: int) -> list[Block]:
        own = weights / "h" / index
        fused, out, up, down = (
            parts.transposed(own.linear(name))
            for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        )
        query, key, value = parts.interleaved(fused, parts=3, groups=1)
        attention = Attention(
            query=query,
            key=key,
            value=value,
            out=out,
            heads=config.n_head,
            key_heads=config.n_head,
            head_size=config.head_size,
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        mlp = Mlp(gate=None, up=up, down=down, activation=config.activation("activation_function"))
        return [
            Block(own.layer_norm("ln_1", epsilon), attention),
            Block(own.layer_norm("ln_2", epsilon), mlp),
        ]

    return Model(
        embedding=weights["wte.weight"],
        positions=weights["wpe.weight"],
        blocks=parts.blocks(config, layer),
        final_norm=weights.layer_norm("ln_f", epsilon),
        head=weights.linear("lm_head"),
    )
