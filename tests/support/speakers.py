"""Toy models with real chat templates, which say what they are told to where they may."""

import numpy as np

from logprobe.adapters import TokenBackend
from logprobe.adapters.llamacpp.chat_template import render
from logprobe.engine_local import EngineModel
from support.toy import END, PIECES, ToyTokenizer, toy_engine, toy_logits

_TEMPLATE = """{% if tools %}<|start|>tools
{{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
THOUGHT{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{{ opening }}{% endif %}"""
_JSON = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
_TAGGED = f"<tool_call>\n{_JSON.replace('KEY', 'arguments')}\n</tool_call>"
_THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
TEMPLATES = {
    style: _TEMPLATE.replace("CALL", call).replace("THOUGHT", thought)
    for style, (call, thought) in {
        "hermes": (_TAGGED, ""),
        "thinker": (_TAGGED, _THOUGHT),
        "llama": (_JSON.replace("KEY", "parameters"), ""),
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

    def render_chat(self, messages, **options):
        return render(self.chat_template, messages, **options)


class Speaker:
    """Prefers the tokens of `line` and then the end. Once it is off its line, it babbles."""

    def __init__(self, style):
        self.tokenizer = TemplateTokenizer(style)
        self.line = ""

    def backend(self):
        """Each has its own cache, which would not know of another line."""
        return TokenBackend(EngineModel(toy_engine(self.logits, 2048)), self.tokenizer)

    def logits(self, ids):
        logits = toy_logits(ids)
        said = b"".join(PIECES[token] for token in ids).rpartition(b"<|start|>assistant\n")[2]
        if (line := self.line.encode()).startswith(said):
            rest = line[len(said) :]
            fitting = [token for token, piece in enumerate(PIECES) if rest.startswith(piece)]
            logits[max(fitting, key=lambda token: len(PIECES[token]), default=END)] = np.float32(14)
        return logits
