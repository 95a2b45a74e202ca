"""Chat messages as clients send them, and their way to a `ChatPrompt`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, Tag, model_validator

from logprobe.contract import ChatPrompt, Image, Message, RequestError
from logprobe.openai_layer.schemas.strict import Neutral, Strict, by_shape, fault, string_or_array
from logprobe.openai_layer.schemas.tools import ChatTools, PastCall, declared

Files = Mapping[str, bytes]
"""The bytes behind each image URL of a request."""

_OWNERS = {
    "reasoning": "assistant",
    "reasoning_content": "assistant",
    "tool_calls": "assistant",
    "tool_call_id": "tool",
}
_MISSING = "missing_required_parameter"

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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
            raise fault(message, _MISSING, self.type)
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
        "refusal": ("",),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    """`developer` is read as `system`."""
    content: Annotated[
        Annotated[str, Tag("<string>")]
        | Annotated[list[ContentPart], Field(min_length=1, fail_fast=True), Tag("<array>")],
        by_shape(string_or_array, "a string or an array of content parts"),
    ] = ""
    """Text parts that follow one another are joined with a newline."""
    name: str | None = None
    reasoning_content: str = ""
    """The assistant's earlier reasoning, for a template that shows it."""
    reasoning: str = ""
    """Another name for `reasoning_content`."""
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: str | None = None
    parsed: Any = None
    """Has no effect. OpenAI's SDK sends it back."""
    type: Literal["text", "message"] | None = None
    """Has no effect. lm-eval sends it."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_function_results(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("role") == "function":
            message = "This server does not support 'function' messages; use 'tool'."
            raise fault(message, "unsupported_value", "role")
        return data

    @model_validator(mode="before")
    @classmethod
    def _read_null_as_empty(cls, data: Any) -> Any:
        """Clients send back the null content of a reply that said nothing."""
        said_nothing = isinstance(data, dict) and data.get("content", "") is None
        return data | {"content": ""} if said_nothing and data.get("role") == "assistant" else data

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        for name, role in _OWNERS.items():
            if getattr(self, name) and self.role != role:
                raise fault(f"Only the role '{role}' has '{name}'.", "invalid_value", name)
        if self.role == "tool" and self.tool_call_id is None:
            raise fault("'tool_call_id' is required.", _MISSING, "tool_call_id")
        if len(thoughts := {self.reasoning, self.reasoning_content} - {""}) > 1:
            raise fault("'reasoning' and 'reasoning_content' differ.", "invalid_value", "reasoning")
        if not ("content" in self.model_fields_set or self.tool_calls or thoughts):
            raise fault("'content' is required.", _MISSING, "content")
        parts = () if isinstance(self.content, str) else self.content
        if self.role == "tool" and any(part.image_url for part in parts):
            raise fault("A tool's result cannot hold images.", "unsupported_value", "content")
        return self

    @property
    def text(self) -> str:
        """The content without its images."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(getattr(p, p.type) for p in self.content if p.image_url is None)

    def to_message(self, files: Files, salt: str | None = None) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            self.text,
            self.name,
            self._parts(files, salt),
            self.reasoning_content or self.reasoning,
            tuple(call.to_call() for call in self.tool_calls),
            self.tool_call_id,
        )

    def _parts(self, files: Files, salt: str | None) -> tuple[str | Image, ...]:
        if isinstance(self.content, str) or all(p.image_url is None for p in self.content):
            return ()
        parts: list[str | Image] = []
        for is_text, run in itertools.groupby(self.content, lambda part: part.image_url is None):
            held = [getattr(part, part.type) for part in run]
            images = (Image(files[image.url], image.detail, salt) for image in held)
            parts += ["\n".join(held)] if is_text else images
        return tuple(parts)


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
    tools: ChatTools = Field(default_factory=list)
    """The functions that the model is told of."""
    reasoning_effort: ReasoningEffort | None = None
    """How long the model should think, where its template or its host takes that."""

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
            tools=declared(self.tools),
            reasoning_effort=self.reasoning_effort,
        )
