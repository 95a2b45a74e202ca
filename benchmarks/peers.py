"""Times logprobe against vLLM and llama-server over HTTP, and prints a table of medians.

    python benchmarks/peers.py --vllm "vllm serve MODEL --dtype float32 ..." \\
        --llama-server "llama-server -m model-f32.gguf -np 16 ..." --chart speed.svg

logprobe starts afresh for every workload, so that its cache never answers. A peer starts afresh
for every round, since vLLM takes minutes to.
"""

import argparse
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

import httpx
from chart import bars
from harness import MODEL, peer, serve, time_server, workloads
from transformers import AutoTokenizer

REWRITTEN = "choice, rewritten"


def time_rewritten(url, model, choice):
    """`choice` as a client written for vLLM would ask it: one prompt a question, four named ids."""
    prompts = choice.prompts
    letters = [prompt[-1] for prompt in prompts[:4]]
    questions = [prompt[:-1] for prompt in prompts[::4]]
    body = {"model": model, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    body |= {"logprob_token_ids": letters, "return_tokens_as_token_ids": True}
    with httpx.Client(base_url=url, timeout=1800) as client:

        def ask(batch):
            reply = client.post("/completions", json=body | {"prompt": batch}).raise_for_status()
            rows = [one["logprobs"]["top_logprobs"][0] for one in reply.json()["choices"]]
            return [row[f"token_id:{letter}"] for row in rows for letter in letters]

        ask([[500, 501, 502]])
        start = time.perf_counter()
        values = [value for i in range(0, len(questions), 2) for value in ask(questions[i : i + 2])]
        return {"seconds": time.perf_counter() - start, "mean_logprob": fmean(values)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=[REWRITTEN, *workloads.WORKLOADS])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--vllm", help="the command that starts it")
    parser.add_argument("--llama-server", help="the command that starts it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to write an SVG of the ratios to vLLM")
    args = parser.parse_args()
    encode, runs = AutoTokenizer.from_pretrained(args.model).encode, defaultdict(list)

    def measure(server, url, name):
        timer = time_rewritten if name == REWRITTEN else time_server
        workload = workloads.WORKLOADS[name.split(",")[0]](encode)
        runs[server, name].append(result := timer(f"{url}/v1", args.model, workload))
        print(server, name, result, file=sys.stderr, flush=True)

    generating = [name for name in args.workloads if name.startswith("generate")]
    peers = {"vLLM": (args.vllm, args.workloads), "llama-server": (args.llama_server, generating)}
    for _ in range(args.rounds):
        for name in args.workloads:
            with serve(args.model, "--dtype", "float32") as url:
                measure("logprobe", url, name)
        for server, (command, names) in peers.items():
            if command and names:
                with peer(command) as url:
                    for name in names:
                        measure(server, url, name)

    print("| Workload | logprobe | vLLM | llama-server | Mean logprobs |\n|---|---|---|---|---|")
    seconds = {key: median(run["seconds"] for run in each) for key, each in runs.items()}
    for name in args.workloads:
        own = seconds["logprobe", name]
        others = [seconds.get((server, name)) for server in peers]
        cells = [f"{other:.2f} s ({other / own:.1f}x)" if other else "" for other in others]
        means = [f"{each[0]['mean_logprob']:.4f}" for key, each in runs.items() if key[1] == name]
        print("|", " | ".join([name, f"{own:.2f} s", *cells, ", ".join(means)]), "|")
    if args.chart and args.vllm:
        ratios = {n: seconds["vLLM", n] / seconds["logprobe", n] for n in args.workloads}
        args.chart.write_text(bars("Times as fast as vLLM", ratios))


if __name__ == "__main__":
    main()
