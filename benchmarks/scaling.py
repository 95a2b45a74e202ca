"""How logprobe's time over HTTP grows: with k, with the number of questions, with a batch.

Each line compares two ways of asking. They take turns on one server, whose cache is flushed
before each, and the ratio is the median over the rounds.
"""

import argparse
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import httpx
from harness import MODEL, serve, workloads
from transformers import AutoTokenizer

CONTEXT = 2048
"""With `--cache-gb 0` also the cache's size, so that it is always full and evicting."""
_strangers = itertools.count(3000)


def seconds(url, workload, slots):
    """Until the last byte has come; parsing it is the client's time."""
    with httpx.Client(base_url=f"{url}/v1", timeout=600) as client:

        def post(body):
            client.post("/completions", json=body).raise_for_status()

        # Short prompts, because they are the cheapest way to fill the cache.
        post({"prompt": [[next(_strangers)] * 64 for _ in range(slots // 64)], "max_tokens": 1})
        start = time.perf_counter()
        with ThreadPoolExecutor(workload.concurrency) as pool:
            list(pool.map(post, workload.bodies))
        return time.perf_counter() - start


def with_k(workload, k):
    return replace(workload, bodies=[body | {"logprobs": k} for body in workload.bodies])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", help="a part of the lines' names")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    encode = AutoTokenizer.from_pretrained(args.model).encode
    pairs = {
        f"20 alternatives against none, {name}": [with_k(build(encode), k) for k in (20, 0)]
        for name, build in workloads.WORKLOADS.items()
    }
    pairs["160 questions against 16"] = [workloads.choice(encode, n=n) for n in (160, 16)]
    apart = workloads.perplexity(encode, n=16)
    together = replace(apart, bodies=[apart.bodies[0] | {"prompt": apart.prompts}])
    pairs["16 long prompts in one request against one by one"] = [together, apart]
    with serve(args.model, "--max-model-len", CONTEXT, "--cache-gb", 0) as url:
        for name, pair in pairs.items():
            if args.only in name:
                runs = [[seconds(url, one, CONTEXT) for one in pair] for _ in range(args.rounds)]
                first, second = map(median, zip(*runs, strict=True))
                ratio = median(a / b for a, b in runs)
                print(f"{name}: {ratio:.3f} ({first:.2f} s and {second:.2f} s)", flush=True)


if __name__ == "__main__":
    main()
