"""Sends llama.cpp's log to the logger `logprobe.llamacpp`."""

from __future__ import annotations

import atexit
import ctypes
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

_log = logging.getLogger("logprobe.llamacpp")

_LEVELS = {3: logging.WARNING, 4: logging.ERROR}
"""By ggml's level. What it calls information runs to hundreds of lines, and counts as debugging."""
_EXPECTED = (
    "failed to find a memory slot",  # the runner makes room and tries again
    "n_ctx_seq (",  # the cache holds many contexts, and is compared with one
    "using full-size SWA cache",
)


class _Thread(threading.local):
    line = b""
    level = logging.DEBUG
    errors: list[str] | None = None


_thread = _Thread()


def _receive(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if not _thread.line:
        _thread.level = _LEVELS.get(level, logging.DEBUG)
    *lines, _thread.line = (_thread.line + text).split(b"\n")
    for line in filter(None, lines):
        # A line may quote the file's own strings, which must not reach a terminal as commands.
        shown = "".join(c if c.isprintable() else " " for c in line.decode(errors="replace"))
        if _thread.level == logging.ERROR and _thread.errors is not None:
            _thread.errors.append(shown)
            _log.debug("%s", shown)
        else:
            expected = any(phrase in shown for phrase in _EXPECTED)
            _log.log(logging.DEBUG if expected else _thread.level, "%s", shown)


_callback = llama_cpp.llama_log_callback(_receive)
llama_cpp.llama_log_set(_callback, ctypes.c_void_p())
# A callback into an interpreter that is shutting down would crash it.
atexit.register(llama_cpp.llama_log_set, llama_cpp.llama_log_callback(0), ctypes.c_void_p())


@contextmanager
def collecting_errors() -> Iterator[list[str]]:
    """Holds back this thread's errors, for a caller that will report the failure itself."""
    errors: list[str] = []
    _thread.errors = errors
    try:
        yield errors
    finally:
        _thread.errors = None


def cause(errors: list[str]) -> str:
    """The first of `errors`, which is the most exact, without the function names before it."""
    if not errors:
        return "llama.cpp gave no reason"
    return errors[0].split(": ", 1)[-1].removeprefix("error loading model: ").strip(" .")[:300]
