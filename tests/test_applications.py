"""OpenAI's SDK against a real server, with formats, tools and the Responses API."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

ASK = [{"role": "user", "content": "Which animal lives in Peru?"}]
SCORED = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


class Animal(BaseModel):
    emoji: Literal["🦙", "🐧"]


@pytest.fixture(scope="module")
def sdk(smol_url):
    with openai.OpenAI(base_url=f"{smol_url}/v1", api_key="none") as sdk:
        yield sdk


@pytest.fixture(scope="module")
def usual(sdk):
    return {"model": sdk.models.list().data[0].id, "temperature": 0}


def spelled(entries):
    return bytes(byte for entry in entries for byte in entry.bytes).decode()


def test_parse(sdk, usual):
    reply = sdk.chat.completions.parse(**usual, messages=ASK, response_format=Animal, logprobs=True)
    (choice,) = reply.choices
    assert isinstance(choice.message.parsed, Animal)
    assert spelled(choice.logprobs.content) == choice.message.content
    assert any(entry.token.startswith("bytes:") for entry in choice.logprobs.content)
    sdk.chat.completions.create(**usual, messages=[*ASK, choice.message, *ASK], max_tokens=1)


def test_a_streamed_call_and_its_result(sdk, usual):
    usual = usual | {"tools": [openai.pydantic_function_tool(Animal)]}
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "logprobs": True}
    with sdk.chat.completions.stream(
        **usual, **asked, messages=ASK, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Animal)
    assert call.function.arguments in spelled(choice.logprobs.content)
    assert len(choice.logprobs.content) == reply.usage.completion_tokens - 1

    messages = [*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Yes"}]
    after = sdk.chat.completions.create(
        **usual, messages=messages, tool_choice="none", max_tokens=1
    )
    assert after.usage.prompt_tokens > reply.usage.total_tokens


def test_responses(sdk, usual):
    reply = sdk.responses.create(**usual, **SCORED, input=ASK, max_output_tokens=4)
    assert spelled(reply.output[0].content[0].logprobs) == reply.output_text != ""

    history = [*ASK, *reply.output, *ASK]
    with sdk.responses.stream(**usual, **SCORED, input=history, text_format=Animal) as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert final.output_parsed == Animal(**json.loads("".join(event.delta for event in deltas)))
    assert spelled(final.output[0].content[0].logprobs) == final.output_text
    assert {len(entry.top_logprobs) for event in deltas for entry in event.logprobs} == {2}
