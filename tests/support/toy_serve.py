"""`logprobe serve` with a slow toy for its model: python -m support.toy_serve serve ..."""

import time

import logprobe.adapters
from logprobe.cli.main import main
from support.toy import toy_backend, toy_logits


def _slow_logits(ids):
    time.sleep(0.005)
    return toy_logits(ids)


def _load(model, **options):
    backend = toy_backend(_slow_logits, context_length=100_000)
    close = backend.aclose

    async def close_aloud():
        await close()
        print("closed", flush=True)

    backend.aclose = close_aloud
    return backend


if __name__ == "__main__":
    logprobe.adapters.load_backend = _load
    main()
