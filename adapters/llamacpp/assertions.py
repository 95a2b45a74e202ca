"""Keeps a failed assertion in llama.cpp from ending the process while a file is being loaded.

llama.cpp checks much of a file with assertions, such as that no token occurs twice. When one fails,
it calls a callback and then aborts. So each part of loading runs on a thread of its own. There the
callback reports the failure and never returns, and that thread keeps its memory for good.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, ParamSpec, TypeVar

from logprobe.adapters.llamacpp.ggml import function
from logprobe.contract import LoadError

_log = logging.getLogger("logprobe.llamacpp")

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Thread(threading.local):
    outcome: Future[Any] | None = None


_thread = _Thread()


def surviving_assertions(load: Callable[_P, _T]) -> Callable[_P, _T]:
    """Runs `load` on a new thread, and raises `LoadError` if an assertion fails on that thread."""

    @functools.wraps(load)
    def guarded(*arguments: _P.args, **options: _P.kwargs) -> _T:
        outcome: Future[_T] = Future()

        def run() -> None:
            _thread.outcome = outcome
            try:
                outcome.set_result(load(*arguments, **options))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="logprobe-llamacpp-loading", daemon=True).start()
        try:
            return outcome.result()
        finally:
            wait([outcome])  # after Ctrl-C, the interpreter must not shut down under llama.cpp

    return guarded


def _receive(message: bytes) -> None:
    """The message starts with the path at which llama.cpp was compiled."""
    failure = re.sub(r"^.*?(?=[\w.-]+:\d+: )", "", message.decode(errors="replace")).strip()
    failure = "".join(c if c.isprintable() else " " for c in failure)
    if _thread.outcome is None:
        _log.critical("llama.cpp ends the process: %s", failure)
        return
    _thread.outcome.set_exception(
        LoadError(f"The GGUF file is damaged, or llama.cpp cannot run it ({failure}).")
    )
    threading.Event().wait()


_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_receive)
function("ggml_set_abort_callback", None, type(_callback))(_callback)
