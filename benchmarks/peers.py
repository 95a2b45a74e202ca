"""Times logprobe beside its peers over HTTP, and prints a table of medians.

    python benchmarks/peers.py --model MODEL --dtype float32 --release ../release \\
        --vllm "vllm serve MODEL --dtype float32 ..." \\
        --llama-server "llama-server -m model-f32.gguf -np 16 ..." --chart speed.svg

A machine's speed drifts, so the servers take turns at each workload, and a ratio is the median of
the rounds' ratios. Going first can cost a few percent, so every other round reverses the order.
Every run has a `cache_salt` of its own, so that no cache answers. vLLM takes minutes to start, so
it starts once, and is paused between its turns. The others start afresh for every round.
"""

import argparse
import os
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median

import httpx
from chart import bars
from harness import MODEL, paused_peer, peer, serve, time_server, workloads
from limits import Limits, least_work
from transformers import AutoTokenizer

REWRITTEN = "choice, rewritten"
OURS, VLLM, LLAMA = "logprobe", "vLLM", "llama-server"


def time_rewritten(url, model, choice):
    """`choice` as a client written for vLLM would ask it: one prompt a question, four named ids."""
    prompts = choice.prompts
    letters = [prompt[-1] for prompt in prompts[:4]]
    questions = [prompt[:-1] for prompt in prompts[::4]]
    body = {"model": model, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    body |= {"logprob_token_ids": letters, "return_tokens_as_token_ids": True}
    body |= {"cache_salt": choice.bodies[0]["cache_salt"]}
    with httpx.Client(base_url=url, timeout=1800) as client:

        def ask(batch):
            reply = client.post("/completions", json=body | {"prompt": batch}).raise_for_status()
            rows = [one["logprobs"]["top_logprobs"][0] for one in reply.json()["choices"]]
            return [row[f"token_id:{letter}"] for row in rows for letter in letters]

        ask([[500, 501, 502]])
        start = time.perf_counter()
        values = [value for i in range(0, len(questions), 2) for value in ask(questions[i : i + 2])]
        return {"seconds": time.perf_counter() - start, "mean_logprob": fmean(values)}


def measure(url, name, workload):
    """A peer may serve another model than ours, where it cannot run that one."""
    model = httpx.get(f"{url}/v1/models", timeout=60).json()["data"][0]["id"]
    salt = {"cache_salt": uuid.uuid4().hex}
    salted = replace(workload, bodies=[body | salt for body in workload.bodies])
    return (time_rewritten if name == REWRITTEN else time_server)(f"{url}/v1", model, salted)


@contextmanager
def serve_checkout(folder, *arguments):
    """Another version of logprobe, on this environment's libraries."""
    with tempfile.TemporaryDirectory() as path:
        Path(path, "logprobe").symlink_to(folder.resolve())
        with serve(*arguments, env=os.environ | {"PYTHONPATH": path}) as url:
            yield url


def run_round(args, loads, vllm_turn, share_of_limit, order):
    """Yields each server's name, a workload's name and the result."""
    with ExitStack() as servers:
        options = args.model, "--dtype", args.dtype
        starts = {OURS: serve(*options)}
        if args.dtype != "float32":
            starts["float32"] = serve(args.model, "--dtype", "float32")
        if args.release:
            starts["release"] = serve_checkout(args.release, *options)
        if args.llama_server:
            starts[LLAMA] = peer(args.llama_server)
        urls = {server: servers.enter_context(start) for server, start in starts.items()}
        for name, workload in loads.items():
            turns = {server: nullcontext(url) for server, url in urls.items()}
            if vllm_turn:
                turns[VLLM] = vllm_turn()
            for server, turn in order(turns.items()):
                if server == LLAMA and not name.startswith("generate"):
                    continue
                with turn as url:
                    result = measure(url, name, workload)
                if server == OURS:
                    result |= share_of_limit(name, result["seconds"])
                yield server, name, result


def limit_meter(model, loads):
    """Gives a function that measures the limit of a workload that has just run, if it has one."""
    limits, work = Limits(len(os.sched_getaffinity(0))), least_work(model, loads)

    def share_of_limit(name, seconds):
        if name not in work:
            return {}
        rate = limits.matmul_rate() if name == "perplexity" else limits.bandwidth()
        time.sleep(0.3)  # until torch's threads have stopped spinning
        return {"limit": rate, "share": work[name] / seconds / rate}

    return share_of_limit


def ratio(runs, server, name):
    pairs = zip(runs[server, name], runs[OURS, name], strict=True)
    return median(theirs["seconds"] / ours["seconds"] for theirs, ours in pairs)


def print_table(runs, names):
    def middle(server, name, field="seconds"):
        return median(run[field] for run in runs[server, name])

    peers = list(dict.fromkeys(server for server, _ in runs if server != OURS))
    heads = ["Workload", OURS, *peers, "Share of the limit", "Mean logprobs"]
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for name in names:
        cells = [name, f"{middle(OURS, name):.2f} s"]
        for server in peers:
            ran = (server, name) in runs
            cells.append(
                f"{middle(server, name):.2f} s ({ratio(runs, server, name):.2f}x)" if ran else ""
            )
        cells.append("")
        if "share" in runs[OURS, name][0]:
            share, limit = middle(OURS, name, "share"), middle(OURS, name, "limit") / 1e9
            cells[-1] = f"{share:.0%} of {limit:.0f} {'GFLOP' if name == 'perplexity' else 'GB'}/s"
        means = [f"{each[0]['mean_logprob']:.4f}" for key, each in runs.items() if key[1] == name]
        print("|", " | ".join([*cells, ", ".join(means)]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[REWRITTEN, *workloads.WORKLOADS])
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--dtype", default="float32", help="any other also runs beside float32")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier logprobe")
    parser.add_argument("--vllm", help="the command that starts it")
    parser.add_argument("--llama-server", help="the command that starts it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to write an SVG of the ratios to vLLM")
    args = parser.parse_args()
    encode, runs = AutoTokenizer.from_pretrained(args.model).encode, defaultdict(list)
    loads = {name: workloads.WORKLOADS[name.split(",")[0]](encode) for name in args.workloads}
    share_of_limit = limit_meter(args.model, loads)
    with paused_peer(args.vllm) if args.vllm else nullcontext() as vllm_turn:
        for order in islice(cycle([iter, reversed]), args.rounds):
            for server, name, result in run_round(args, loads, vllm_turn, share_of_limit, order):
                runs[server, name].append(result)
                print(server, name, result, file=sys.stderr, flush=True)
    print_table(runs, args.workloads)
    if args.chart and args.vllm:
        ratios = {name: ratio(runs, VLLM, name) for name in args.workloads}
        args.chart.write_text(bars("Times as fast as vLLM", ratios))


if __name__ == "__main__":
    main()
