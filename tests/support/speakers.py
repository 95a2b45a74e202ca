"""Toy models with real chat templates, which say what they are told to where they may."""

import asyncio
import json
from contextlib import contextmanager
from functools import partial

import jinja2

from logprobe.adapters import TokenBackend
from logprobe.engine_local import EngineModel
from support.toy import END, PIECES, ToyTokenizer, toy_engine, toy_logits
from support.wire import Client

_TEMPLATE = """{% if tools %}<|start|>tools
{{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
THOUGHT{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{{ opening }}{% endif %}"""
_JSON = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
_TAGGED = f"<tool_call>\n{_JSON.replace('KEY', 'arguments')}\n</tool_call>"
_ONE_BY_ONE = (
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
)
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TEMPLATES = {
    style: _TEMPLATE.replace("CALL", call).replace("THOUGHT", thought)
    for style, (call, thought) in {
        "hermes": (_TAGGED, ""),
        "thinker": (_TAGGED, _THOUGHT),
        "llama": (_JSON.replace("KEY", "parameters"), ""),
        "coder": (_ONE_BY_ONE, ""),
        "xml": ("<tool_call><function={{ c.function.name }}></function></tool_call>", ""),
    }.items()
}

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "weather_now", "description": "Here and now"}},
]


def tagged(name="weather", arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class TemplateTokenizer(ToyTokenizer):
    def __init__(self, style):
        self.chat_template = TEMPLATES[style]
        jinja = jinja2.Environment(trim_blocks=True)
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        self._template = jinja.from_string(self.chat_template)

    def render_chat(self, messages, *, variables, continue_final_message, **options):
        text = self._template.render(messages=messages, **options, **variables)
        return text.removesuffix("<|end|>") if continue_final_message else text


def speaker(style, line):
    """Prefers the tokens of `line` and then the end. Once it is off its line, it babbles."""
    wanted = line.encode()

    def logits(ids):
        row = toy_logits(ids[-8:])
        said = b"".join(PIECES[token] for token in ids).rpartition(b"<|start|>assistant\n")[2]
        if wanted.startswith(said):
            rest = wanted[len(said) :]
            fitting = [token for token, piece in enumerate(PIECES) if rest.startswith(piece)]
            row[max(fitting, key=lambda token: len(PIECES[token]), default=END)] = 20
        return row

    return TokenBackend(EngineModel(toy_engine(logits, 2048)), TemplateTokenizer(style))


@contextmanager
def speaking(style, line=""):
    backend = speaker(style, line)
    try:
        with Client(backend) as client:
            yield client
    finally:
        asyncio.run(backend.aclose())
