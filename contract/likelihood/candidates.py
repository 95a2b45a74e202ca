"""How likely each of several answers is, on any backend that can score a prompt."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from logprobe.contract.audit import Scored, score_prompts
from logprobe.contract.backend import Backend
from logprobe.contract.errors import ModelError, RequestError, UnsupportedError
from logprobe.contract.jobs import (
    ChatPrompt,
    Job,
    Prompt,
    Readout,
    TextPrompt,
    TokenPrompt,
    images_of,
)
from logprobe.contract.likelihood.seams import Candidate, join, shared_length
from logprobe.contract.rows import ZERO_PROBABILITY, Rows

Normalize = Literal["none", "tokens", "bytes"]


@dataclass(frozen=True, kw_only=True)
class CandidateScore:
    """`logprob` is the sum over `rows`, whose last tokens, worth `end_logprob`, close it."""

    index: int
    text: str
    logprob: float
    end_logprob: float | None
    probability: float
    """The share among the candidates, after `normalize`."""
    is_greedy: bool | None
    """None where the backend cannot tell which token was the likeliest."""
    rows: Rows
    pieces: Sequence[bytes]
    """Each token's own bytes, by id."""


@dataclass(frozen=True, kw_only=True)
class Likelihood:
    """`total_logprob` is the log of the mass that the candidates hold together.

    `prompt_tokens` counts the context once, and every candidate's scored tokens.
    """

    candidates: tuple[CandidateScore, ...]
    best: int
    total_logprob: float
    prompt_tokens: int
    cached_tokens: int


_Run = tuple[Scored, int]
"""What came back for one candidate, and how many of its last tokens close it."""


async def likelihood(
    backend: Backend,
    context: Prompt,
    candidates: Sequence[Candidate],
    *,
    end: str | None = None,
    end_of_turn: bool = True,
    normalize: Normalize = "none",
    k: int = 0,
    cache_salt: str | None = None,
) -> Likelihood:
    """Scores each candidate, a text or ids, as what follows `context`, with `k` alternatives.

    After messages a candidate is the assistant's reply, or the rest of a last message of the
    assistant's, and `end_of_turn` scores the token that closes it too. After a text or ids,
    `end` closes every candidate, so that none gains by being the start of another.
    Raises `RequestError`.
    """
    # One alternative at least, since not every backend knows ranks, and `is_greedy` needs them.
    readout = Readout(k or int(backend.capabilities.prompt_alternatives))
    job = Job(prompt=context, max_tokens=0, prompt_logprobs=readout, cache_salt=cache_salt)
    _check(backend, job, candidates, normalize)
    if (end := end or "") and isinstance(context, ChatPrompt):
        message = "'end' needs a 'prompt': after messages, the end of the turn closes a candidate."
        raise RequestError(message, param="end", code="invalid_parameter_combination")
    try:
        seam, runs = await _by_ids(backend, job, candidates, end, end_of_turn)
    except _NoIdsError:
        seam, runs = await _by_texts(backend, job, candidates, end)
    scores = [
        _score(backend, index, candidate, run, seam, k)
        for index, (candidate, run) in enumerate(zip(candidates, runs, strict=True))
    ]
    shares = _shares(scores, candidates, end, normalize)
    return Likelihood(
        candidates=tuple(replace(s, probability=p) for s, p in zip(scores, shares, strict=True)),
        best=shares.index(max(shares)),
        total_logprob=_total(scores, backend.capabilities.token_ids),
        prompt_tokens=seam + sum(len(score.rows) for score in scores),
        cached_tokens=min(seam, *(run.finished.cached_tokens for run, _ in runs)),
    )


class _NoIdsError(Exception):
    """The backend scores texts, but does not tokenise them on request."""


def _check(backend: Backend, job: Job, candidates: Sequence[Candidate], normalize: str) -> None:
    if normalize not in get_args(Normalize):
        message = f"'normalize' is none, tokens or bytes, not '{normalize}'."
        raise RequestError(message, param="normalize")
    if isinstance(candidates, str) or not len(candidates):
        raise RequestError("'candidates' must list at least one answer.", param="candidates")
    backend.capabilities.check(job)
    for index, candidate in enumerate(candidates):
        if not len(candidate):
            raise RequestError(f"Candidate {index} is empty.", param=f"candidates[{index}]")
        if not isinstance(candidate, str):
            backend.capabilities.check_ids(candidate, f"candidates[{index}]")


async def _by_ids(
    backend: Backend, job: Job, candidates: Sequence[Candidate], end: str, end_of_turn: bool
) -> tuple[int, list[_Run]]:
    if not (backend.capabilities.token_ids and backend.capabilities.completions):
        raise _NoIdsError
    try:
        own, joints = await join(backend, job.prompt, candidates, end=end, end_of_turn=end_of_turn)
    except UnsupportedError as error:
        if error.param == "model":
            raise _NoIdsError from error
        raise
    seam = _seam(own, [joint.ids for joint in joints])
    _check_distinct(candidates, [joint.ids[seam:] for joint in joints])
    _check_endings(end, [joint.ending for joint in joints])
    images = images_of(job.prompt)
    jobs = [replace(job, prompt=TokenPrompt(j.ids, images), score_from=seam) for j in joints]
    runs = await score_prompts(backend, jobs)
    return seam, [(run, joint.ending) for run, joint in zip(runs, joints, strict=True)]


