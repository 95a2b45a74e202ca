"""`logprobe score`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from anyio.from_thread import start_blocking_portal

from logprobe.adapters.registry import prepare
from logprobe.adapters.remote.plugins import is_url
from logprobe.adapters.replicas.cluster import cluster, share
from logprobe.cli.console import console, set_up_logging, working
from logprobe.cli.model_options import MODEL_HELP, with_model_options
from logprobe.cli.replicas import RayAddress, Replicas, check_replicas, wants_gpus
from logprobe.cli.score_progress import show_progress
from logprobe.contract import Backend, RequestError
from logprobe.contract.errors import OptionError
from logprobe.scoring.files.label_lists import read_labels, split_labels
from logprobe.scoring.files.records import TEXT
from logprobe.scoring.files.score_file import FileRun, Measurer
from logprobe.scoring.files.source import Format, Hints, open_source
from logprobe.scoring.measures import Classification, Measure, Perplexity, measure_rows

BAD_ROWS = 3
"""The exit status of a run that came to the end, but could not score every row."""


class Normalize(StrEnum):
    none = "none"
    tokens = "tokens"
    bytes = "bytes"


def _labels(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Labels", show_default=False)


def _reading(text: str, **limits: Any) -> Any:
    panel = "Reading, where the file does not tell"
    return typer.Option(help=text, rich_help_panel=panel, show_default=False, **limits)


@with_model_options
def score(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    file: Annotated[
        Path, typer.Argument(help="CSV, TSV, JSON Lines, or a text on each line; - for a pipe.")
    ],
    column: Annotated[str, typer.Option(help="The column or field that holds the text.")] = TEXT,
    output: Annotated[
        Path | None,
        typer.Option(help="A .jsonl, .csv or .tsv file. The same command resumes a stopped run."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output, and do not resume.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many rows.")] = None,
    labels: Annotated[str | None, _labels("Choose among these: a,b,c.")] = None,
    labels_file: Annotated[Path | None, _labels("A label on each line, or a JSON array.")] = None,
    template: Annotated[
        str | None, _labels(r"The prompt, with {text}, {labels}, any {column}, and \n.")
    ] = None,
    no_chat: Annotated[bool, _labels("Leave out the model's chat template.", "--no-chat")] = False,
    normalize: Annotated[
        Normalize | None, _labels("Divide each label's logprob by its length.")
    ] = None,
    format: Annotated[Format | None, _reading("csv stands for any delimiter.")] = None,
    encoding: Annotated[str | None, _reading("Such as cp1251 or shift-jis.")] = None,
    delimiter: Annotated[str | None, _reading(r"One character; \t for a tab.")] = None,
    header: Annotated[
        int | None, _reading("The header's line. With 0, columns go by their numbers.", min=0)
    ] = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
    *,
    options: dict[str, Any],
) -> None:
    """Score each row of a file, or choose a label for it.

    Here --cache-gb defaults to 0, which keeps room for one context.
    """
    set_up_logging()
    check_replicas(replicas, ray_address)
    measure = _measure(column, labels, labels_file, template, no_chat, normalize)
    hints = Hints(format=format, encoding=encoding, delimiter=_delimiter(delimiter), header=header)
    load = _loader(model, options)
    with open_source(file, measure.inputs, hints) as source:
        run = FileRun(
            source=source,
            measure=measure,
            model=model,
            options=options,
            output=output,
            overwrite=overwrite,
            limit=limit,
        )
        if replicas is None:
            _score_file(run, _here(model, load))
        else:
            _score_file(run, _on_ray(load, replicas, ray_address, wants_gpus(options)))


def _score_file(run: FileRun, measuring: AbstractContextManager[Measurer]) -> None:
    start = run.check()
    for note in run.source.notes:
        console.print(note)
    for name, renamed in run.names.items():
        if renamed != name:
            console.print(f"The input has its own {name!r}, so the result is called {renamed!r}.")
    with measuring as measurer, show_progress(run, start) as on_row:
        end = run.run(measurer, on_row)
    if end.bad_rows:
        raise typer.Exit(BAD_ROWS)


@contextmanager
def _here(model: str, load: Callable[[], Backend]) -> Iterator[Measurer]:
    with working("Probing the server" if is_url(model) else f"Loading {model}"):
        backend = load()
    with start_blocking_portal() as portal:
        try:
            yield partial(measure_rows, portal, backend)
        finally:
            portal.call(backend.aclose)


@contextmanager
def _on_ray(
    load: Callable[[], Backend], replicas: int, address: str | None, gpus: bool
) -> Iterator[Measurer]:
    with cluster(address):
        from logprobe.scoring.ray_rows import measure_on_ray

        yield partial(measure_on_ray, load, replicas, share(replicas, gpus=gpus))


def _measure(
    column: str,
    labels: str | None,
    labels_file: Path | None,
    template: str | None,
    no_chat: bool,
    normalize: Normalize | None,
) -> Measure:
    if labels is not None and labels_file is not None:
        raise RequestError("Give --labels or --labels-file, not both.")
    if labels is None and labels_file is None:
        if template is not None or no_chat or normalize:
            flags = "--template, --no-chat and --normalize"
            raise RequestError(f"{flags} need --labels or --labels-file.")
        return Perplexity(column)
    return Classification(
        labels=read_labels(labels_file) if labels_file else split_labels(labels or ""),
        column=column,
        template=template and template.replace(r"\n", "\n"),
        chat=not no_chat,
        normalize=(normalize or Normalize.none).value,
    )


def _delimiter(given: str | None) -> str | None:
    delimiter = "\t" if given in (r"\t", "tab") else given
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise RequestError("--delimiter takes one character, other than a quote or a line break.")
    return delimiter


def _loader(model: str, options: dict[str, Any]) -> Callable[[], Backend]:
    """Rows share their start at most, so a larger cache would only fill up as the file goes by."""
    rest = dict(options)
    name = rest.pop("backend", None)
    try:
        return prepare(model, name, {"cache_gb": 0.0} | rest)
    except OptionError:
        return prepare(model, name, rest)
