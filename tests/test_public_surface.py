"""What programs may rely on, held to public_surface.txt.

A line of that file never changes or goes once it is released. To add the lines of something new,
run `python tests/test_public_surface.py`.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

from logprobe.cli.main import app
from logprobe.openai_layer import create_app

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = [
    "adapters",
    "adapters.llamacpp",
    "conformance",
    "contract",
    "engine_local",
    "engine_local.pytorch",
    "openai_layer",
    "scoring",
]


def parameters(name, function):
    """A line each, so that a new optional one adds a line and changes none."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            by_place = f" at {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
            optional = "" if parameter.default is parameter.empty else ", optional"
            yield f"{name}({parameter.name}{by_place}{optional})"


def python_names():
    for package in PACKAGES:
        module = importlib.import_module(f"logprobe.{package}")
        for export in module.__all__:
            yield (name := f"{package}.{export}")
            value = getattr(module, export)
            members = {name: value} if inspect.isfunction(value) else {}
            if inspect.isclass(value):
                members = {f"{name}.{key}": m for key, m in vars(value).items() if key[0] != "_"}
                if dataclasses.is_dataclass(value) or "__init__" in vars(value):
                    members[name] = value.__init__
            for label, member in members.items():
                if inspect.isfunction(member):
                    yield label
                    yield from parameters(label, member)
                elif isinstance(member, property):
                    yield label


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"logprobe {name} {flag}" for flag in parameter.opts)


def routes():
    from support.toy import toy_backend

    for path, methods in create_app({"toy": toy_backend()}).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def surface():
    return {*python_names(), *flags(), *routes()}


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    assert pinned - found == set(), "This breaks programs that use a release."
    assert found - pinned == set(), "If this is meant to be public for good, pin it."


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted(surface().union(PINNED.read_text().splitlines()))) + "\n")