async def _by_texts(
    backend: Backend, job: Job, candidates: Sequence[Candidate], end: str
) -> tuple[int, list[_Run]]:
    """Scores the context alone too, to see how it is tokenised."""
    context, texts = job.prompt, [c for c in candidates if isinstance(c, str)]
    if not isinstance(context, TextPrompt) or len(texts) < len(candidates):
        raise UnsupportedError(
            "This model does not expose its tokenizer, so it takes only a text 'prompt' and text "
            "candidates.",
            param="candidates" if isinstance(context, TextPrompt) else "prompt",
        )
    prompts = [context, *(replace(context, text=context.text + text + end) for text in texts)]
    runs = await score_prompts(backend, [replace(job, prompt=prompt) for prompt in prompts])
    own, *joints = ([run.started.pieces[token] for token in run.started.ids] for run in runs)
    seam = _seam(own, joints)
    _check_distinct(texts, [tuple(joint[seam:]) for joint in joints])
    endings = [_spelling(end.encode(), joint[seam:]) for joint in joints]
    _check_endings(end, endings)
    return seam, list(zip(runs[1:], endings, strict=True))


def _spelling(end: bytes, pieces: Sequence[bytes]) -> int:
    """How many of the last `pieces` it takes to spell `end`, or 0 if they do not."""
    counts = range(len(pieces) + 1)
    return next((n for n in counts if b"".join(pieces[len(pieces) - n :]).endswith(end)), 0)


def _check_distinct(candidates: Sequence[Candidate], tokens: Sequence[Hashable]) -> None:
    """Different texts with the same tokens would tie, whatever the model thinks of them."""
    texts: dict[Hashable, str] = {}
    for candidate, key in zip(candidates, tokens, strict=True):
        if isinstance(candidate, str) and texts.setdefault(key, candidate) != candidate:
            raise RequestError(
                f"This model cannot tell {texts[key][:60]!r} from {candidate[:60]!r}, since both "
                "become the same tokens. Its vocabulary may lack their characters.",
                param="candidates",
                code="indistinct_candidates",
            )


def _check_endings(end: str, endings: Sequence[int]) -> None:
    if end and not all(endings):
        raise RequestError(
            f"This model's tokenizer drops {end[:60]!r}, so that cannot end a candidate. Choose "
            "another end, such as '.'.",
            param="end",
            code="invalid_value",
        )


def _seam(own: Sequence[object], joints: Sequence[Sequence[object]]) -> int:
    """All candidates are scored from one place, or their scores could not be compared."""
    seam = min(shared_length(own, joint) for joint in joints)
    if seam == 0:
        raise RequestError(
            "The context must keep at least one token of its own before every candidate, since "
            "a first token has no probability.",
            param="prompt",
        )
    for index, joint in enumerate(joints):
        if shared_length(own, joint) == len(joint):
            message = f"Candidate {index} adds no token to the context."
            raise RequestError(message, param=f"candidates[{index}]")
    return seam


def _score(
    backend: Backend, index: int, candidate: Candidate, run: _Run, seam: int, k: int
) -> CandidateScore:
    scored, ending = run
    started = scored.started
    rows = scored.rows[seam - len(started.ids) :]
    if backend.capabilities.floor_is_unmeasured and rows.logprobs.min() <= ZERO_PROBABILITY:
        raise ModelError(f"The model did not measure every token of candidate {index}.")
    values = rows.logprobs.astype(np.float64)
    greedy = rows.logprobs[:, None] >= rows.top_logprobs[:, :1]
    return CandidateScore(
        index=index,
        text=_bytes(candidate, started.pieces).decode(errors="replace"),
        logprob=ZERO_PROBABILITY if _is_impossible(rows) else float(values.sum()),
        end_logprob=float(values[-ending:].sum()) if ending else None,
        probability=0.0,
        is_greedy=bool(greedy.all()) if greedy.size else None,
        rows=replace(
            rows,
            top_ids=rows.top_ids[:, :k],
            top_logprobs=rows.top_logprobs[:, :k],
            top_ranks=rows.top_ranks[:, :k],
        ),
        pieces=started.pieces,
    )


def _bytes(candidate: Candidate, pieces: Sequence[bytes]) -> bytes:
    if isinstance(candidate, str):
        return candidate.encode()
    return b"".join(pieces[token] for token in candidate)


def _is_impossible(rows: Rows) -> bool:
    return bool(rows.logprobs.min() <= ZERO_PROBABILITY)


def _shares(
    scores: Sequence[CandidateScore],
    candidates: Sequence[Candidate],
    end: str,
    normalize: Normalize,
) -> list[float]:
    values = np.array([-np.inf if _is_impossible(s.rows) else s.logprob for s in scores])
    if normalize == "tokens":
        values /= [len(score.rows) for score in scores]
    elif normalize == "bytes":
        pairs = zip(candidates, scores, strict=True)
        values /= [max(1, len(_bytes(each, score.pieces) + end.encode())) for each, score in pairs]
    if np.isinf(values).all():
        return [0.0] * len(scores)
    return [float(share) for share in np.exp(values - np.logaddexp.reduce(values))]


def _total(scores: Sequence[CandidateScore], own_ids: bool) -> float:
    """A candidate that extends another lies within that one's mass, and is not counted again."""

    def tokens(score: CandidateScore) -> list[int] | list[bytes]:
        ids: list[int] = score.rows.ids.tolist()
        return ids if own_ids else [score.pieces[token] for token in ids]

    counted: list[CandidateScore] = []
    for score in sorted(scores, key=tokens):  # so that extensions follow what they extend
        if not counted or tokens(score)[: len(counted[-1].rows)] != tokens(counted[-1]):
            counted.append(score)
    possible = [score.logprob for score in counted if not _is_impossible(score.rows)]
    return min(0.0, float(np.logaddexp.reduce(possible))) if possible else ZERO_PROBABILITY
