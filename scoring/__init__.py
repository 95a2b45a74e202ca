"""Scoring texts and tables from Python, with no server."""

from logprobe.scoring.frames import calibrate, evaluate
from logprobe.scoring.labels.label import Label
from logprobe.scoring.perplexity import TextScore
from logprobe.scoring.scorer import Ranked, Scorer

__all__ = ["Label", "Ranked", "Scorer", "TextScore", "calibrate", "evaluate"]
