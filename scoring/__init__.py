"""Scoring texts and files from Python, with no server."""

from logprobe.scoring.perplexity import TextScore
from logprobe.scoring.scorer import Ranked, Scorer

__all__ = ["Ranked", "Scorer", "TextScore"]
