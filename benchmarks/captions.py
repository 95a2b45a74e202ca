"""How much longer eight captions for one image take than one.

    python benchmarks/captions.py

Every request holds an image that the server has not seen, so each time includes the encoder.
"""

import argparse
import asyncio
import base64
import io
import statistics
import time

import httpx
import numpy as np
from PIL import Image

from logprobe.adapters import load_backend
from logprobe.openai_layer import create_app

CAPTIONS = [
    "A dog runs along a sandy beach.",
    "Two people are cooking in a small kitchen.",
    "Blurred patches of many colours.",
    "An old train crosses a stone bridge.",
    "Children play football in the rain.",
    "The skyline of a city at night.",
    "Some apples lie in a wooden bowl.",
    "Snow covers the top of a mountain.",
]
NEW_TOKENS = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, "seed": 0}
WORK = {
    "scored": ("/v1/likelihood", lambda count: {"candidates": CAPTIONS[:count]}),
    "sampled": ("/v1/chat/completions", lambda count: {"n": count, **NEW_TOKENS}),
}


def fresh_messages(random, detail):
    blocks = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    blocks.resize((640, 480)).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    image = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "Write a caption."}]}]


async def measure(backend, rounds, detail):
    random = np.random.default_rng(0)
    transport = httpx.ASGITransport(create_app({"model": backend}))
    async with httpx.AsyncClient(transport=transport, base_url="http://logprobe") as client:
        for name, (route, fields) in WORK.items():
            seconds = {1: [], 8: []}
            for count in [1, 8] * rounds:  # in turn, so that drift falls on both alike
                body = {"messages": fresh_messages(random, detail), **fields(count)}
                start = time.perf_counter()
                (await client.post(route, json=body)).raise_for_status()
                seconds[count].append(time.perf_counter() - start)
            one, eight = map(statistics.median, seconds.values())
            print(f"{name}: one {one:.2f} s, eight {eight:.2f} s, ratio {eight / one:.2f}")
    await backend.aclose()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--detail", choices=["low", "high"], default="low")
    options = parser.parse_args()
    asyncio.run(measure(load_backend(options.model), options.rounds, options.detail))


if __name__ == "__main__":
    main()
