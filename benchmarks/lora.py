"""What adapters cost on a real server, and whether its values stay right while weights are swapped.

    python benchmarks/lora.py [MODEL]

Needs peft and psutil.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import torch
from harness import MODEL, serve

from support.lora import save_adapter
from support.models import plain_logprobs, real_model

RANK, STREAMS, SWAPS = 16, 16, 20
_rng = np.random.default_rng(0)


def post(client, route, **body):
    return client.post(route, json=body).raise_for_status()


def load(client, name, folder):
    body = {"lora_name": name, "lora_path": folder, "load_inplace": True}
    return post(client, "/v1/load_lora_adapter", **body)


def generate(client, name, prompt=8, tokens=32):
    """A stream's version, its ids with the prompt's, and the logprobs of the new ones."""
    ids, values = _rng.integers(3, 2000, prompt).tolist(), []
    body = {"max_tokens": tokens, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    reply = post(client, "/v1/completions", model=name, prompt=ids, stream=True, **body)
    for line in filter(None, reply.text.removesuffix("data: [DONE]\n\n").split("\n\n")):
        if (choice := json.loads(line[6:])["choices"][0])["logprobs"]:
            ids, values = ids + choice["token_ids"], values + choice["logprobs"]["token_logprobs"]
    assert len(values) == tokens
    return reply.headers["X-Weights-Version"], ids, values


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure_costs(client, pool, rounds):
    (server,) = psutil.Process().children()
    before = server.memory_info().rss
    times = [seconds(lambda n=name: load(client, n, "0")) for name in "abcd"]
    size = (server.memory_info().rss - before) / 4 / 2**20
    print(f"An adapter loads in {statistics.median(times):.2f} s, and takes {size:.0f} MiB.")
    cases = {
        "A prompt of 1,024 tokens": (1, 1024, 1),
        "One stream of 32 tokens": (1, 8, 32),
        f"{STREAMS} streams of 32 tokens": (STREAMS, 8, 32),
    }
    for title, (count, *sizes) in cases.items():
        ways = {"base": ["base"] * count, "one adapter": "a" * count}
        ways |= {"four adapters": "abcd" * (count // 4)} if count > 1 else {}
        times = {way: [] for way in ways}
        for _ in range(rounds):
            for way, names in ways.items():
                jobs = [(client, name, *sizes) for name in names]
                times[way].append(
                    seconds(lambda j=jobs: [*pool.map(generate, *zip(*j, strict=True))])
                )
        print(title + ":", ", ".join(f"{w} {statistics.median(t):.2f} s" for w, t in times.items()))


def swap_under_load(client, pool, models):
    """Swaps the base and an adapter by turns. The adapter is loaded while the first base serves."""
    truth, done, base_times = {}, threading.Event(), []

    def swap(number):
        folder = ["first", "0", "1", "second"][number % 4]
        if folder.isdigit():
            reply = load(client, "a", folder)
        else:
            reply = post(client, "/update_weights_from_disk", model_path=folder)
            base_times.append(reply.elapsed.total_seconds())
        truth[reply.headers["X-Weights-Version"]] = models[folder]

    def stream(name):
        return [generate(client, name) for _ in iter(done.is_set, True)]

    swap(0), swap(1)
    streams = pool.map(stream, ["base", "a"] * (STREAMS // 2))
    try:
        for number in range(2, 2 + SWAPS):
            swap(number)
    finally:
        done.set()
    idle, busy = base_times[0], statistics.median(base_times[1:])
    print(f"The base reloads in {idle:.2f} s, and in {busy:.2f} s under {STREAMS} streams.")
    replies, worst = [reply for some in streams for reply in some], 0
    for version, ids, values in replies:
        rows = plain_logprobs(truth[version], ids)[np.arange(len(ids) - 1), ids[1:]]
        worst = max(worst, np.abs(rows[-len(values) :] - values).max())
    versions = len({version for version, *_ in replies})
    print(
        f"{SWAPS} swaps: {len(replies)} replies from {versions} versions, at most {worst:.1e} off."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(STREAMS) as pool:
        models = {name: real_model(arguments.model) for name in ("first", "second")}
        for weight in models["second"].parameters():
            weight.data = (weight.data + 0.003 * torch.randn_like(weight)).bfloat16().float()
        for name, model in [*models.items()]:
            model.save_pretrained(Path(root, name))
        for seed in range(2):
            options = {"r": RANK, "lora_alpha": 2 * RANK, "size": 0.02}
            models[str(seed)] = save_adapter(
                models["first"], Path(root, str(seed)), seed, **options
            )
        flags = "--served-model-name", "base", "--weights-dir", root, "--api-key", "key"
        with serve(arguments.model, *flags, "--cache-gb", 0.5) as url:
            headers = {"Authorization": "Bearer key"}
            with httpx.Client(base_url=url, headers=headers, timeout=600) as client:
                if arguments.rounds:
                    measure_costs(client, pool, arguments.rounds)
                swap_under_load(client, pool, models)


if __name__ == "__main__":
    main()
