"""`logprobe check`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from logprobe.conformance import CannotRunError, Report
from logprobe.conformance.catalog import select
from logprobe.conformance.options import Precision, make_options
from logprobe.conformance.reporting import reports, terminal
from logprobe.conformance.rule import Profile
from logprobe.conformance.runner import run
from logprobe.conformance.wire.exchange import KEY_VARIABLE

_STDOUT = Path("-")


def check(
    url: Annotated[str | None, typer.Argument(help="The server, with or without /v1.")] = None,
    profile: Annotated[
        Profile,
        typer.Option(help="What OpenAI documents; with vLLM's extensions; or with ours, all MUST."),
    ] = Profile.OPENAI,
    model: Annotated[str | None, typer.Option(help="By default, the first listed.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, help="Sent as a bearer token, never shown.")
    ] = None,
    precision: Annotated[
        Precision | None,
        typer.Option(help="Sets the tolerance. By default bfloat16, or float32 for logprobe."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="How far two values may differ, in nats.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(help="Also compare with a file from `logprobe reference`.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="A rule's id, its first parts, or a pattern with *. May be repeated."),
    ] = None,
    heavy: Annotated[
        bool, typer.Option("--heavy", help="Add probes that could crash the server.")
    ] = False,
    expected_failures: Annotated[
        Path | None, typer.Option(help="A TOML file of rules whose failure is known.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each reply.")] = 60.0,
    json: Annotated[Path | None, typer.Option(help="Write JSON here; - is stdout.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Write Markdown here.")] = None,
    list_rules: Annotated[
        bool, typer.Option("--list", help="List the rules that would run, and send nothing.")
    ] = False,
) -> None:
    """Judge whether a server's logprobs can be trusted.

    Exits with 0 if it conforms, 1 if it fails a MUST rule, and 2 if it could not be judged.
    """
    formats = [(json, reports.as_json), (junit, reports.as_junit), (markdown, reports.as_markdown)]
    outputs = [(path, render) for path, render in formats if path is not None]
    with exit_if_cannot_run():
        options = make_options(
            profile=profile,
            model=model,
            api_key=api_key,
            precision=precision,
            tolerance=tolerance,
            timeout=timeout,
            heavy=heavy,
            only=only or (),
            reference=reference,
            expected_failures=expected_failures,
        )
        rules = select(options)
        if list_rules:
            terminal.print_rules(rules, profile, terminal.make_console())
            return
        if url is None:
            raise CannotRunError("Give the server's URL, such as http://localhost:8000.")
        paths = [path for path, _ in outputs]
        _check_outputs(paths, [path for path in (reference, expected_failures) if path])
        try:
            with terminal.progress(len(rules)) as before:
                report = run(url, options, before)
        except CannotRunError as error:
            # The files are still written, or those of an earlier run would pass for this one's.
            report = Report(profile=profile, tolerance=options.tolerance, error=str(error))
            print(f"logprobe: {error}", file=sys.stderr)
        else:
            terminal.print_report(report, terminal.make_console(stderr=_STDOUT in paths))
        for path, render in outputs:
            write(path, render(report))
    raise typer.Exit(report.exit_code)


@contextmanager
def exit_if_cannot_run() -> Iterator[None]:
    try:
        yield
    except CannotRunError as error:
        print(f"logprobe: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


def require_writable(path: Path) -> None:
    """Says so before the work is done, and leaves what the file holds."""
    writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path != _STDOUT and (path.is_dir() or not path.parent.is_dir() or not writable):
        raise CannotRunError(f"Cannot write a file at {path}.")


def write(path: Path, text: str) -> None:
    try:
        if path == _STDOUT:
            sys.stdout.write(text)
        else:
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CannotRunError(f"Cannot write {path}: {error.strerror}.") from None


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        require_writable(path)
        if path.resolve() in taken:
            raise CannotRunError(f"{path} is named twice, and would be overwritten.")
        taken.add(path.resolve())
