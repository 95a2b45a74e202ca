"""The routes that say what is served, and whether it is alive."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, Response

from logprobe.contract import Mode
from logprobe.contract.shapes import FormatKind, ToolMode
from logprobe.openai_layer.schemas.replies import Reply
from logprobe.openai_layer.server.catalog import Catalog
from logprobe.openai_layer.server.errors import Json, UnavailableError, json_response


class ModelCapabilities(Reply):
    context_length: int | None
    vocab_size: int | None
    max_logprobs: int | None
    max_completion_logprobs: int | None
    """The largest k after a text, where the model allows less there than after a chat."""
    chat: bool
    completions: bool
    images: bool
    token_ids: bool
    prompt_logprobs: bool
    prompt_alternatives: bool
    logprob_token_ids: bool
    whole_rows: bool
    """Whole rows, their entropy and named ids are read where the model runs."""
    logprobs_modes: list[Mode]
    default_logprobs_mode: Mode
    """For a request that names none."""
    sampling: list[str]
    floor_is_unmeasured: bool
    """-9999.0 stands for a value that was not measured, and not for probability zero."""
    formats: list[FormatKind]
    tool_choices: list[ToolMode]
    reasoning_effort: bool
    token_masks: bool
    """Formats and calls are enforced by this server, and not by one behind it."""
    embeddings: bool
    repeatable: bool
    """A raw logprob depends on the model and the tokens before it alone, to the last bit."""
    separates_salts: bool
    """Requests with different values of `cache_salt` share nothing that is cached."""
    start_token: str | None
    """What /v1/likelihood puts before a text prompt."""
    prompt_format: str | None
    """The prompt that the model was trained to rerank with, if it is a known reranker."""


class ModelCard(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    runner: str | None
    """What computes the model. Null where another server does."""
    image_runner: str | None
    """What computes the requests that have images. `torch` is loaded for the first of them."""
    runner_note: str | None
    """Why a faster runner was passed over."""
    weight_format: str | None
    """The format of quantised weights that run as they are stored, with float32's precision."""
    commit: str | None
    """The commit that was loaded, of a model or an adapter from the Hugging Face Hub."""
    base_commit: str | None
    """The same for an adapter's base."""
    weights_version: str | None = None
    """Present where weights can be swapped."""
    parent: str | None = None
    """The base, if this is an adapter."""
    capabilities: ModelCapabilities


class ModelList(Reply):
    object: Literal["list"]
    data: list[ModelCard]
    models: list[dict[Literal["name", "description", "release_date"], str]]
    """The same models, for TypeSafe's SDK."""


class Health(Reply):
    status: Literal["ok"]


def _brief(card: Json) -> Json:
    """A model as TypeSafe's SDK lists it. The only date known is that on which it was loaded."""
    date = datetime.fromtimestamp(card["created"], UTC).date().isoformat()
    return {"name": card["id"], "description": "Served by logprobe.", "release_date": date}


def add_model_routes(router: APIRouter, catalog: Catalog) -> None:
    @router.get("/v1/models", tags=["Models"], response_model=ModelList)
    async def list_models() -> Response:
        """Every served name, with its context length and capabilities."""
        cards = [catalog.card(model) for model in catalog.models]
        return json_response({"object": "list", "data": cards, "models": list(map(_brief, cards))})

    # Hub ids hold a slash.
    @router.get("/v1/models/{model:path}", tags=["Models"], response_model=ModelCard)
    async def get_model(model: str) -> Response:
        """One model's context length and capabilities."""
        return json_response(catalog.card(catalog.find(model)))

    @router.head("/health", include_in_schema=False)
    @router.get("/health", tags=["Models"], response_model=Health)
    async def health() -> Response:
        """200 while every model can serve, and 503 otherwise."""
        for model in catalog.models:
            if not model.backend.healthy():
                message = f"The model '{model.name}' can serve no more requests."
                raise UnavailableError(message, code="model_unavailable")
        return json_response({"status": "ok"})
