"""Fakes of other servers, behind respx. Each computes real values and has its server's quirks.

A class's docstring names the version, and the files of its source, that it was checked against.
"""

from support.upstreams.fake import URL, events, reply
from support.upstreams.hosted import Azure, OpenAi, OpenRouter, Reasoner, Together
from support.upstreams.lmdeploy import Lmdeploy
from support.upstreams.ollama import Ollama
from support.upstreams.sglang import Sglang
from support.upstreams.tgi import Tgi
from support.upstreams.vllm import Vllm

__all__ = [
    "URL",
    "Azure",
    "Lmdeploy",
    "Ollama",
    "OpenAi",
    "OpenRouter",
    "Reasoner",
    "Sglang",
    "Tgi",
    "Together",
    "Vllm",
    "events",
    "reply",
]
