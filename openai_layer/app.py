"""Puts the routes together, as a router or as a whole app."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version

from fastapi import APIRouter, FastAPI

from logprobe.contract import Backend
from logprobe.openai_layer.catalog import Catalog
from logprobe.openai_layer.errors import EnvelopeRoute, no_such_route, wrong_method
from logprobe.openai_layer.responses import ErrorReply
from logprobe.openai_layer.routes_generation import add_generation_routes
from logprobe.openai_layer.routes_llamacpp import add_llamacpp_routes
from logprobe.openai_layer.routes_models import add_model_routes
from logprobe.openai_layer.routes_page import add_page_routes
from logprobe.openai_layer.routes_tokenizer import add_tokenizer_routes
from logprobe.openai_layer.settings import Settings


def create_router(backends: Mapping[str, Backend], settings: Settings | None = None) -> APIRouter:
    """The routes for `backends`, by model name, to include in any FastAPI app.

    Several names may share one backend. Closing the backends is left to the caller.
    """
    catalog = Catalog(backends, settings or Settings())
    router = APIRouter(
        route_class=EnvelopeRoute,
        responses={
            "4XX": {"model": ErrorReply, "description": "Refused; `param` names the cause."},
            "5XX": {"model": ErrorReply, "description": "The model or the server failed."},
        },
    )
    add_generation_routes(router, catalog)
    add_llamacpp_routes(router, catalog)
    add_model_routes(router, catalog)
    add_tokenizer_routes(router, catalog)
    return router


def create_app(backends: Mapping[str, Backend], settings: Settings | None = None) -> FastAPI:
    """An ASGI app with the routes of `create_router`, and their documentation at /docs."""
    app = FastAPI(
        title="logprobe",
        summary="An OpenAI-compatible server whose log-probabilities are exact.",
        version=version("logprobe"),
        redoc_url=None,
        exception_handlers={404: no_such_route, 405: wrong_method},
    )
    app.include_router(create_router(backends, settings))
    add_page_routes(app)
    return app
