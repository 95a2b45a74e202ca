"""Messages, formats and tools in OpenAI's own words, and the probes for the last two."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace

from logprobe.adapters.remote.dialects.text_dialect import Part, TextDialect
from logprobe.adapters.remote.failures import nonsense
from logprobe.adapters.remote.probing import PROMPT
from logprobe.adapters.remote.traits import Traits
from logprobe.adapters.remote.upstream import Json
from logprobe.contract import ChatPrompt, Job, Message, RequestError, Sampling
from logprobe.contract.errors import UpstreamError
from logprobe.contract.shapes import JsonFormat, Tool, ToolChoice

_SCHEMA = {
    "type": "object",
    "properties": {"q": {"type": "integer", "enum": [7]}},
    "required": ["q"],
    "additionalProperties": False,
}
_PROBE_TOKENS = 128


def chat_fields(job: Job, prompt: ChatPrompt) -> Json:
    fields: Json = {"messages": [_message(message) for message in prompt.messages]}
    if isinstance(job.format, JsonFormat):
        # Without `strict`, a host only tries its best.
        named = {"name": "reply", "strict": True, "schema": job.format.schema}
        fields["response_format"] = (
            {"type": "json_object"}
            if job.format.schema == {"type": "object"}
            else {"type": "json_schema", "json_schema": named}
        )
    if prompt.tools:
        choice = job.tool_choice
        fields |= {"tools": list(map(_tool, prompt.tools)), "tool_choice": choice.mode}
        if choice.mode == "required" and len(choice.among) == 1 and not choice.parallel:
            fields["tool_choice"] = {"type": "function", "function": {"name": choice.among[0].name}}
        if not choice.parallel:
            fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: Tool) -> Json:
    declaration = tool.declaration()
    declaration["function"] |= {"strict": True} if tool.strict else {}
    return declaration


def _message(message: Message) -> Json:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **given}


class Calls:
    """Reads the tool calls of one stream, which must come one after the other."""

    def __init__(self) -> None:
        self._seen: list[object] = []

    def parts(self, delta: Json) -> Iterator[Part]:
        for call in delta.get("tool_calls") or ():
            function, name = call.get("function") or {}, None
            if call["index"] not in self._seen:
                self._seen.append(call["index"])
                name = str(function["name"])
            elif call["index"] != self._seen[-1]:
                raise nonsense("the pieces of several tool calls mixed up")
            yield Part(function.get("arguments") or "", kind="tool_call", calls=name)


async def probe_shapes(dialect: TextDialect, traits: Traits) -> Traits:
    """Many servers take these fields and do nothing, so each has to show that it obeys."""
    chat = ChatPrompt(messages=(Message("user", PROMPT),))
    job = Job(prompt=chat, max_tokens=_PROBE_TOKENS, sampling=Sampling(temperature=0))

    async def obeys(job: Job, kind: str | None) -> bool:
        try:
            texts = [part.text async for part in dialect.generate(job) if part.kind == kind]
            return bool(json.loads("".join(texts)) == {"q": 7})
        except (RequestError, UpstreamError, ValueError):
            return False

    if await obeys(replace(job, format=JsonFormat(_SCHEMA)), None):
        traits = replace(traits, formats=frozenset({"json"}))
    tools = (Tool("f", _SCHEMA, strict=True),)
    choice = ToolChoice("required", tools, parallel=False)
    if await obeys(
        replace(job, prompt=replace(chat, tools=tools), tool_choice=choice), "tool_call"
    ):
        traits = replace(traits, tool_choices=frozenset({"none", "auto", "required"}))
    return traits
