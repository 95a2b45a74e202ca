"""vLLM's `skip_special_tokens`: control tokens that were sampled are left out of the text."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from logprobe.contract import Generated, Tokenizer


class SpecialText:
    """Such a token keeps its entry and has no width. A call's arguments stay as they are."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._controls = set(tokenizer.controls.values())
        self._removed: Counter[int] = Counter()
        """For each job, the characters that were left out so far."""

    def removed_from(self, event: Generated) -> Generated:
        text, offsets = event.text, []
        for place, token in enumerate(event.ids):
            if event.offsets:
                offsets.append(event.offsets[place] - self._removed[event.job])
            shown = place < len(event.ids) - event.hidden and event.part != "tool_call"
            if shown and token in self._controls:
                shorter = text.replace(event.pieces[token].decode(errors="replace"), "", 1)
                self._removed[event.job] += len(text) - len(shorter)
                text = shorter
        return replace(event, text=text, offsets=offsets)
