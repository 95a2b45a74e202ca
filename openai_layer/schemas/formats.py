"""The ways in which a request asks for a reply in a format."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BeforeValidator, Field, JsonValue, model_validator

from logprobe.contract.shapes import ChoiceFormat, Format, JsonFormat, RegexFormat
from logprobe.openai_layer.schemas.strict import Neutral, Strict, fault

JsonObject = dict[str, JsonValue]

ANY_OBJECT = JsonFormat({"type": "object"})


def read_object(text: str, what: str) -> dict[str, Any]:
    """For a validator of a JSON object that is sent as a string."""
    try:
        value = orjson.loads(text)
        orjson.dumps(value)  # it writes no more levels than Python can recurse into
    except orjson.JSONDecodeError:
        value = None
    except orjson.JSONEncodeError:
        raise fault(f"{what} must not be nested so deeply.", "invalid_value") from None
    if not isinstance(value, dict):
        raise fault(f"{what} must be the text of a JSON object.", "invalid_value")
    return value


def _text_as_schema(value: Any) -> Any:
    return read_object(value, "A schema in a string") if isinstance(value, str) else value


JsonSchemaText = Annotated[JsonObject, BeforeValidator(_text_as_schema)]
"""A JSON schema, as an object or as the text of one."""


class NamedSchema(Strict):
    json_schema: JsonObject = Field(alias="schema")
    name: str | None = None
    """Has no effect."""
    description: str | None = None
    """Has no effect: the model is not shown the schema."""
    strict: bool | None = None
    """Passed on to a hosted API. A model that runs here always keeps to the schema."""


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        require_schema(self.type, self.json_schema, "json_schema")
        return self

    def to_format(self) -> Format | None:
        if self.json_schema is not None:
            return JsonFormat(self.json_schema.json_schema, self.json_schema.strict)
        return ANY_OBJECT if self.type == "json_object" else None


def require_schema(kind: str, schema: object, field: str) -> None:
    """For a validator: the type `json_schema` has a schema, and no other type has one."""
    if kind == "json_schema" and schema is None:
        raise fault(f"This type needs '{field}'.", "missing_required_parameter", field)
    if kind != "json_schema" and schema is not None:
        message = f"'{field}' goes only with the type 'json_schema'."
        raise fault(message, "invalid_parameter_combination", field)


class StructuredOutputs(Strict):
    """vLLM's field. It holds exactly one of these."""

    unsupported: ClassVar[Neutral] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: JsonSchemaText | None = Field(None, alias="json")
    json_object: bool = False
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: (
        Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True)]
        | None
    ) = None

    @model_validator(mode="after")
    def _holds_one(self) -> Self:
        held = (self.json_schema, self.json_object or None, self.regex, self.choice)
        if sum(value is not None for value in held) != 1:
            message = "Give exactly one of 'json', 'json_object', 'regex' and 'choice'."
            raise fault(message, "invalid_value")
        return self

    def to_format(self) -> Format:
        if self.choice is not None:
            return ChoiceFormat(tuple(self.choice))
        if self.regex is not None:
            return RegexFormat(self.regex)
        return ANY_OBJECT if self.json_schema is None else JsonFormat(self.json_schema)
