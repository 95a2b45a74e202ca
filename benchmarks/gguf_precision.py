"""How far each GGUF precision is from transformers in float32, and from itself.

    python benchmarks/gguf_precision.py

Scores WikiText-2 with the tests' SmolLM2 files: once whole, and on a fresh engine a piece at a time
beside another prompt, which changes every batch and makes the cache answer.
"""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from logprobe.adapters.llamacpp.build import build_runner
from logprobe.adapters.llamacpp.model import Model
from logprobe.adapters.llamacpp.tokenizer import GGUFTokenizer
from logprobe.contract import Readout, Task
from logprobe.engine_local import Engine

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.gguf_files import SMOL, smol_gguf
from support.models import plain_logprobs, real_model
from support.server import SHARED

TOKENS, PIECE = 1000, 23
SETTINGS = [("f32", "f32"), ("f32", "f16"), ("q8_0", "f16"), ("q8_0", "q8_0"), ("q8_0", "q4_0")]


def scores(model, kv_type, requests):
    """The logprobs of the last request's last prompt."""
    with closing(build_runner(model, kv_type=kv_type, max_model_len=2 * TOKENS)) as runner:
        engine = Engine(runner)
        for prompts in requests:
            outputs = engine.run([Task(ids=ids, prompt_logprobs=Readout()) for ids in prompts])
        return outputs[-1].prompt_rows.logprobs


def main():
    text = (SHARED / "data/wikitext2/test_head.txt").read_text(encoding="utf-8")
    ids = GGUFTokenizer(Model(smol_gguf())).encode(text)[:TOKENS]
    expected = plain_logprobs(real_model(SMOL), ids)[np.arange(TOKENS - 1), ids[1:]]
    pieces = [[ids[end - 3 : end], ids[:end]] for end in range(PIECE, TOKENS + PIECE, PIECE)]
    pieces = [[prompt for prompt in prompts if prompt] for prompts in pieces]
    print("file  kv    from transformers: mean, worst   from itself: mean, worst")
    for precision, kv_type in SETTINGS:
        model = Model(smol_gguf(precision))
        whole, pieced = scores(model, kv_type, [[ids]]), scores(model, kv_type, pieces)
        gaps = np.abs(np.concatenate([whole - expected, pieced - expected])), np.abs(whole - pieced)
        figures = "   ".join(f"{gap.mean():.1e} {gap.max():.1e}" for gap in gaps)
        print(f"{precision:5} {kv_type:5} {figures}", flush=True)


if __name__ == "__main__":
    main()
