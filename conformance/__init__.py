"""The conformance suite: judges any server over HTTP, and shares no code with ours."""

from logprobe.conformance.results import Outcome, Report, Result
from logprobe.conformance.runner import check
from logprobe.conformance.signals import CannotRunError

__all__ = ["CannotRunError", "Outcome", "Report", "Result", "check"]
