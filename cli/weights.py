"""The flags of `serve` for adapters and new weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from logprobe.cli.console import working
from logprobe.contract import Backend, LoadError

_PANEL = "Adapters (docs/adapters.md)"

LoraModules = Annotated[
    list[str] | None,
    typer.Option(
        help="NAME=FOLDER: a LoRA adapter to serve beside the model. May be repeated.",
        rich_help_panel=_PANEL,
    ),
]
WeightsDir = Annotated[
    Path | None,
    typer.Option(
        help="Let clients with a key load adapters and new weights from under this folder.",
        rich_help_panel=_PANEL,
    ),
]


def adapter_folders(pairs: Sequence[str] | None, taken: Sequence[str]) -> dict[str, Path]:
    """By name. A mistake is told before the base loads."""
    folders: dict[str, Path] = {}
    for pair in pairs or ():
        name, _, folder = pair.partition("=")
        if not (name and folder):
            raise LoadError(f"--lora-modules takes NAME=FOLDER, not '{pair}'.")
        if name in folders or name in taken:
            raise LoadError(f"--lora-modules gives the name '{name}', which is taken.")
        folders[name] = Path(folder).expanduser()
        if not folders[name].is_dir():
            raise LoadError(f"--lora-modules gives '{folder}', which is not a folder.")
    return folders


def load_adapters(base: Backend, folders: Mapping[str, Path]) -> dict[str, Backend]:
    backends = {}
    for name, folder in folders.items():
        with working(f"Loading {name!r}"):
            backends[name] = base.with_adapter(folder)
    return backends
