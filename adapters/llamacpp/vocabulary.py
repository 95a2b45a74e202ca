"""How llama.cpp tokenises, whether in this process or in llama-server. Needs no bindings."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from logprobe.adapters.llamacpp.chat_template import TemplateTokenizer
from logprobe.contract import LoadError
from logprobe.contract.special_tokens import added_around, check_spelled_out

_SPACES = " \t\n\v\f\r"
"""C's `isspace`, by which llama.cpp strips the text beside some control tokens."""
_SAMPLE = "a"


class LlamaCppTokenizer(TemplateTokenizer):
    """A subclass sets what its vocabulary lists, and then calls this constructor for the rest."""

    def __init__(self) -> None:
        sample = self._tokenize([_SAMPLE])
        if not (added := added_around(sample, self._tokenize([_SAMPLE], add_special=True))):
            raise LoadError("The model's vocabulary cannot spell a text.")
        self.prefix_ids, self.suffix_ids = added
        self._adds_space = self.pieces[sample[0]].startswith(b" ")
        # Some vocabularies add their space to a whole text alone, and not after a control token.
        control = next(iter(self.controls), "")
        self._restarts = self._tokenize([control + _SAMPLE])[bool(control) :] == sample
        self._stripping: dict[tuple[str, str], bool] = {}

    @abstractmethod
    def _tokenize(
        self, parts: Sequence[str | int], *, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        """llama.cpp's ids for each string alone, with the ids among `parts` in their places."""

    def encode(self, text: str) -> list[int]:
        return self._tokenize([text])

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        if not self._restarts:
            return super().encode_parts(parts)
        stripped = []
        for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
            if isinstance(part, str) and self._strips(before, "{} a"):
                part = part.lstrip(_SPACES)
            if isinstance(part, str) and self._strips(after, "a {}"):
                part = part.rstrip(_SPACES)
            stripped.append(part)
        ids = self._tokenize(stripped, parse_special=False)
        check_spelled_out(self, parts, ids)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        # llama.cpp's own detokenizer also drops the spaces before punctuation, which loses text.
        pieces, added, controls = [], self._adds_space, set(self.controls.values())
        for token in ids:
            piece = self.pieces[token]
            pieces.append(piece.removeprefix(b" ") if added else piece)
            added = self._adds_space and self._restarts and token in controls
        return b"".join(pieces).decode(errors="replace")

    def _strips(self, control: str | int, place: str) -> bool:
        """Whether `control` is a token that swallows the space which `place` puts beside it."""
        if isinstance(control, str):
            return False
        key = (spelling := self._spell(control), place)
        if key not in self._stripping:
            texts = (each.format(spelling) for each in (place, place.replace(" ", "")))
            spaced, tight = (self._tokenize([text]) for text in texts)
            self._stripping[key] = spaced == tight
        return self._stripping[key]

    def _spell(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")
