"""What a backend is: jobs, events, capabilities and errors. Standard library and numpy only."""

from logprobe.contract.backend import Backend, Embeddings
from logprobe.contract.capabilities import Capabilities
from logprobe.contract.errors import (
    ContextLengthError,
    LoadError,
    LogprobeError,
    ModelError,
    RequestError,
    UnsupportedError,
)
from logprobe.contract.events import Event, Finished, FinishReason, Generated, Started
from logprobe.contract.jobs import (
    ChatPrompt,
    Image,
    Job,
    Message,
    Mode,
    NamedIds,
    Prompt,
    Readout,
    Sampling,
    TextPrompt,
    TokenPrompt,
)
from logprobe.contract.rows import ZERO_PROBABILITY, Rows
from logprobe.contract.shapes import Format, Tool
from logprobe.contract.token_model import Grammar, Output, Task, TokenModel
from logprobe.contract.tokenizer import Tokenizer

__all__ = [
    "ZERO_PROBABILITY",
    "Backend",
    "Capabilities",
    "ChatPrompt",
    "ContextLengthError",
    "Embeddings",
    "Event",
    "FinishReason",
    "Finished",
    "Format",
    "Generated",
    "Grammar",
    "Image",
    "Job",
    "LoadError",
    "LogprobeError",
    "Message",
    "Mode",
    "ModelError",
    "NamedIds",
    "Output",
    "Prompt",
    "Readout",
    "RequestError",
    "Rows",
    "Sampling",
    "Started",
    "Task",
    "TextPrompt",
    "TokenModel",
    "TokenPrompt",
    "Tokenizer",
    "Tool",
    "UnsupportedError",
]
