"""Finds the texts that are most like another, so that each row can be shown its own examples."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_CHARACTERS = 1000
"""So much of a text is looked at."""


class SimilarTexts:
    """Likeness is the cosine of TF-IDF vectors.

    Their terms are runs of three characters, since not every language puts spaces between words.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        holders: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
        for index, text in enumerate(texts):
            for term in _terms(text):
                holders[term].append(index)
        self._holders = {term: np.asarray(indexes) for term, indexes in holders.items()}
        self._count = len(texts)
        self._lengths = np.sqrt(self._products(list(holders))).clip(min=1e-9)

    def nearest(self, text: str, count: int) -> list[int]:
        """The indexes of the `count` most like `text`, the nearest last. Earlier ones win ties."""
        likeness = self._products(_terms(text)) / self._lengths
        return list(np.argsort(-likeness, kind="stable")[:count][::-1].tolist())

    def _products(self, terms: Sequence[str]) -> np.ndarray:
        """For each text, the sum of the squared weights of those of `terms` that it holds."""
        sums = np.zeros(self._count)
        for term in terms:
            if (holders := self._holders.get(term)) is not None:
                sums[holders] += math.log((1 + self._count) / len(holders)) ** 2
        return sums


def _terms(text: str) -> list[str]:
    padded = f" {text[:_CHARACTERS].casefold()} "
    return list(dict.fromkeys(padded[start : start + 3] for start in range(len(padded) - 2)))
