"""Holds a backend's events to the contract, so that a faulty backend cannot give a short 200."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from logprobe.contract import (
    ChatPrompt,
    Event,
    Finished,
    Generated,
    Job,
    ModelError,
    Readout,
    Rows,
    Started,
)
from logprobe.contract.jobs import images_of


class Audit:
    """Sees each event of one request, in order, and raises `ModelError` at the first fault."""

    def __init__(self, jobs: Sequence[Job], *, token_ids: bool) -> None:
        self._jobs = jobs
        self._token_ids = token_ids
        self._waiting = set(range(len(jobs)))
        self._tokens: dict[int, int] = {}
        """For each running job, how many tokens it has sent."""
        self._spoke: set[int] = set()
        self._calling: set[int] = set()

    def see(self, event: Event) -> None:
        expected = self._waiting if isinstance(event, Started) else self._tokens
        _require(event.job in expected, "its events out of order")
        job = self._jobs[event.job]
        if isinstance(event, Started):
            self._waiting.remove(event.job)
            self._tokens[event.job] = 0
            _check_prompt(event, job)
        elif isinstance(event, Generated):
            self._tokens[event.job] += len(event.ids)
            if event.text:
                self._spoke.add(event.job)
            if event.calls is not None:
                offered = any(tool.name == event.calls for tool in job.tool_choice.among)
                _require(offered and event.part == "tool_call", "a call that was not allowed")
                self._calling.add(event.job)
            _require(event.part != "tool_call" or event.job in self._calling, "a call of no tool")
            _check_tokens(event, job)
        else:
            self._check_count(event, job, self._tokens.pop(event.job))

    def end(self) -> None:
        _require(not self._waiting and not self._tokens, "no end to one of the choices")

    def _check_count(self, event: Finished, job: Job, sent: int) -> None:
        if self._token_ids:
            _require(sent == event.completion_tokens, "other tokens than it counted")
        elif job.logprobs is not None:
            # Behind a hosted API the end token is counted and never seen, so counts can differ.
            _require(sent > 0 or event.job not in self._spoke, "text without its scores")


def _check_prompt(event: Started, job: Job) -> None:
    _require(bool(images_of(job.prompt)) or not event.image_positions, "images that were not given")
    if job.echo:
        _require(len(event.offsets) == len(event.ids), "prompt tokens without their offsets")
    if job.prompt_logprobs is not None:
        due = np.setdiff1d(np.arange(1, len(event.ids)), event.image_positions)
        complete = np.array_equal(event.scored, due)
        _require(len(event.ids) > 0 and complete, "a prompt that is not scored in full")
        _check_rows(event.rows, np.asarray(event.ids)[due].tolist(), job.prompt_logprobs)


def _check_tokens(event: Generated, job: Job) -> None:
    _require(0 <= event.hidden <= len(event.ids), "more hidden tokens than tokens")
    if job.logprobs is not None:
        _check_rows(event.rows, event.ids, job.logprobs)
        if not isinstance(job.prompt, ChatPrompt):
            _require(len(event.offsets) == len(event.ids), "tokens without their offsets")


def _check_rows(rows: Rows | None, ids: Sequence[int], readout: Readout) -> None:
    if rows is None or len(rows) == 0:
        _require(len(ids) == 0, "tokens without their scores")
        return
    _require(np.array_equal(rows.ids, ids), "scores that belong to other tokens")
    width = len(readout.logprob_token_ids) or readout.k
    _require(rows.top_ids.shape[1] == width, "another number of alternatives than was asked for")
    if readout.logprob_token_ids:
        named = np.sort(rows.top_ids, axis=1) == sorted(readout.logprob_token_ids)
        _require(bool(named.all()), "other tokens than those that were named")
    twice = rows.top_ids == rows.ids[:, None]
    differs = rows.top_logprobs != rows.logprobs[:, None]
    _require(not (twice & differs).any(), "two values for one token")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise ModelError(f"The model's backend sent {fault}, so the reply is withheld.")
