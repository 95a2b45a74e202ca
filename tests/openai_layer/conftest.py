import asyncio
import json

import pytest
from jsonschema import Draft202012Validator

from support.toy import toy_backend
from support.wire import Client


@pytest.fixture(scope="module")
def toy():
    backend = toy_backend()
    yield backend
    asyncio.run(backend.aclose())


@pytest.fixture(scope="module")
def client(toy):
    with Client(toy, max_logprobs=-1) as client:
        yield client


def with_nullable(node):
    """OpenAPI's `nullable: true`, in the words of JSON Schema."""
    if isinstance(node, list):
        return [with_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: with_nullable(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


@pytest.fixture(scope="session")
def violations(shared):
    document = with_nullable(json.loads((shared / "openai/schemas.json").read_text()))

    def check(name, reply):
        validator = Draft202012Validator(document | {"$ref": f"#/components/schemas/{name}"})
        return [error.json_path for error in validator.iter_errors(reply)]

    return check
