"""Text Generation Inference, through its own /generate. It takes text, and gives ids."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from logprobe.adapters.remote.dialects.token_dialect import Burst, Scores, TokenDialect, finish_of
from logprobe.adapters.remote.failures import nonsense
from logprobe.adapters.remote.identity import Choices, matching_tokenizer, pick_model
from logprobe.adapters.remote.rows import Row
from logprobe.adapters.remote.traits import Traits
from logprobe.adapters.remote.upstream import Json, Upstream
from logprobe.contract import ContextLengthError, Readout, Task, UnsupportedError

# Its frequency penalty is another formula than OpenAI's.
_SAMPLING = frozenset(
    {"temperature", "top_p", "top_k", "repetition_penalty", "seed", "stop_token_ids"}
)


class Tgi(TokenDialect):
    def __init__(self, upstream: Upstream, choices: Choices) -> None:
        self.upstream = upstream
        info = upstream.call_blocking(f"{upstream.root}/info")
        self.model = pick_model([info["model_id"]], choices.model)
        self.tokenizer = matching_tokenizer(self.model, choices, self._encode)
        self.places = min(self.places, info["max_concurrent_requests"])
        self._longest_prompt = int(info["max_input_tokens"])
        self.traits = Traits(
            sampling=_SAMPLING,
            context_length=info["max_total_tokens"],
            max_k=5,
            scores_prompt=True,
            prompt_alternatives=False,
            takes_any_ids=False,
        )

    def _encode(self, text: str) -> list[int]:
        tokens = self.upstream.call_blocking(f"{self.upstream.root}/tokenize", {"inputs": text})
        return [token["id"] for token in tokens]

    def check(self, task: Task) -> None:
        if len(task.ids) > self._longest_prompt:
            raise ContextLengthError(
                f"The upstream server takes prompts of at most {self._longest_prompt} tokens, "
                f"but this one has {len(task.ids)}.",
                param="prompt",
            )
        self._text(task.ids)

    async def generate(self, task: Task) -> AsyncGenerator[Burst, None]:
        sampling = task.sampling
        params: Json = {
            "max_new_tokens": task.max_tokens,
            "details": True,
            "repetition_penalty": sampling.repetition_penalty,
            "top_n_tokens": task.logprobs.k if task.logprobs else None,
        }
        if sampling.temperature:  # it refuses the neutral top_p and top_k
            params |= {
                "do_sample": True,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p if sampling.top_p < 1 else None,
                "top_k": min(sampling.top_k, len(self.tokenizer.pieces)) or None,
                "seed": None if sampling.seed is None else sampling.seed % 2**64,
            }
        body = {"inputs": self._text(task.ids), "parameters": params}
        url = f"{self.upstream.root}/generate_stream"
        async with aclosing(self.upstream.stream(url, body)) as chunks:
            async for chunk in chunks:
                token, details = chunk["token"], chunk["details"] or {}
                if details.get("input_length", len(task.ids)) != len(task.ids):
                    raise nonsense("a reply to other tokens than the prompt's")
                top = {cell["id"]: cell["logprob"] for cell in chunk.get("top_tokens", ())}
                row = Row(token["id"], top, {token["id"]: token["logprob"]})
                yield Burst(
                    [row.token], [row], finish_of(details.get("finish_reason"), "eos_token")
                )

    async def score(self, task: Task, start: int, readout: Readout) -> Scores:
        ids = task.ids
        params = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
        body = {"inputs": self._text(ids), "parameters": params}
        cells = (await self.upstream.call(f"{self.upstream.root}/generate", body))["details"][
            "prefill"
        ]
        if [cell["id"] for cell in cells] != list(ids):
            raise nonsense("the scores of other tokens than the prompt's")
        return Scores(
            [Row(cell["id"], {}, {cell["id"]: cell["logprob"]}) for cell in cells[start:]]
        )

    def _text(self, ids: Sequence[int]) -> str:
        """A text from which the server, adding its special tokens, makes exactly `ids`."""
        before, after = self.tokenizer.prefix_ids, self.tokenizer.suffix_ids
        text = self.tokenizer.decode(ids[len(before) : len(ids) - len(after)])
        if not text or [*before, *self.tokenizer.encode(text), *after] != list(ids):
            raise UnsupportedError(
                "The upstream server takes only text, and no text gives it exactly these tokens.",
                param="prompt",
            )
        return text
