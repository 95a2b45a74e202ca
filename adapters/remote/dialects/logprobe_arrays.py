"""Jobs that only score ids, as one call of another logprobe's /v1/logprobs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import safetensors
import safetensors.numpy

from logprobe.adapters.remote.failures import nonsense
from logprobe.adapters.remote.rows import check_ids
from logprobe.adapters.remote.upstream import Json
from logprobe.contract import (
    ZERO_PROBABILITY,
    Event,
    Finished,
    Job,
    Rows,
    Started,
    TokenPrompt,
)

PARAMS = {"sequences": "prompt", "top_k": "prompt_logprobs", "token_ids": "named"}
"""The contract's name for each field of the route."""
_OPTIONAL = {"whole_rows": "full", "entropy": "entropy", "named_logprobs": "named_logprobs"}


def array_body(jobs: Sequence[Job]) -> Json | None:
    """None unless the route can serve all of `jobs` at once."""
    settings = list(map(_settings, jobs))
    if not settings or settings[0] is None or settings.count(settings[0]) < len(jobs):
        return None
    body: Json = settings[0] | {
        "sequences": [_ids(job) for job in jobs],
        "start": [job.score_from for job in jobs],
    }
    if width := body.pop("named"):
        body["token_ids"] = [_named(job, width) for job in jobs]
    return body


def array_events(jobs: Sequence[Job], reply: bytes, pieces: Sequence[bytes]) -> list[Event]:
    try:
        arrays = safetensors.numpy.load(reply)
    except safetensors.SafetensorError:
        raise nonsense("something other than arrays") from None
    header = orjson.loads(reply[8 : 8 + int.from_bytes(reply[:8], "little")])
    return list(_events(jobs, arrays, header["__metadata__"], pieces))


def _settings(job: Job) -> Json | None:
    readout, prompt = job.prompt_logprobs, job.prompt
    if not (readout and isinstance(prompt, TokenPrompt) and job.max_tokens == 0):
        return None
    # Other jobs go one by one, so that a caller's waves never meet the limits on one request.
    if not (job.whole or readout.needs_whole_rows):
        return None
    if prompt.images or job.echo or readout.logprob_token_ids:
        return None
    # A prompt is never sampled, so its processed rows are its raw ones.
    mode = readout.logprobs_mode.replace("processed", "raw")
    return {
        "top_k": readout.k,
        "full": readout.whole_rows,
        "entropy": readout.entropy,
        "named": readout.named and readout.named.ids.shape[-1],
        "logprobs_mode": mode,
        "temperature": job.sampling.temperature,
        "cache_salt": job.cache_salt,
    }


def _ids(job: Job) -> list[int]:
    assert isinstance(job.prompt, TokenPrompt)
    return list(map(int, job.prompt.ids))


def _named(job: Job, width: int) -> Any:
    assert job.prompt_logprobs and job.prompt_logprobs.named
    shape = len(_ids(job)) - job.score_from, width
    return np.broadcast_to(job.prompt_logprobs.named.ids, shape).tolist()


def _events(
    jobs: Sequence[Job], arrays: dict[str, Any], metadata: Json, pieces: Sequence[bytes]
) -> Iterator[Event]:
    for array in arrays.values():
        if array.dtype == np.float32:
            np.maximum(array, ZERO_PROBABILITY, out=array)
    count = len(arrays["logprobs"])
    top_ids = arrays.get("top_ids", np.empty((count, 0), np.int64))
    check_ids([int(top_ids.min(initial=0)), int(top_ids.max(initial=0))], len(pieces))
    sequences = list(map(_ids, jobs))
    scored = [ids[job.score_from :] for ids, job in zip(sequences, jobs, strict=True)]
    offsets = np.cumsum([0, *map(len, scored)])
    if not np.array_equal(arrays["offsets"], offsets):
        raise nonsense("the scores of other tokens than the prompt's")
    rows = Rows(
        np.array([token for ids in scored for token in ids], np.int64),
        arrays["logprobs"],
        arrays["ranks"],
        top_ids,
        arrays.get("top_logprobs", np.empty((count, 0), np.float32)),
        np.broadcast_to(np.arange(1, top_ids.shape[1] + 1), top_ids.shape),
        **{ours: arrays.get(theirs) for ours, theirs in _OPTIONAL.items()},
    )
    cached = orjson.loads(metadata["usage"])["prompt_tokens_details"]["cached_tokens"]
    for index, (job, ids) in enumerate(zip(jobs, sequences, strict=True)):
        own, positions = rows[offsets[index] : offsets[index + 1]], range(job.score_from, len(ids))
        yield Started(job=index, ids=ids, rows=own, scored=positions, pieces=pieces)
        # Only the total is told, so it is dealt out in order.
        share = min(cached, len(ids))
        cached -= share
        yield Finished(
            job=index,
            reason="length",
            prompt_tokens=len(ids),
            completion_tokens=0,
            cached_tokens=share,
            weights_version=metadata["weights_version"],
        )
