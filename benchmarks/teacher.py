"""Times a teacher's answer for a batch of rollouts, until the client holds torch tensors.

    python benchmarks/teacher.py --vllm "vllm serve MODEL --dtype float32 --max-logprobs 32 ..."

Prompts and rollouts are separate runs of WikiText. Each run has a `cache_salt` of its own, so that
no cache answers. The servers take turns, and a ratio is the median of the rounds' ratios.
"""

import argparse
import sys
import time
import uuid
from collections import defaultdict
from contextlib import nullcontext
from statistics import median

import httpx
import orjson
import safetensors.torch
import torch
from harness import MODEL, paused_peer, serve, workloads
from transformers import AutoTokenizer

ARRAYS, OUR_JSON, VLLM = "logprobe, /v1/logprobs", "logprobe, prompt_logprobs", "vLLM"
TOP_K = 32


def rollouts(args):
    (path,) = (workloads.DATA / "wikitext2").glob("*.txt")
    ids = iter(AutoTokenizer.from_pretrained(args.model).encode(path.read_text(encoding="utf-8")))

    def take(count):
        return [next(ids) for _ in range(count)]

    prompts = [take(args.prompt_tokens) for _ in range(args.prompts)]
    return [prompt + take(args.tokens) for prompt in prompts for _ in range(args.rollouts)]


def by_arrays(client, fields, sequences, start):
    body = {"sequences": sequences, "start": start, "top_k": TOP_K}
    content = client.post("/v1/logprobs", json=fields | body).raise_for_status().content
    return safetensors.torch.load(content), len(content)


def by_json(client, fields, sequences, start):
    """What TRL's client sends. It is read with a faster parser than that one's."""
    body = {"prompt": sequences, "max_tokens": 1, "prompt_logprobs": TOP_K}
    content = client.post("/v1/completions", json=fields | body).raise_for_status().content
    own, tops = [], []
    for ids, choice in zip(sequences, orjson.loads(content)["choices"], strict=True):
        for token, cells in zip(ids[start:], choice["prompt_logprobs"][start:], strict=True):
            own.append(cells[str(token)]["logprob"])
            tops.append(sorted(cells.items(), key=lambda item: item[1]["rank"])[:TOP_K])
    tensors = {
        "logprobs": torch.tensor(own),
        "top_ids": torch.tensor([[int(token) for token, _ in top] for top in tops]),
        "top_logprobs": torch.tensor([[cell["logprob"] for _, cell in top] for top in tops]),
    }
    return tensors, len(content)


def measure(url, ask, sequences, start):
    with httpx.Client(base_url=url, timeout=3600) as client:
        model = client.get("/v1/models").json()["data"][0]["id"]
        ask(client, {"model": model}, [[500, 501, 502]], 1)
        began = time.perf_counter()
        tensors, size = ask(
            client, {"model": model, "cache_salt": uuid.uuid4().hex}, sequences, start
        )
        return {"seconds": time.perf_counter() - began, "bytes": size, "tensors": tensors}


def print_table(runs):
    print("| Server | Seconds | Times as long | MB | Largest difference |\n" + "|---" * 5 + "|")
    ours = runs[ARRAYS]
    for name, each in runs.items():
        ratio = median(a["seconds"] / b["seconds"] for a, b in zip(each, ours, strict=True))
        gap = max(
            (each[0]["tensors"][array] - ours[0]["tensors"][array]).abs().max().item()
            for array in ("logprobs", "top_logprobs")
        )
        seconds, size = median(run["seconds"] for run in each), each[0]["bytes"] / 1e6
        print(f"| {name} | {seconds:.1f} | {ratio:.2f} | {size:.2f} | {gap:.1e} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--vllm", help="the command that starts it")
    parser.add_argument("--json", action="store_true", help="also time our own prompt_logprobs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=400)
    parser.add_argument("--rollouts", type=int, default=8, help="of each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="in a rollout")
    args = parser.parse_args()
    sequences, runs = rollouts(args), defaultdict(list)
    with paused_peer(args.vllm) if args.vllm else nullcontext() as vllm_turn:
        for _ in range(args.rounds):
            turns = {ARRAYS: (serve(args.model, "--dtype", args.dtype), by_arrays)}
            if args.json:
                turns[OUR_JSON] = serve(args.model, "--dtype", args.dtype), by_json
            if vllm_turn:
                turns[VLLM] = vllm_turn(), by_json
            for name, (turn, ask) in turns.items():
                with turn as url:
                    runs[name].append(measure(url, ask, sequences, args.prompt_tokens))
                print(name, f"{runs[name][-1]['seconds']:.2f} s", file=sys.stderr, flush=True)
    print_table(runs)


if __name__ == "__main__":
    main()
