"""How a server holds up, on loopback.

python benchmarks/load.py fairness   a one-token request during a 3,000-token scoring
python benchmarks/load.py crowd      2,000 requests from 64 clients, on a tiny random model
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.load import alone, metrics, mixed_requests, together
from support.server import serve


def mebibytes():
    """The server's resident memory."""
    (server,) = psutil.Process().children()
    return server.memory_info().rss / 2**20


def fairness():
    rng = np.random.default_rng(0)
    with serve() as url, httpx.Client(base_url=url, timeout=120) as client:

        def timed(tokens, **body):
            body["prompt"] = rng.integers(100, 40_000, tokens).tolist()
            began = time.perf_counter()
            client.post("/v1/completions", json=body).raise_for_status()
            return time.perf_counter() - began

        timed(8, max_tokens=1)
        before = peak = mebibytes()
        print(f"one token, alone: {timed(8, max_tokens=1):.2f} s")
        with ThreadPoolExecutor() as pool:
            scoring = pool.submit(timed, 3000, max_tokens=0, echo=True, logprobs=5)
            while not scoring.done():
                peak = max(peak, mebibytes())
                time.sleep(0.005)
            whole = scoring.result()
            print(
                f"the scoring, alone: {whole:.2f} s, and {peak - before:.0f} MiB more at its peak"
            )
            scoring, waits = pool.submit(timed, 3000, max_tokens=0, echo=True, logprobs=5), []
            while not scoring.done():
                waits.append(timed(8, max_tokens=1))
                time.sleep(rng.uniform(0, whole / 10))
        for name, wait in (("median", np.median(waits)), ("longest", max(waits))):
            print(
                f"{name} of {len(waits)} during it: {wait:.2f} s, {wait / whole:.0%} of the scoring"
            )


def crowd():
    from support.models import tiny_model
    from support.tokenizers import sentencepiece

    tokenizer = sentencepiece()
    requests = mixed_requests(2000, seed=0, vocab=len(tokenizer), longest=200)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(folder)
        with serve(folder, "--cache-gb", 0) as url, httpx.Client(base_url=url) as client:
            expected = alone(url, requests)
            for first in range(0, len(requests), 500):
                part = slice(first, first + 500)
                outcomes, worst = together(
                    url, requests[part], expected[part], clients=64, seed=first
                )
                print(f"{dict(outcomes)}, within {worst:.1e}, {mebibytes():.0f} MiB")
            time.sleep(1)
            seen = metrics(client)
    for name in ("cache_slots", "cache_slots_pinned", "requests_in_flight", "choices_waiting"):
        print(f"{name}: {seen[f'logprobe_{name}']:.0f}")


if __name__ == "__main__":
    {"fairness": fairness, "crowd": crowd}.get("".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
