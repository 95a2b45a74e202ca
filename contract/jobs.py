"""What a backend is asked to do. One job is one choice of a reply."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Mode = Literal["raw_logprobs", "scaled_logprobs", "processed_logprobs", "raw_logits"]


@dataclass(frozen=True)
class TextPrompt:
    """Text in which a control token's spelling is that control token."""

    text: str
    add_special_tokens: bool = True


@dataclass(frozen=True)
class TokenPrompt:
    """Ids, which run as given."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class Message:
    """One turn of a chat."""

    role: str
    content: str
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """Messages for the model's chat template."""

    messages: tuple[Message, ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False
    allow_special_tokens: bool = False


Prompt = TextPrompt | TokenPrompt | ChatPrompt


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How new tokens are chosen. Every default leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    seed: int | None = None


@dataclass(frozen=True)
class Readout:
    """What to report of each row, beside the actual token.

    That is the `k` likeliest tokens or, where there are any, `logprob_token_ids` in their place.
    """

    k: int = 0
    logprob_token_ids: tuple[int, ...] = ()
    logprobs_mode: Mode = "raw_logprobs"


@dataclass(frozen=True, kw_only=True)
class Job:
    """A prompt to score, to continue, or both.

    `max_tokens` is 0 to score alone, and None to go on until the context is full. `logprobs`
    reads the rows of new tokens and `prompt_logprobs` those of the prompt. `echo` asks for the
    offsets of the prompt's tokens.
    """

    prompt: Prompt
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    logprobs: Readout | None = None
    prompt_logprobs: Readout | None = None
    echo: bool = False
