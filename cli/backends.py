"""`logprobe backends`."""

from __future__ import annotations

from logprobe.cli.console import set_up_logging
from logprobe.cli.model_options import flag_name


def backends() -> None:
    """List the installed backends, with the options that each takes."""
    from logprobe.adapters.registry import installed

    set_up_logging()
    found = installed()
    width = max((len(each.name) for each in found), default=0) + 2
    for each in found:
        source = "" if each.package == "logprobe" else f" (from {each.package})"
        print(f"{each.name:{width}}{each.plugin.summary}{source}")
        if each.plugin.options:
            print(" " * width + ", ".join(map(flag_name, each.plugin.options)))
