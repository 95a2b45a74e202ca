"""OpenAI's own API, and whatever else follows it."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import get_args

from logprobe.adapters.remote.dialects.openai_shapes import Calls, chat_fields, probe_shapes
from logprobe.adapters.remote.dialects.text_dialect import Entry, Part, Routes, TextDialect, Usage
from logprobe.adapters.remote.failures import NoRouteError, gave_up
from logprobe.adapters.remote.identity import Choices, pick_model
from logprobe.adapters.remote.probing import PROMPT, Sampler, probe_values
from logprobe.adapters.remote.text_proxy import sampler
from logprobe.adapters.remote.traits import Traits
from logprobe.adapters.remote.upstream import Json, Upstream
from logprobe.contract import (
    ChatPrompt,
    FinishReason,
    Job,
    LoadError,
    LogprobeError,
    RequestError,
    Sampling,
    TextPrompt,
)
from logprobe.contract.errors import UpstreamError

_SAMPLING = frozenset(
    {"temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "seed"}
)
_ESCAPED = re.compile(r"bytes:((?:\\x[0-9a-f]{2}|[ -~])+)")


class OpenAi(TextDialect):
    def __init__(self, upstream: Upstream, choices: Choices) -> None:
        self.upstream = upstream
        # Many hosts list no models, or not all of them.
        self.model = choices.model or pick_model(
            [card["id"] for card in upstream.call_blocking(f"{upstream.api}/models")["data"]], None
        )
        # A gateway may stand before llama-server, and nothing in its replies says so.
        self.may_merge_fragments = upstream.root != "https://api.openai.com"
        self._limit_name = "max_tokens"
        self._max_k = {True: 0, False: 0}  # for chats, and for completions

    async def probe(self) -> Routes:
        refusals: list[LogprobeError] = []
        chat = await self._probe_route(True, refusals)
        if chat is None:
            self._limit_name = "max_completion_tokens"  # OpenAI's newer models take no other
            chat = await self._probe_route(True, refusals)
        completions = await self._probe_route(False, refusals)
        if not (chat or completions):
            raise LoadError(refusals[0].message)
        if completions and completions.logprobs:
            with suppress(RequestError, UpstreamError, LookupError, TypeError, ValueError):
                entries = await self.score(PROMPT, 0)
                whole = b"".join(entry.piece for entry in entries).endswith(PROMPT.encode())
                completions = replace(completions, scores_prompt=whole and len(entries) > 1)
        return Routes(chat and await probe_shapes(self, chat), completions)

    async def _probe_route(self, chat: bool, refusals: list[LogprobeError]) -> Traits | None:
        sample = sampler(self, chat=chat)
        try:
            await sample(Sampling(), 1, None)
        except (RequestError, NoRouteError) as refusal:
            refusals.append(refusal)
            return None
        fields = _SAMPLING if await _obeys_bias(sample) else _SAMPLING - {"logit_bias"}
        traits = Traits(sampling=fields, max_k=20 if chat else 5, floor_is_unmeasured=True)
        traits = await probe_values(sample, traits, {70: 100} if "logit_bias" in fields else {})
        self._max_k[chat] = traits.max_k or 0
        return traits

    async def generate(self, job: Job) -> AsyncGenerator[Part, None]:
        sampling, prompt = job.sampling, job.prompt
        chat = isinstance(prompt, ChatPrompt)
        body: Json = {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty or None,
            "frequency_penalty": sampling.frequency_penalty or None,
            "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()} or None,
            "seed": sampling.seed,
            "stop": [stop for stop in job.stop if stop] or None,
            self._limit_name if chat else "max_tokens": job.max_tokens,
        }
        k = job.logprobs and self._asked(job.logprobs.k, chat)
        if isinstance(prompt, ChatPrompt):
            body |= chat_fields(job, prompt)
            body |= {"logprobs": True, "top_logprobs": k} if job.logprobs else {}
        elif isinstance(prompt, TextPrompt):
            body |= {"prompt": prompt.text, "logprobs": k}
        url = f"{self.upstream.api}/{'chat/' * chat}completions"
        body = {name: value for name, value in body.items() if value is not None}
        refused, calls = False, Calls()
        async with aclosing(self.upstream.stream(url, body)) as chunks:
            async for chunk in chunks:
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    refused |= bool(delta.get("refusal"))
                    text = choice.get("text") or delta.get("content") or delta.get("refusal")
                    reason = _reason(choice.get("finish_reason"), refused)
                    if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                        yield Part(thought, kind="reasoning")
                    yield Part(text or "", _entries(choice.get("logprobs") or {}), reason)
                    for part in calls.parts(delta):
                        yield part
                if usage := chunk.get("usage"):
                    yield Part(usage=_usage(usage))

    async def score(self, text: str, k: int) -> Sequence[Entry]:
        body = {"model": self.model, "prompt": text, "max_tokens": 0, "echo": True}
        body |= {"logprobs": self._asked(k, False)}
        (choice,) = (await self.upstream.call(f"{self.upstream.api}/completions", body))["choices"]
        return _entries(choice["logprobs"])

    def _asked(self, k: int, chat: bool) -> int:
        """One more where that is allowed, since some servers give the sampled token a place."""
        return max(k + (k < self._max_k[chat]), 1)


async def _obeys_bias(sample: Sampler) -> bool:
    """Several servers accept the field and do nothing."""
    try:
        first, second = [
            (await sample(Sampling(temperature=0, logit_bias={token: 100}), 1, None)).tokens
            for token in (70, 71)
        ]
    except RequestError:
        return False
    return first != second


def _reason(reason: object, refused: bool) -> FinishReason | None:
    if reason is None:
        return None
    if refused:
        return "content_filter"
    known: dict[object, FinishReason] = {name: name for name in get_args(FinishReason)}
    known |= {"eos": "stop", "eos_token": "stop", "stop_sequence": "stop"}
    if reason not in known:
        raise gave_up()
    return known[reason]


def _usage(usage: Json) -> Usage:
    return Usage(
        usage["prompt_tokens"],
        usage["completion_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def _entries(logprobs: Json) -> list[Entry]:
    """In either shape, since llama.cpp answers completions in chat's."""
    if "tokens" not in logprobs:
        return [
            Entry(
                _piece(e),
                e["logprob"],
                [(_piece(t), t["logprob"]) for t in e.get("top_logprobs") or ()],
            )
            for e in logprobs.get("content") or logprobs.get("refusal") or ()
        ]
    tokens, values = logprobs["tokens"], logprobs["token_logprobs"]
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    return [
        Entry(_unspell(token), value, [(_unspell(t), v) for t, v in (top or {}).items()])
        for token, value, top in zip(tokens, values, tops, strict=True)
    ]


def _piece(cell: Json) -> bytes:
    return _unspell(cell["token"]) if cell.get("bytes") is None else bytes(list(cell["bytes"]))


def _unspell(token: str) -> bytes:
    if "\\x" in token and (escaped := _ESCAPED.fullmatch(token)):
        return re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes([int(m[1], 16)]), escaped[1].encode())
    return token.encode()
