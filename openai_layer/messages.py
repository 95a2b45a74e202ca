"""Chat messages as clients send them, and their way to a `ChatPrompt`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, Tag, model_validator

from logprobe.contract import ChatPrompt, Image, Message, RequestError
from logprobe.openai_layer.strict import Neutral, Strict, by_shape, fault, string_or_array

Files = Mapping[str, bytes]
"""The bytes behind each image URL of a request."""


class ImageUrl(Strict):
    url: str
    """A data URL, or an http(s) URL on a host that the server was told to allow."""
    detail: Literal["auto", "low", "high"] = "auto"
    """`low` keeps the model from splitting the image into tiles."""


class ContentPart(Strict):
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None
    """Has no effect."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        if kind in ("input_audio", "file"):
            message = f"This server does not support '{kind}' parts, only text and images."
            raise fault(message, "unsupported_value", "type")
        return data

    @model_validator(mode="after")
    def _holds_what_its_type_says(self) -> Self:
        if getattr(self, self.type) is None:
            message = f"A part of this type needs '{self.type}'."
            raise fault(message, "missing_required_parameter", self.type)
        if sum(held is not None for held in (self.text, self.refusal, self.image_url)) > 1:
            raise fault(
                "A part holds only one of 'text', 'refusal' and 'image_url'.", "invalid_value"
            )
        return self


class ChatMessage(Strict):
    unsupported: ClassVar[Neutral] = {
        "annotations": ([],),
        "audio": (),
        "function_call": (),
        "reasoning_content": ("",),
        "refusal": ("",),
        "tool_call_id": (),
        "tool_calls": ([],),
    }

    role: Literal["system", "developer", "user", "assistant"]
    """`developer` is read as `system`."""
    content: Annotated[
        Annotated[str, Tag("<string>")]
        | Annotated[list[ContentPart], Field(min_length=1, fail_fast=True), Tag("<array>")],
        by_shape(string_or_array, "a string or an array of content parts"),
    ]
    """Text parts that follow one another are joined with a newline."""
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_tool_results(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("role") in ("tool", "function"):
            message = f"This server does not support '{data['role']}' messages."
            raise fault(message, "unsupported_value", "role")
        return data

    @property
    def text(self) -> str:
        """The content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(getattr(p, p.type) for p in self.content if p.image_url is None)

    def to_message(self, files: Files, salt: str | None = None) -> Message:
        role = "system" if self.role == "developer" else self.role
        if isinstance(self.content, str) or all(p.image_url is None for p in self.content):
            return Message(role, self.text, self.name)
        parts: list[str | Image] = []
        for is_text, run in itertools.groupby(self.content, lambda part: part.image_url is None):
            held = [getattr(part, part.type) for part in run]
            images = (Image(files[image.url], image.detail, salt) for image in held)
            parts += ["\n".join(held)] if is_text else images
        return Message(role, self.text, self.name, tuple(parts))


Messages = Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]


class TemplateOptions(Strict):
    """How messages become a prompt."""

    add_generation_prompt: bool | None = None
    """Open the assistant's turn. True unless `continue_final_message` is."""
    continue_final_message: bool = False
    """Leave the last message open, so that the reply goes on from it."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template."""
    add_special_tokens: bool | None = None
    """Add what the tokenizer adds, such as a BOS. Off for messages, whose template does that."""
    allow_special_tokens: bool = False
    """Read a control token's spelling inside a message as that token, not as plain text."""

    def chat_prompt(self, messages: list[ChatMessage], files: Files) -> ChatPrompt:
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "'continue_final_message' and 'add_generation_prompt' cannot both be true.",
                param="continue_final_message",
                code="invalid_parameter_combination",
            )
        opens_turn = self.add_generation_prompt is not False and not self.continue_final_message
        salt = getattr(self, "cache_salt", None)  # /tokenize has none
        return ChatPrompt(
            messages=tuple(message.to_message(files, salt) for message in messages),
            add_generation_prompt=opens_turn,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
            add_special_tokens=bool(self.add_special_tokens),
            allow_special_tokens=self.allow_special_tokens,
        )
