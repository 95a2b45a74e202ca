"""Which token or stop string ended a choice, for the formats that tell. No event does."""

from __future__ import annotations

from logprobe.contract import Generated, Job
from logprobe.openai_layer.pipeline.planning import Plan


class Ending:
    """Sees the events of one choice, before any special token is taken out of their text."""

    def __init__(self, job: Job, own_ends: frozenset[int]) -> None:
        self._job = job
        self._own_ends = frozenset() if job.sampling.ignore_eos else own_ends
        self._spelled = bytearray()
        """A stop string's tokens included."""
        self._shown = 0
        self._last: int | None = None

    def see(self, event: Generated) -> None:
        self._shown += len(event.text)
        if len(event.ids):
            self._last = int(event.ids[-1])
        if event.pieces and self._job.stop:
            self._spelled += b"".join([event.pieces[token] for token in event.ids])

    def cause(self) -> int | str | None:
        """Of a choice that stopped: its end token, its stop string, or None if that is unknown."""
        job = self._job
        if not job.stop or self._last in (*self._own_ends, *job.sampling.stop_token_ids):
            return self._last
        cut = self._spelled.decode(errors="replace")[self._shown :]
        return next((stop for stop in job.stop if cut.startswith(stop)), None)


def endings_of(plan: Plan) -> list[Ending]:
    """One for each job."""
    tokenizer = plan.model.backend.tokenizer
    return [Ending(job, tokenizer.end_ids if tokenizer else frozenset()) for job in plan.jobs]
