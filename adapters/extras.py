"""Optional dependencies."""

from __future__ import annotations

from importlib.util import find_spec

from logprobe.contract import LoadError


def require(extra: str, *modules: str) -> None:
    """Raises a `LoadError` that gives the pip command, if one of `modules` is not installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise LoadError(
            f"This needs {' and '.join(missing)}, from the '{extra}' extra: "
            f"run pip install 'logprobe[{extra}]', or pip install '.[{extra}]' in a checkout."
        )
