"""A byte n-gram model, counted from a text file, as a logprobe backend."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from logprobe.adapters import Plugin, TokenBackend
from logprobe.contract import Backend, LoadError, Tokenizer
from logprobe.engine_local import Engine, EngineModel, FunctionRunner

END = 256
SIZE = 257


class Bytes(Tokenizer):
    """One token for each byte, and one that ends a paragraph."""

    pieces = (*(bytes([byte]) for byte in range(256)), b"<end>")
    end_ids = frozenset([END])

    def __init__(self) -> None:
        self.controls = {"<end>": END}
        self.special_tokens = {"eos_token": "<end>"}

    def encode(self, text: str) -> list[int]:
        ids = [token for part in text.split("<end>") for token in (END, *part.encode())]
        return ids[1:]

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        return [token for p in parts for token in ([p] if isinstance(p, int) else p.encode())]


class Ngrams:
    """What followed each context of fewer than `order` bytes, with Witten-Bell smoothing."""

    def __init__(self, corpus: bytes, order: int) -> None:
        self.order = order
        self.counts: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        for paragraph in corpus.split(b"\n\n"):
            ids = (*paragraph, END)
            for place, token in enumerate(ids):
                for start in range(max(0, place - order + 1), place + 1):
                    self.counts[ids[start:place]][token] += 1

    def logits(self, ids: list[int]) -> np.ndarray:
        weights = np.ones(SIZE)
        for length in range(min(self.order, len(ids) + 1)):
            if seen := self.counts.get(tuple(ids[len(ids) - length :])):
                # The more kinds of byte followed a context, the more the shorter one counts.
                weights *= len(seen) / weights.sum()
                weights[list(seen)] += list(seen.values())
        return np.log(weights)


def load(model: str, *, order: int = 5, max_model_len: int = 4096) -> Backend:
    if order < 1:
        raise LoadError("The order of an n-gram model is at least 1.")
    try:
        ngrams = Ngrams(Path(model).read_bytes(), order)
    except OSError as error:
        raise LoadError(f"Cannot read {model}: {error.strerror}.") from error
    runner = FunctionRunner(ngrams.logits, vocab_size=SIZE, context_length=max_model_len)
    return TokenBackend(EngineModel(Engine(runner)), Bytes())


plugin = Plugin(
    load=load,
    summary="A byte n-gram model, counted from a text file.",
    claims=lambda model: model.endswith(".txt"),
)
