"""Tiny models in sizes that the kernels take, and prompts that reach every branch of them."""

import numpy as np

from logprobe.contract import Readout, Sampling, Task
from support.models import VOCAB, tiny_model

_WINDOWS = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
_SCALED = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
_SCALED |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LLAMAS = {
    "llama": ("llama", {"rope_parameters": _SCALED, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 5, "num_key_value_heads": 4, "head_dim": 64}),
    "qwen2": ("qwen2", _WINDOWS | {"sliding_window": 70, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "hidden_size": 96, "num_attention_heads": 6}),
}


def tiny_llama(name):
    kind, options = LLAMAS[name]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    model = tiny_model(kind, max_position_embeddings=512, **(sizes | options))
    for label, weight in model.named_parameters():
        if "norm" in label:
            weight.data.uniform_(0.3, 0.9)
    return model


def long_and_short_tasks(length):
    ids = np.random.default_rng(2).integers(3, VOCAB, length + 40).tolist()
    prompts = [ids[:length], ids[: length - 9] + ids[-3:], [*ids[:66], 1], ids[-20:], ids[:1]]
    greedy, k = Sampling(temperature=0), Readout(5)
    return [
        Task(ids=prompt, max_tokens=3, sampling=greedy, logprobs=k, prompt_logprobs=k)
        for prompt in prompts
    ]
