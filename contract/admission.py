"""The step before any work: jobs that cannot be served are refused from their sizes alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from logprobe.contract.backend import Backend
from logprobe.contract.errors import ContextLengthError
from logprobe.contract.jobs import ChatPrompt, Job, Prompt, TextPrompt, TokenPrompt
from logprobe.contract.long_texts import least_tokens
from logprobe.contract.threads import stop_if_abandoned

_CHARACTERS_A_TOKEN = 8
"""A text with fewer than this for each token of the context is simply tokenised, once."""


def admit(backend: Backend, jobs: Iterable[Job]) -> None:
    """Raises a `RequestError` for a job that `backend` lacks the means or the context for.

    Nothing is rendered, and of a long text only about a context's worth is tokenised. That still
    blocks, so call it through `in_thread_if_large`.
    """
    for job in jobs:
        stop_if_abandoned()
        backend.capabilities.check(job)
        check_length(backend, job.prompt)


def check_length(backend: Backend, prompt: Prompt) -> None:
    """Raises `ContextLengthError` if `prompt` surely cannot fit. One that passes still may not."""
    context = backend.capabilities.context_length
    if isinstance(prompt, TokenPrompt):
        check_count(len(prompt.ids), context)
    elif backend.tokenizer is not None:
        check_text(backend.tokenizer.encode, _surely_shown(prompt), context)


def check_text(encode: Callable[[str], list[int]], text: str, context: int | None) -> None:
    if context is not None and len(text) > context * _CHARACTERS_A_TOKEN:
        check_count(least_tokens(encode, text, context), context)


def check_count(tokens: int, context: int | None) -> None:
    if context is not None and tokens > context:
        raise ContextLengthError(
            f"This model's maximum context length is {context} tokens, "
            f"but the prompt has at least {tokens}.",
            param="prompt",
        )


def size_of(prompt: Prompt) -> int:
    """Its ids or characters."""
    if isinstance(prompt, ChatPrompt):
        return sum(map(len, texts_of(prompt)))
    return len(prompt.text if isinstance(prompt, TextPrompt) else prompt.ids)


def texts_of(chat: ChatPrompt) -> Iterator[str]:
    """All in its messages that a template may show."""
    for message in chat.messages:
        yield from (message.content, message.reasoning, message.name or "")
        yield from (call.arguments for call in message.tool_calls)


def _surely_shown(prompt: TextPrompt | ChatPrompt) -> str:
    """Templates trim messages, and may drop a system message or an earlier reply's reasoning."""
    if isinstance(prompt, TextPrompt):
        return prompt.text
    return "\n".join(m.content.strip() for m in prompt.messages if m.role == "user")
