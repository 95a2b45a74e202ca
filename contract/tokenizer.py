"""A model's vocabulary, and its way from text to ids."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from logprobe.contract.errors import UnsupportedError


class Tokenizer(ABC):
    """Only `pieces` and `encode` are required. Methods may be called from several threads."""

    pieces: Sequence[bytes]
    """Each token's own bytes, leading space included, for every id that the model has."""
    controls: Mapping[str, int] = MappingProxyType({})
    """The control tokens, by the spelling that `encode` reads as each."""
    end_ids: frozenset[int] = frozenset()
    """The tokens that end a reply."""
    prefix_ids: tuple[int, ...] = ()
    """What `add_special_tokens` puts before a text: usually a BOS, or nothing."""
    suffix_ids: tuple[int, ...] = ()
    """What `add_special_tokens` puts after a text."""
    special_tokens: Mapping[str, str] = MappingProxyType({})
    """Spellings by role: `bos_token`, `eos_token`, `pad_token`, `unk_token`."""
    chat_template: str | None = None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Adds no special tokens, and reads a control token's spelling as that token."""

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """Encodes one text whose control tokens are given as ids. Its strings hold none."""
        raise UnsupportedError(
            "This model cannot read a control token's spelling as plain text.",
            param="allow_special_tokens",
        )

    def decode(self, ids: Sequence[int]) -> str:
        """Undoes `encode`, as far as that can be done."""
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> str:
        """Applies `chat_template` to messages in transformers' form.

        `variables` may hold `tools`.
        """
        raise UnsupportedError("This model has no chat template.", param="prompt")
