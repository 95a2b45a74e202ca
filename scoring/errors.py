"""Failures that concern a user's files."""

from __future__ import annotations

from logprobe.contract import LogprobeError


class FileError(LogprobeError):
    """A file cannot be read or written as it is, and no row of it is to blame."""


def quoted(text: str, limit: int = 60) -> str:
    """A user's text for a message: short, and with nothing that a terminal would obey."""
    return repr(text if len(text) <= limit else text[: limit - 1] + "…")
