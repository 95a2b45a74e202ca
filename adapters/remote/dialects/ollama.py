"""Ollama, through its own /api routes. It gives neither ids nor a prompt's scores."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

from logprobe.adapters.remote.dialects.text_dialect import Entry, Part, Routes, TextDialect, Usage
from logprobe.adapters.remote.dialects.token_dialect import finish_of
from logprobe.adapters.remote.identity import Choices, pick_model
from logprobe.adapters.remote.probing import probe_values
from logprobe.adapters.remote.text_proxy import sampler
from logprobe.adapters.remote.traits import Traits
from logprobe.adapters.remote.upstream import Json, Upstream
from logprobe.contract import ChatPrompt, Job, Sampling, TextPrompt, UnsupportedError

# Its penalties count a window that includes the prompt, so they are other things than ours.
_SAMPLING = frozenset({"temperature", "top_p", "top_k", "min_p", "seed"})
_NEUTRAL = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "typical_p": 1}
_CONTROL = 3
"""GGUF's type for a control token."""
_LOST = "\ufffd"


class Ollama(TextDialect):
    may_merge_fragments = True

    def __init__(self, upstream: Upstream, choices: Choices) -> None:
        self.upstream = upstream
        names = [m["name"] for m in upstream.call_blocking(f"{upstream.root}/api/tags")["models"]]
        latest = f"{choices.model}:latest"
        self.model = pick_model(names, latest if latest in names else choices.model)
        self._context = choices.max_model_len
        shown = upstream.call_blocking(
            f"{upstream.root}/api/show", {"model": self.model, "verbose": True}
        )
        self._thinks = "thinking" in shown.get("capabilities", ())
        info = shown.get("model_info") or {}
        vocabulary = (info.get(f"tokenizer.ggml.{key}") or () for key in ("tokens", "token_type"))
        self._controls = [text for text, kind in zip(*vocabulary, strict=False) if kind == _CONTROL]

    async def probe(self) -> Routes:
        sample = sampler(self, chat=False)
        await sample(Sampling(), 1, None)  # loads the model, which settles its context
        running = (await self.upstream.call(f"{self.upstream.root}/api/ps"))["models"]
        context = next((m.get("context_length") for m in running if m["name"] == self.model), None)
        traits = Traits(sampling=_SAMPLING, context_length=context, max_k=20)
        traits = await probe_values(sample, traits)
        return Routes(traits, traits)

    def check(self, job: Job) -> None:
        if not isinstance(prompt := job.prompt, ChatPrompt):
            return
        if prompt.messages[-1].role == "assistant":
            lack = "would continue a last message of the assistant's, and not answer it"
        elif any(message.name for message in prompt.messages):
            lack = "would drop a message's 'name'"
        elif any(message.reasoning for message in prompt.messages):
            lack = "would drop a message's 'reasoning_content'"
        elif not prompt.allow_special_tokens and any(
            control in message.content for control in self._controls for message in prompt.messages
        ):
            lack = "would obey a control token in a message: set 'allow_special_tokens' to let it"
        else:
            return
        raise UnsupportedError(f"Ollama {lack}.", param="prompt")

    async def generate(self, job: Job) -> AsyncGenerator[Part, None]:
        sampling, prompt = job.sampling, job.prompt
        options: Json = _NEUTRAL | {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": min(sampling.top_k, 2**31 - 1),
            "min_p": sampling.min_p,
            "seed": -1 if sampling.seed is None else sampling.seed % 2**31,
            "num_predict": job.max_tokens or -1,
        }
        if self._context:
            options["num_ctx"] = self._context
        if job.stop or isinstance(prompt, TextPrompt):  # a chat may need the model's own stops
            options["stop"] = [stop for stop in job.stop if stop]
        # By default a long prompt is cut, and a long reply pushes its own start out.
        body: Json = {"model": self.model, "options": options, "truncate": False, "shift": False}
        if job.logprobs:
            body |= {"logprobs": True, "top_logprobs": job.logprobs.k}
        if self._thinks:
            body["think"] = False  # the entries would cover text that the reply does not hold
        if isinstance(prompt, ChatPrompt):
            body["messages"] = [{"role": m.role, "content": m.content} for m in prompt.messages]
        elif isinstance(prompt, TextPrompt):
            body |= {"prompt": prompt.text, "raw": True}
        url = f"{self.upstream.root}/api/{'chat' if 'messages' in body else 'generate'}"
        async with aclosing(self.upstream.stream(url, body)) as chunks:
            async for chunk in chunks:
                text = chunk["message"]["content"] if "messages" in body else chunk["response"]
                yield Part(text, _entries(chunk.get("logprobs") or [], text))
                if chunk["done"]:
                    usage = Usage(chunk["prompt_eval_count"], chunk.get("eval_count", 0))
                    yield Part(finish=finish_of(chunk["done_reason"]), usage=usage)


def _entries(cells: list[Json], text: str) -> list[Entry]:
    """Each byte of a split character arrives as U+FFFD, but the chunk's text has the true ones."""
    entries, rest = [], text.encode()
    for cell in cells:
        spelled = cell["token"].encode()
        piece = spelled
        if _LOST in cell["token"] and not rest.startswith(spelled):
            piece = rest[: len(cell["token"].replace(_LOST, "?").encode())]
        rest = rest[len(piece) :]
        top = [(t["token"].encode(), t["logprob"]) for t in cell.get("top_logprobs", ())]
        top = [(piece, t[1]) if t == (spelled, cell["logprob"]) else t for t in top]
        entries.append(Entry(piece, cell["logprob"], top))
    return entries
