"""The served models, by name."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from logprobe.contract import Backend, RequestError
from logprobe.openai_layer.errors import Json, NotFoundError
from logprobe.openai_layer.settings import Settings


@dataclass(frozen=True)
class Model:
    """A backend under one of its names."""

    name: str
    backend: Backend
    settings: Settings

    @property
    def max_logprobs(self) -> int | None:
        """The largest k that both the operator and the backend allow."""
        capabilities = self.backend.capabilities
        limits = (self.settings.max_logprobs, capabilities.max_logprobs, capabilities.vocab_size)
        return min((k for k in limits if k is not None and k >= 0), default=None)


class Catalog:
    def __init__(self, backends: Mapping[str, Backend], settings: Settings) -> None:
        if not backends:
            raise ValueError("There must be at least one backend to serve.")
        self.settings = settings
        self.models = [Model(name, backend, settings) for name, backend in backends.items()]
        self._created = int(time.time())

    def find(self, name: str | None) -> Model:
        """With no name, the only backend, under its first name."""
        first = self.models[0]
        if name is None and all(model.backend is first.backend for model in self.models):
            return first
        for model in self.models:
            if model.name == name:
                return model
        served = "This server has " + ", ".join(f"'{model.name}'" for model in self.models) + "."
        if name is None:
            raise RequestError(
                f"'model' is required. {served}", param="model", code="missing_required_parameter"
            )
        raise NotFoundError(
            f"There is no model '{name[:200]}'. {served}", param="model", code="model_not_found"
        )

    def card(self, model: Model) -> Json:
        capabilities = {
            name: sorted(value) if isinstance(value, frozenset) else value
            for name, value in asdict(model.backend.capabilities).items()
        }
        runner = {name: capabilities.pop(name) for name in ("runner", "runner_note")}
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "logprobe",
            "max_model_len": model.backend.capabilities.context_length,
            **runner,
            "capabilities": capabilities
            | {
                "max_logprobs": model.max_logprobs,
                "default_logprobs_mode": model.settings.logprobs_mode,
            },
        }
