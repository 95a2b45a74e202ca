"""Varied JSON schemas, bounded so that even a model that babbles comes to an end."""


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}


_WORD = {"type": "string", "minLength": 1, "maxLength": 6}
_DIGIT = {"type": "integer", "minimum": -3, "maximum": 12}
SCHEMAS = {
    "flat": record(name=_WORD, age=_DIGIT, alive={"type": "boolean"}),
    "enum": {"enum": ["🦙", "日本", 'a"b', 1, 1.5, None, [1], {"a": "é"}]},
    "list": {"type": "array", "items": _DIGIT, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [_WORD, _DIGIT], "items": False, "minItems": 2},
    "numbers": record(
        x={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        n={"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 99},
    ),
    "strings": record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        day={"type": "string", "format": "date"},
    ),
    "optional": record(a=_DIGIT, b={"type": ["boolean", "null"]}, c=_WORD) | {"required": ["b"]},
    "union": {"oneOf": [record(k={"const": "cat"}, n=_DIGIT), record(k={"const": "dog"}, s=_WORD)]},
    "recursive": {
        "$defs": {"link": record(to={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})},
        "$ref": "#/$defs/link",
    },
    "both": {"allOf": [_DIGIT, {"minimum": 5}]},
}
