"""A model to score with, called like any function."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from anyio.from_thread import start_blocking_portal

from logprobe.adapters import load_backend
from logprobe.contract import (
    Backend,
    ChatPrompt,
    LogprobeError,
    Message,
    RequestError,
    TextPrompt,
)
from logprobe.contract.jobs import Image
from logprobe.contract.likelihood.candidates import Normalize, likelihood
from logprobe.scoring.files.records import TEXT
from logprobe.scoring.measures import Perplexity, measure_rows
from logprobe.scoring.perplexity import TextScore

T = TypeVar("T")

_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Ranked:
    """A candidate. `probability` is its share among those given, and `index` its place in them."""

    text: str
    probability: float
    logprob: float
    index: int


class Scorer:
    """Loads `model`, which is whatever `logprobe serve` takes, with its flags as `options`.

    A `Backend` is used as it is, and left for its owner to close. Methods block, also where an
    event loop is running, as in a notebook, and may be called from several threads.
    """

    def __init__(self, model: str | os.PathLike[str] | Backend, **options: Any) -> None:
        if isinstance(model, Backend):
            if options:
                raise TypeError("Options are for loading, and this backend is loaded already.")
            self._backend, owned = model, None
        else:
            self._backend = owned = load_backend(os.fspath(model), **options)
        # One event loop for the backend's whole life, since a connection pool belongs to its loop.
        loop = ExitStack()
        portal = self._portal = loop.enter_context(start_blocking_portal())
        atexit.register(loop.close)  # later than that, its thread could not answer
        self._resources = ExitStack()
        self._resources.callback(atexit.unregister, loop.close)
        self._resources.push(loop)
        if owned is not None:
            self._resources.callback(portal.call, owned.aclose)
        # A notebook's cell that is run again drops the old model without closing it.
        closer = threading.Thread(target=self._resources.close, daemon=True)
        self._finalizer = weakref.finalize(self, closer.start)
        self._finalizer.atexit = False

    @overload
    def score(self, texts: str) -> TextScore: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, texts: Iterable[str]) -> list[TextScore]: ...
    def score(self, texts: str | Iterable[str]) -> TextScore | list[TextScore]:
        """How likely a text is, or each of several. One that is too long is read in windows."""
        self._check_open()
        if isinstance(texts, str):
            return TextScore(**self._wait(Perplexity()(self._backend, {TEXT: texts})))
        rows = ((index, {TEXT: text}) for index, text in enumerate(texts))
        scores = []
        with closing(measure_rows(self._portal, self._backend, Perplexity(), rows)) as results:
            for index, result in results:
                if isinstance(result, LogprobeError):
                    raise type(result)(f"texts[{index}]: {result.message}", param="texts")
                scores.append(TextScore(**result))
        return scores

    def rank(
        self,
        context: str | Sequence[Mapping[str, Any]],
        candidates: Iterable[str],
        *,
        normalize: Normalize = "none",
        end_of_turn: bool = True,
    ) -> list[Ranked]:
        """The candidates, likeliest first, as the rest of a text or as the reply to messages.

        A message's `content` is a text, or a list of texts and of images as paths or bytes.
        """
        self._check_open()
        texts = [] if isinstance(candidates, str) else list(candidates)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise RequestError("'candidates' must be a list of texts.", param="candidates")
        prompt = TextPrompt(context) if isinstance(context, str) else _chat(context)
        found = self._wait(
            likelihood(self._backend, prompt, texts, end_of_turn=end_of_turn, normalize=normalize)
        )
        ranked = [Ranked(c.text, c.probability, c.logprob, c.index) for c in found.candidates]
        return sorted(ranked, key=lambda each: (-each.probability, -each.logprob))

    def close(self) -> None:
        """Frees the model's memory."""
        if self._finalizer.detach():
            self._resources.close()
            del self._backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("This Scorer has been closed.")

    def _wait(self, work: Awaitable[T]) -> T:
        """Blocks for the result. An interrupt cancels the work."""
        future = self._portal.start_task_soon(lambda: work)
        try:
            return future.result()
        finally:
            future.cancel()


def _chat(messages: Sequence[Mapping[str, Any]]) -> ChatPrompt:
    if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
        raise RequestError(
            "The context must be a text, or a list of messages that each have just a 'content' "
            f"and a 'role' among {', '.join(_ROLES)}.",
            param="context",
        )
    return ChatPrompt(messages=tuple(_message(m["role"], m["content"]) for m in messages))


def _is_message(value: object) -> bool:
    keys = {"role", "content"}
    return isinstance(value, Mapping) and value.keys() == keys and value["role"] in _ROLES


def _message(role: str, content: object) -> Message:
    parts = tuple(map(_part, content if isinstance(content, list | tuple) else [content]))
    texts = [part for part in parts if isinstance(part, str)]
    return Message(role, "\n".join(texts), parts=parts if len(texts) < len(parts) else ())


def _part(part: object) -> str | Image:
    if isinstance(part, str):
        return part
    if isinstance(part, bytes | Path):
        return Image(part if isinstance(part, bytes) else part.read_bytes())
    raise RequestError(
        f"A message holds texts, and images as a Path or bytes, not a {type(part).__name__}.",
        param="context",
    )
