"""Prompts that reach every branch of the kernels."""

import numpy as np

from logprobe.contract import Readout, Sampling, Task
from support.models import VOCAB


def long_and_short_tasks(length):
    ids = np.random.default_rng(2).integers(3, VOCAB, length + 40).tolist()
    prompts = [ids[:length], ids[: length - 9] + ids[-3:], [*ids[:66], 1], ids[-20:], ids[:1]]
    greedy, k = Sampling(temperature=0), Readout(5)
    return [
        Task(ids=prompt, max_tokens=3, sampling=greedy, logprobs=k, prompt_logprobs=k)
        for prompt in prompts
    ]
