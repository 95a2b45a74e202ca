"""`logprobe serve`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from logprobe.cli.console import set_up_logging, working
from logprobe.cli.listener import claim_port, run_server

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def serve(
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")] = DEFAULT_MODEL,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    dtype: Annotated[
        Dtype, typer.Option(help="auto is float32 on the CPU and the stored type on a GPU.")
    ] = Dtype.auto,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The name that clients use. May be repeated.")
    ] = None,
    max_logprobs: Annotated[
        int, typer.Option(min=-1, help="The most alternatives a token; -1 for no limit.")
    ] = 100,
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="The context in tokens, if less than the model's.")
    ] = None,
    cache_gb: Annotated[
        float | None,
        typer.Option(min=0, help="The prefix cache: by default 4, or 80% of a GPU's free memory."),
    ] = None,
    ignore_unknown_fields: Annotated[
        bool,
        typer.Option(
            "--ignore-unknown-fields", help="Log unknown fields instead of refusing them."
        ),
    ] = False,
) -> None:
    """Serve a model behind the OpenAI API."""
    set_up_logging()
    with claim_port(host, port) as listener:
        with working(f"Loading {model}"):
            from logprobe.adapters import load_torch
            from logprobe.openai_layer import Settings, create_app

            backend = load_torch(
                model,
                device=device,
                dtype=dtype.value,
                max_model_len=max_model_len,
                cache_gb=cache_gb,
            )
        backends = dict.fromkeys(served_model_name or [model], backend)
        settings = Settings(max_logprobs=max_logprobs, ignore_unknown_fields=ignore_unknown_fields)
        run_server(create_app(backends, settings), listener, backends)
