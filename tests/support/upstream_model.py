"""The model inside the fake servers: a real tokenizer, and logits that cost microseconds.

It shares no code with logprobe, so the values that it gives are an independent answer.
"""

import codecs
import functools
import zlib
from dataclasses import dataclass

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

CONTEXT = 1024
CONTROLS = ["<s>", "<|start|>", "<|end|>"]
BOS, _, END = range(3)
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CORPUS = "The capital of France is Paris, and the cat sat on the mat. Hello world, one two 😀😁 é"


def _train():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=CONTROLS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([_CORPUS], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return core


def _own_bytes(core):
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in plain]
    table = {chr(b): b for b in plain} | {chr(256 + i): b for i, b in enumerate(moved)}
    return [bytes(map(table.get, core.id_to_token(i))) for i in range(core.get_vocab_size())]


CORE = _train()
PIECES = _own_bytes(CORE)
SIZE = len(PIECES)


def save_tokenizer(folder):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=CORE, bos_token="<s>", eos_token="<|end|>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def encode(text, special=True):
    return CORE.encode(text, add_special_tokens=special).ids


def encode_chat(messages):
    turns = "".join(f"<|start|>{m['role']}\n{m['content']}<|end|>\n" for m in messages)
    return encode(f"{turns}<|start|>assistant\n")


def decode(ids):
    return b"".join(PIECES[i] for i in ids if i >= len(CONTROLS)).decode(errors="replace")


def open_character(ids):
    """The bytes at the end of `ids` that are not yet a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(b"".join(PIECES[i] for i in ids[-4:]))
    return decoder.getstate()[0]


@functools.cache
def _prior(pending):
    """Like a trained model, it writes mostly ASCII, and finishes a character that it began."""

    def weight(piece):
        try:
            codecs.getincrementaldecoder("utf-8")().decode(pending + piece)
        except UnicodeDecodeError:
            return -25
        return 3 if pending or (piece.isascii() and piece >= b" ") else -4

    return np.array([-25, -25, -25 if pending else -2, *map(weight, PIECES[3:])], float)


def logits(ids):
    noise = np.random.default_rng(zlib.crc32(np.array(ids, np.int64).tobytes()))
    return _prior(open_character(ids)) + 2 * noise.standard_normal(SIZE)


def normalized(row):
    shifted = row - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def true_row(ids):
    return normalized(logits(ids))


def best(row, k):
    """[(id, value)] of the k likeliest."""
    return [(int(i), float(row[i])) for i in np.argsort(-row, kind="stable")[:k]]


@dataclass
class Step:
    """A sampled token, with its row at each stage of the sampler."""

    token: int
    raw: np.ndarray
    edited: np.ndarray
    scaled: np.ndarray
    processed: np.ndarray
    finish: str | None


def generate(prompt, limit, p, says=None):
    """`p` has vLLM's names for the sampler's settings. None is unset.

    With `says`, each token is masked so that the reply is that text, as a format would do.
    """
    p = {name: value for name, value in p.items() if value is not None}
    ids, seed = list(prompt), p.get("seed")
    rng = np.random.default_rng(None if seed is None else seed % 2**64)
    ends = [*p.get("stop_token_ids", ()), *([] if p.get("ignore_eos") else [END])]
    forced = None if says is None else [*encode(says, False), END]
    for count in range(limit):
        row = (raw := logits(ids)).copy()
        seen, penalty = sorted(set(ids)), p.get("repetition_penalty", 1)
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        used = np.bincount(np.array(ids[len(prompt) :], int), minlength=SIZE)
        row -= used * p.get("frequency_penalty", 0) + (used > 0) * p.get("presence_penalty", 0)
        for token, bias in p.get("logit_bias", {}).items():
            row[int(token)] += bias
        if count < p.get("min_tokens", 0):
            row[ends] = -np.inf
        if forced:
            row[np.arange(SIZE) != forced[count]] = -np.inf
        temperature = p.get("temperature", 1)
        scaled = normalized(row / max(temperature or 1, 1e-5))
        cut = _truncated(scaled, p) if temperature else scaled
        token = int(np.argmax(cut + (rng.gumbel(size=SIZE) if temperature else 0)))
        ids.append(token)
        finish = "stop" if token in ends else "length" if count == limit - 1 else None
        yield Step(token, normalized(raw), normalized(row), scaled, cut, finish)
        if finish:
            return


def _truncated(row, p):
    order = np.argsort(-row)
    chances = np.exp(row[order])
    keep = np.cumsum(chances) - chances < max(p.get("top_p", 1), 1e-9)
    keep &= chances >= chances[0] * p.get("min_p", 0)
    if p.get("top_k", 0) > 0:
        keep[p["top_k"] :] = False
    row = row.copy()
    row[order[~keep]] = -np.inf
    return normalized(row)
