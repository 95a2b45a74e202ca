"""A GGUF file's own vocabulary as a `Tokenizer`."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import llama_cpp

from logprobe.adapters.llamacpp.chat_template import TemplateTokenizer
from logprobe.adapters.llamacpp.model import Model
from logprobe.contract import LoadError, RequestError

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SPACES = " \t\n\v\f\r"
"""C's `isspace`, by which llama.cpp strips the text beside some control tokens."""
_SAMPLE = "a"


class GGUFTokenizer(TemplateTokenizer):
    """llama.cpp's tokenizer, which keeps no state and may be called from any thread."""

    def __init__(self, model: Model) -> None:
        self._model = model
        vocab, ids = model.vocab, range(model.vocab_size)
        self.pieces = _read_pieces(model)
        kinds = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in ids]
        self._control_kinds = {token: kind for token, kind in enumerate(kinds) if kind & _CONTROL}
        self.controls = {self._spell(i): i for i in self._control_kinds if self.pieces[i]}
        self.end_ids = frozenset(i for i in ids if llama_cpp.llama_vocab_is_eog(vocab, i))
        unknown = (i for i, kind in enumerate(kinds) if kind & llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN)
        self._unknown = next(unknown, -1)
        roles = {
            "bos_token": llama_cpp.llama_vocab_bos(vocab),
            "eos_token": llama_cpp.llama_vocab_eos(vocab),
            "pad_token": llama_cpp.llama_vocab_pad(vocab),
            "unk_token": self._unknown,
        }
        self.special_tokens = {role: self._spell(i) for role, i in roles.items() if i in ids}
        template = llama_cpp.llama_model_chat_template(model.handle, None)
        self.chat_template = template.decode(errors="replace") if template else None

        self._unspellable = _missing_bytes(model, self.pieces)
        sample, full = self._tokenize(_SAMPLE), self._tokenize(_SAMPLE, add_special=True)
        if not sample or sample[0] not in full:
            raise LoadError(f"The vocabulary of '{model.name}' cannot spell a text.")
        start = full.index(sample[0])
        self.prefix_ids, self.suffix_ids = tuple(full[:start]), tuple(full[start + len(sample) :])
        self._adds_space = self.pieces[sample[0]].startswith(b" ")
        # Some vocabularies add their space to a whole text alone, and not after a control token.
        control = next(iter(self.controls), "")
        self._restarts = self._tokenize(control + _SAMPLE)[bool(control) :] == sample

    def encode(self, text: str) -> list[int]:
        return self._tokenize(text)

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        if not self._restarts:
            return super().encode_parts(parts)
        kinds = [0, *(self._control_kinds[p] if isinstance(p, int) else 0 for p in parts), 0]
        ids = []
        for before, part, after in zip(kinds, parts, kinds[2:], strict=False):
            if isinstance(part, int):
                ids.append(part)
                continue
            if before & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP:
                part = part.lstrip(_SPACES)
            if after & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP:
                part = part.rstrip(_SPACES)
            plain = self._tokenize(part, read_controls=False)
            if any(token in self._control_kinds and token != self._unknown for token in plain):
                return super().encode_parts(parts)  # the vocabulary's merges reach the spelling
            ids += plain
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        # llama.cpp's own detokenizer also drops the spaces before punctuation, which loses text.
        pieces, added = [], self._adds_space
        for token in ids:
            piece = self.pieces[token]
            pieces.append(piece.removeprefix(b" ") if added else piece)
            added = self._adds_space and self._restarts and token in self._control_kinds
        return b"".join(pieces).decode(errors="replace")

    def _spell(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")

    def _tokenize(
        self, text: str, *, add_special: bool = False, read_controls: bool = True
    ) -> list[int]:
        data = text.encode()
        if self._unspellable:
            self._check_spelling(text)
        room = len(data) + 8
        while True:
            ids = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self._model.vocab, data, len(data), ids, room, add_special, read_controls
            )
            if count >= 0:
                return list(ids[:count])
            room = -count

    def _check_spelling(self, text: str) -> None:
        for character in set(text):
            data = character.encode()
            if self._unspellable.intersection(data) and data not in self.pieces:
                raise RequestError(
                    f"This model's vocabulary has no token for {character!r}.", param="prompt"
                )


def _read_pieces(model: Model) -> list[bytes]:
    buffer = ctypes.create_string_buffer(64)
    pieces: list[bytes] = []
    while len(pieces) < model.vocab_size:
        # Stripping no space keeps " Ge" apart from "Ge"; `True` spells control tokens too.
        size = llama_cpp.llama_token_to_piece(
            model.vocab, len(pieces), buffer, len(buffer), 0, True
        )
        if size < 0:
            buffer = ctypes.create_string_buffer(-size)
        else:
            pieces.append(buffer.raw[:size])
    return pieces


def _missing_bytes(model: Model, pieces: Sequence[bytes]) -> frozenset[int]:
    """The bytes for which SentencePiece's fallback has no token. Meeting one ends the process."""
    if llama_cpp.llama_vocab_type(model.vocab) != llama_cpp.LLAMA_VOCAB_TYPE_SPM:
        return frozenset()
    return frozenset(range(256)).difference(piece[0] for piece in pieces if len(piece) == 1)
