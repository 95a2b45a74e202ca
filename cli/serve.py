"""`logprobe serve`."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import typer

from logprobe.cli.console import set_up_logging, working
from logprobe.cli.listener import claim_port, run_server
from logprobe.cli.model_options import DEFAULT_MODEL, MODEL_HELP, with_model_options


@with_model_options
def serve(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The name that clients use. May be repeated.")
    ] = None,
    max_logprobs: Annotated[
        int, typer.Option(min=-1, help="The most alternatives a token; -1 for no limit.")
    ] = 100,
    ignore_unknown_fields: Annotated[
        bool,
        typer.Option(
            "--ignore-unknown-fields", help="Log unknown fields instead of refusing them."
        ),
    ] = False,
    allow_image_host: Annotated[
        list[str] | None,
        typer.Option(help="A host that images may be fetched from. May be repeated."),
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Serve a model behind the OpenAI API."""
    set_up_logging()
    with claim_port(host, port) as listener:
        with working(f"Loading {model}"):
            from logprobe.adapters import load_backend
            from logprobe.openai_layer import Settings, create_app

            backend = load_backend(model, **options)
        backends = dict.fromkeys(served_model_name or [model], backend)
        settings = Settings(max_logprobs=max_logprobs, ignore_unknown_fields=ignore_unknown_fields)
        if allow_image_host:
            settings = replace(settings, allow_image_hosts=tuple(allow_image_host))
        run_server(create_app(backends, settings), listener, backends)
