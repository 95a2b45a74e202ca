"""Times the engine on a GPU against batched transformers, both in bfloat16.

    tools/uninstalled python3 benchmarks/gpu.py [SHAPE ...]

The weights are random and the ids synthetic, so it needs no download, and only torch, triton,
transformers and numpy. `tiny --device cpu` tries the script itself anywhere.
"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from logprobe.contract import Readout, Sampling, Task
from logprobe.engine_local import Engine
from logprobe.engine_local.pytorch import build_runner

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
SHAPES = {
    "llama-3.1-8b": ("llama", [128256, 4096, 14336, 32, 32, 128], {}),
    "qwen3-0.6b": ("qwen3", [151936, 1024, 3072, 28, 16, 128], {"tie_word_embeddings": True}),
    "tiny": ("llama", [512, 64, 64, 1, 8, 32], {}),
}
NEW_TOKENS = 64


def requests(vocab, seed):
    """For each workload, its requests as lists of prompts."""
    rng = np.random.default_rng(seed)

    def ids(count):
        return rng.integers(3, vocab, count).tolist()

    def branches(stem, count, length):
        return [stem + ids(length) for _ in range(count)]

    questions = [branches(question, 4, 1) for question in branches(ids(315), 16, 61)]
    return {
        "choice": [questions[i] + questions[i + 1] for i in range(0, 16, 2)],
        "labels": [branches(text, 77, 3) for text in branches(ids(20), 3, 13)],
        "perplexity": [[ids(1000)] for _ in range(4)],
        "generate1": [[ids(32)] for _ in range(2)],
        "generate16": [branches([], 16, 32)],
    }


def with_transformers(model, prompts, generates):
    batch = torch.tensor(prompts, device=model.device)
    if not generates:
        rows = model(batch, use_cache=False).logits.float().log_softmax(-1)
        return rows.topk(5).values.cpu(), rows[:, :-1].gather(2, batch[:, 1:, None]).cpu()
    logits = model.generate(
        batch,
        attention_mask=torch.ones_like(batch),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        min_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    ).logits
    return torch.stack(logits).float().log_softmax(-1).topk(5).values.cpu()


def with_logprobe(engine, prompts, generates):
    options = (
        {"max_tokens": NEW_TOKENS}
        if generates
        else {"max_tokens": 1, "prompt_logprobs": Readout(5)}
    )
    greedy = Sampling(temperature=0)
    return engine.run(
        [Task(ids=ids, sampling=greedy, logprobs=Readout(5), **options) for ids in prompts]
    )


def timed(work, *arguments):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    work(*arguments)
    wait()
    return time.perf_counter() - start


def time_workloads(serve, server, vocab):
    """The median of three rounds after a warm-up, each on ids of its own."""
    rounds = [
        {
            name: sum(timed(serve, server, prompts, "generate" in name) for prompts in workload)
            for name, workload in requests(vocab, seed).items()
        }
        for seed in range(4)
    ]
    return {name: float(np.median([one[name] for one in rounds[1:]])) for name in rounds[0]}


def limits(device):
    """The device's best bfloat16 FLOP and bytes read, each for a second."""
    size, count = (8192, 2**31) if device == "cuda" else (256, 2**20)
    square = torch.randn(size, size, dtype=torch.bfloat16, device=device)
    flops = 2 * size**3 / min(timed(torch.mm, square, square) for _ in range(20))
    block = torch.ones(count, dtype=torch.bfloat16, device=device)
    return flops, block.nbytes / min(timed(block.sum) for _ in range(20))


def compare(shape, device, flops, bandwidth):
    kind, sizes, options = SHAPES[shape]
    options = options | dict(zip(SIZES.split(), sizes, strict=True))
    config = AutoConfig.for_model(
        kind, num_key_value_heads=8, max_position_embeddings=4096, **options
    )
    # Small, or random layers would make rounding grow until the check at load refuses the model.
    config.initializer_range = 0.005
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.inference_mode():
        theirs = time_workloads(with_transformers, model, config.vocab_size)
    torch.cuda.empty_cache()
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    engine = Engine(build_runner(model, cache_gb=8))
    ours = time_workloads(with_logprobe, engine, config.vocab_size)
    print(f"\n{shape}, on {type(engine.runner).__name__}")
    for name, own in ours.items():
        print(f"  {name}: {theirs[name] / own:.1f} times ({own:.3f} s and {theirs[name]:.3f} s)")
    print(f"  perplexity: {2 * weights * 4000 / ours['perplexity'] / flops:.0%} of the matmul rate")
    read = 2 * weights * 2 * NEW_TOKENS / ours["generate1"]
    print(f"  generate1: {read / bandwidth:.0%} of the memory bandwidth")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=list(SHAPES)[:2], help=", ".join(SHAPES))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    flops, bandwidth = limits(args.device)
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(
        f"{name}, torch {torch.__version__}: {flops / 1e12:.0f} TFLOP/s, {bandwidth / 1e9:.0f} GB/s"
    )
    for shape in args.shapes:
        compare(shape, args.device, flops, bandwidth)


if __name__ == "__main__":
    main()
