"""Tries runners from the fastest down, until one gives a model's own numbers."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from logprobe.contract import LoadError
from logprobe.engine_local.probe import UnfitError
from logprobe.engine_local.runner import Runner

_log = logging.getLogger("logprobe.engine")

_R = TypeVar("_R", bound=Runner)


def first_that_serves(
    model: str, candidates: Mapping[str, Callable[[], _R]], check: Callable[[_R], None]
) -> _R:
    """The first candidate that can be made and passes `check`. Its `note` says why no earlier did.

    If there is none, raises `UnfitError` with the last one's reason. A `LoadError` is the user's
    to correct, and so ends the search.
    """
    notes: list[str] = []
    for name, make in candidates.items():
        if notes:
            _log.warning("%s", notes[-1])
            gc.collect()  # this candidate needs the memory of the last one's cache
        runner = None
        try:
            runner = make()
            check(runner)
        except LoadError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, UnfitError) else f"it fails with {error!r}"
            notes.append(f"{name} cannot serve {model}: {reason}.")
            if runner is not None:
                runner.close()
                runner = None
        else:
            runner.note = " ".join(notes) or None
            return runner
    raise UnfitError(reason)
