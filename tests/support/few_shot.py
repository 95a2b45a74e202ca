"""Requests as lm-eval makes them for a test with four answers, in the proportions of MMLU."""

import numpy as np

from logprobe.contract import Readout, Sampling, Task


def few_shot_requests(vocab_size, requests=3):
    """Each has two questions, which follow the same examples."""
    rng, readout = np.random.default_rng(0), Readout(1)
    examples = rng.integers(3, vocab_size, 90).tolist()

    def answers():
        question = examples + rng.integers(3, vocab_size, 18).tolist()
        options = {"max_tokens": 1, "logprobs": readout, "prompt_logprobs": readout}
        greedy = Sampling(temperature=0)
        return [Task(ids=[*question, 3 + n], sampling=greedy, **options) for n in range(4)]

    return [answers() + answers() for _ in range(requests)]
