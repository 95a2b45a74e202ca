"""Tiny random GGUF files of the architectures whose caches differ, and a plain reference."""

import numpy as np

from support.gguf_files import add_tiny_vocabulary, tiny_vocabulary, writing

WINDOW = 12
SHORT_ROPE = 512
_WIDTH, _HEAD = 64, 32
_NORM, _SQUARE = (_WIDTH,), (_WIDTH, _WIDTH)
_FEED = {"ffn_norm": _NORM, "ffn_gate": _SQUARE, "ffn_up": _SQUARE, "ffn_down": _SQUARE}
_ATTENTION = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], _SQUARE)
_HEAD_NORMS = {"attn_q_norm": (_HEAD,), "attn_k_norm": (_HEAD,)}


def _gemma3(writer):
    writer.add_sliding_window(WINDOW)
    layer = _ATTENTION | _HEAD_NORMS | _FEED
    return [layer | {"post_attention_norm": _NORM, "post_ffw_norm": _NORM}] * 2, {}


def _mamba(writer):
    inner = 2 * _WIDTH
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(16)
    writer.add_ssm_time_step_rank(4)
    layer = {
        "ssm_in": (2 * inner, _WIDTH),
        "ssm_conv1d": (inner, 4),
        "ssm_conv1d.bias": (inner,),
        "ssm_x": (4 + 2 * 16, inner),
        "ssm_dt": (inner, 4),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, 16),
        "ssm_d": (inner,),
        "ssm_out": (_WIDTH, inner),
    }
    return [layer] * 2, {}


def _lfm2(writer):
    writer.add_shortconv_l_cache(3)
    writer.add_head_count_kv([0, 2])
    convolution = {
        "shortconv.conv": (_WIDTH, 3),
        "shortconv.in_proj": (3 * _WIDTH, _WIDTH),
        "shortconv.out_proj": _SQUARE,
    }
    return [convolution | _FEED, _ATTENTION | _HEAD_NORMS | _FEED], {}


def _phi3(writer):
    writer.add_rope_scaling_orig_ctx_len(SHORT_ROPE)
    layer = _ATTENTION | {"ffn_norm": _NORM, "ffn_up": (2 * _WIDTH, _WIDTH), "ffn_down": _SQUARE}
    factors = np.ones(_HEAD // 2, np.float32)
    return [layer] * 2, {"rope_factors_short": factors, "rope_factors_long": 8 * factors}


ARCHITECTURES = {"gemma3": _gemma3, "mamba": _mamba, "lfm2": _lfm2, "phi3": _phi3}
"""A sliding window, a recurrent state, a hybrid, and LongRoPE."""


def write_architecture(path, name):
    rng = np.random.default_rng(0)
    with writing(path, name) as writer:
        add_tiny_vocabulary(writer)
        writer.add_context_length(2048)
        writer.add_embedding_length(_WIDTH)
        writer.add_feed_forward_length(_WIDTH)
        writer.add_block_count(2)
        writer.add_head_count(_WIDTH // _HEAD)
        writer.add_layer_norm_rms_eps(1e-5)
        layers, given = ARCHITECTURES[name](writer)
        last_norm = "token_embd_norm" if name == "lfm2" else "output_norm"
        shapes = {"token_embd": (len(tiny_vocabulary()), _WIDTH), last_norm: _NORM}
        for index, layer in enumerate(layers):
            shapes |= {f"blk.{index}.{k}": v for k, v in (layer | {"attn_norm": _NORM}).items()}
        for tensor, shape in shapes.items():
            weight = rng.normal(tensor.endswith("norm"), 0.2, shape).astype(np.float32)
            bare = tensor.endswith(("bias", "ssm_a", "ssm_d"))
            weight = -np.abs(weight) if tensor.endswith("ssm_a") else weight
            writer.add_tensor(tensor if bare else f"{tensor}.weight", weight)
        for tensor, weight in given.items():
            writer.add_tensor(f"{tensor}.weight", weight)
    return path


def plain_llama(path, context_length):
    """From ids to their rows, by the bindings' own class: a prompt at a time, nothing cached."""
    from llama_cpp import GGML_TYPE_F32, Llama

    cache = {"type_k": GGML_TYPE_F32, "type_v": GGML_TYPE_F32}
    threads = {"n_threads": 1, "n_threads_batch": 1}
    llama = Llama(str(path), n_ctx=context_length, logits_all=True, **cache, **threads)

    def logprobs(ids):
        llama.reset()
        llama._ctx.kv_cache_clear()
        llama.eval(ids)
        logits = llama.scores[: len(ids)].astype(np.float64)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    return logprobs
