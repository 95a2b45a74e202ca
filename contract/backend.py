"""The interface between the HTTP layer and whatever computes the numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence

from logprobe.contract.capabilities import Capabilities
from logprobe.contract.errors import UnsupportedError
from logprobe.contract.events import Event
from logprobe.contract.jobs import Job, Prompt
from logprobe.contract.tokenizer import Tokenizer


class Backend(ABC):
    """One served model. Only `capabilities` and `run` are required."""

    capabilities: Capabilities
    tokenizer: Tokenizer | None = None

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> AsyncGenerator[Event, None]:
        """Serves the jobs of one request, each of which has passed `capabilities.check`.

        A refusal is raised before the first event. Closing the iterator cancels the work.
        """

    async def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the model would see for `prompt`."""
        raise UnsupportedError("This model does not expose its tokenizer.", param="model")

    def healthy(self) -> bool:
        """False once the backend can serve nothing more."""
        return True

    def gauges(self) -> Mapping[str, int]:
        """What /metrics shows of the present load, such as `choices_waiting`."""
        return {}

    async def aclose(self) -> None:  # noqa: B027 (most backends hold nothing)
        """Releases threads, connections and memory."""
