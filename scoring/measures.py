"""Rows in, results out. Nothing here knows of files, and a measure can be pickled."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal

from logprobe.contract import (
    Backend,
    ChatPrompt,
    LogprobeError,
    Message,
    ModelError,
    Prompt,
    RequestError,
    TextPrompt,
    UnsupportedError,
)
from logprobe.contract.likelihood.candidates import Normalize, likelihood
from logprobe.contract.likelihood.seams import PlainPrompt
from logprobe.scoring.errors import quoted
from logprobe.scoring.files.charsets import UNDECODED
from logprobe.scoring.files.records import TEXT, Number, matches
from logprobe.scoring.perplexity import TextScore, score_text
from logprobe.scoring.template import LABELS, columns_in, fill

T = TypeVar("T")
Row = Mapping[str, Any]
Result = dict[str, Any]

CHAT_TEMPLATE = "Which one of these labels fits the text? {labels}\n\nText: {text}"
PLAIN_TEMPLATE = "Each text has one of these labels: {labels}\n\nText: {text}\nLabel:"

# Enough to fill the engine's steps. More would only make every row finish later.
_MOST_ROWS = 64
_MOST_CHARACTERS = 16_000


@dataclass(frozen=True)
class Perplexity:
    """How likely the text in `column` is."""

    column: str = TEXT

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(field.name for field in fields(TextScore))

    def weight(self, row: Row) -> int:
        """About how many characters the model will read."""
        return _characters(row, self.inputs)

    async def __call__(self, backend: Backend, row: Row) -> Result:
        return asdict(await score_text(backend, _cell(row, self.column)))


@dataclass(frozen=True, kw_only=True)
class Classification:
    """Which of `labels` follows `template`, whose `{text}` is the row's `column`."""

    labels: tuple[str, ...]
    column: str = TEXT
    template: str | None = None
    chat: bool = True
    """Use the model's chat template, if it has one."""
    normalize: Normalize = "none"

    def __post_init__(self) -> None:
        if len(self.labels) < 2 or not all(self.labels):
            raise RequestError("There must be two labels or more, none empty.", param="labels")
        label, count = Counter(self.labels).most_common(1)[0]
        if count > 1:
            raise RequestError(f"The label {quoted(label)} is listed twice.", param="labels")
        if not self.inputs:
            raise RequestError("The template has no {text}, nor any other column in braces.")
        if self.column != TEXT and self.column not in self.inputs:
            raise RequestError(f"The template has no {{text}} for {quoted(self.column)} to fill.")

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._places.values())

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("best_label", "total_logprob", *(f"p({label})" for label in self.labels))

    @property
    def _places(self) -> dict[str, str]:
        names = (TEXT,) if self.template is None else columns_in(self.template)
        return {name: self.column if name == TEXT else name for name in names}

    def weight(self, row: Row) -> int:
        return _characters(row, self.inputs) + sum(len(label) + 8 for label in self.labels)

    async def __call__(self, backend: Backend, row: Row) -> Result:
        values = {name: _cell(row, column) for name, column in self._places.items()}
        if not any(value.strip() for value in values.values()):
            raise RequestError("The text is empty.")
        values[LABELS] = ", ".join(self.labels)
        context: Prompt
        if self.chat and backend.capabilities.chat:
            text = fill(self.template or CHAT_TEMPLATE, values)
            context, answers = ChatPrompt(messages=(Message("user", text),)), list(self.labels)
        else:
            context = _plain_prompt(backend, self.template or PLAIN_TEMPLATE, values)
            gap = "" if context.text[-1].isspace() else " "
            # The line's end does for a label what the turn's end does in a chat: without it
            # "card" could never lose to "card payment".
            answers = [f"{gap}{label}\n" for label in self.labels]
        try:
            found = await likelihood(backend, context, answers, normalize=self.normalize)
        except UnsupportedError as error:
            if isinstance(context, ChatPrompt) and error.param in ("prompt", "end_of_turn"):
                message = "This model cannot score a whole reply in a chat, so pass --no-chat."
                raise UnsupportedError(message, param="chat") from error
            raise
        shares = [candidate.probability for candidate in found.candidates]
        if not any(shares):
            raise ModelError("The model gave every label probability zero.")
        results = (self.labels[found.best], found.total_logprob, *shares)
        return dict(zip(self.outputs, results, strict=True))


Measure = Perplexity | Classification


def measure_rows(
    portal: BlockingPortal, backend: Backend, measure: Measure, rows: Iterable[tuple[T, Row]]
) -> Generator[tuple[T, Result | LogprobeError], None, None]:
    """Gives each row's result, or what is wrong with that row, in order and beside its key.

    A bounded number of rows is under way at once. A failure that is no row's own is raised.
    """
    pending: deque[tuple[T, int, Future[Result | LogprobeError]]] = deque()
    weight = 0
    try:
        for key, row in rows:
            future = portal.start_task_soon(_try, backend, measure, row)
            pending.append((key, measure.weight(row), future))
            weight += pending[-1][1]
            while len(pending) >= _MOST_ROWS or (weight > _MOST_CHARACTERS and len(pending) > 1):
                yield pending[0][0], pending[0][2].result()
                weight -= pending.popleft()[1]
        while pending:
            yield pending[0][0], pending[0][2].result()
            pending.popleft()
    finally:
        for *_, future in pending:
            future.cancel()


async def _try(backend: Backend, measure: Measure, row: Row) -> Result | LogprobeError:
    try:
        return await measure(backend, row)
    except UnsupportedError:
        raise  # every row would fail so
    except LogprobeError as error:
        # Not so a server that is down or refuses the key: those rows are for a later run.
        refused = isinstance(error, RequestError) and error.status == RequestError.status
        if refused or (type(error) is ModelError and backend.healthy()):
            return error
        raise


def _plain_prompt(backend: Backend, template: str, values: Mapping[str, str]) -> TextPrompt:
    """The filled template. A control token's spelling is one only where the template has it."""
    text = fill(template, values)
    controls = backend.tokenizer.controls if backend.tokenizer else {}
    spelled = [spelling for spelling in controls if spelling in text or spelling in values[LABELS]]
    if not spelled:
        return TextPrompt(text)
    blanked = fill(template, {name: "\0" * len(value) for name, value in values.items()})
    pattern = "|".join(map(re.escape, sorted(spelled, key=len, reverse=True)))
    return PlainPrompt(text, controls=tuple(m.span() for m in re.finditer(pattern, blanked)))


def _characters(row: Row, columns: Iterable[str]) -> int:
    values = (row[name] for column in columns for name in matches(column, row))
    return sum(len(value) for value in values if isinstance(value, str))


def _cell(row: Row, column: str) -> str:
    found = matches(column, row)
    if len(found) != 1:
        raise RequestError(f"It has {'more than one' if found else 'no'} {quoted(column)}.")
    value = row[found[0]]
    if isinstance(value, Number):
        return value.spelling
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    if not isinstance(value, str):
        kind = "null" if value is None or value != value else f"a {type(value).__name__}"
        raise RequestError(f"Its {quoted(column)} is {kind}, not text.")
    if UNDECODED.search(value):
        raise RequestError(f"Its {quoted(column)} holds half of a character.")
    return value
