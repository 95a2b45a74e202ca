"""Starts or joins a Ray cluster, and shares it out. Ray is imported only once it is set up."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from unittest.mock import patch

from logprobe.adapters.extras import require
from logprobe.contract import LoadError, LogprobeError
from logprobe.contract.errors import first_sentence


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Joins the cluster at `address`, or runs one on this machine alone. Raises `LoadError`."""
    require("ray", "ray")
    if address is not None and ("://" in address or address in ("", "local")):
        raise LoadError("A Ray address is 'auto' or the head's HOST:PORT, on one of its nodes.")
    # Ray reads these as it is imported, and hands them down to its processes.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Or a late call from some thread would start a second cluster, with Ray's own defaults.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or a few lines for each request
    if address is None:
        # On Linux too, this is the switch that keeps Ray on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        with _stdout_on_stderr():
            _connect(address)
    except Exception as error:
        _disconnect()
        what = "start Ray" if address is None else f"join the Ray cluster at '{address}'"
        raise LoadError(f"Cannot {what}: {first_sentence(error)}") from error
    try:
        yield
    finally:
        _disconnect()


def _connect(address: str | None) -> None:
    import ray
    from ray._private import node, ray_constants

    # Workers would print on standard output, where the scores go.
    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address is not None:
        ray.init(address, **quiet)
        return
    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("It was imported before it could be kept on loopback.")
    # With the dashboard and the statistics both off, the dashboard's process still starts, and
    # asks three clouds' metadata services where it is. It has no switch. Finding a TPU asks too.
    with patch.object(node.Node, "start_api_server"):
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **quiet)


def _disconnect() -> None:
    """Ray gives its raylet a second to stop. On a busy machine, that leaves its agents behind."""
    import ray

    psutil = import_module("psutil")  # Ray puts a copy on the path

    below = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet":
                below += child.children(recursive=True)
    ray.shutdown()
    for process in below:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Ray's C++ writes to standard output until it has opened its log."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def share(replicas: int, *, gpus: bool) -> dict[str, float]:
    """What each replica reserves, as an actor's options. Its CPUs also set its thread count."""
    import ray
    from ray._private import state

    free = list(state.available_resources_per_node().values())  # type: ignore[no-untyped-call]
    return divide(free, replicas, gpus=gpus and bool(ray.cluster_resources().get("GPU")))


def divide(nodes: Sequence[Mapping[str, float]], replicas: int, *, gpus: bool) -> dict[str, float]:
    """The largest equal share that fits, given what each node has free. None can span two."""
    kinds = ["GPU", "CPU"] if gpus else ["CPU"]
    if not (nodes := [node for node in nodes if all(node.get(kind) for kind in kinds)]):
        raise LoadError(f"No node of the Ray cluster has a free {' and a free '.join(kinds)}.")
    placed = Counter[int]()

    def part(kind: str, node: int, count: int) -> float:
        return min(nodes[node][kind] / count, 1 if kind == "GPU" else math.inf)

    for _ in range(replicas):
        roomiest = max(range(len(nodes)), key=lambda i: [part(k, i, placed[i] + 1) for k in kinds])
        placed[roomiest] += 1

    def each(kind: str) -> float:
        least = min(part(kind, node, count) for node, count in placed.items())
        # Ray takes whole numbers, or a fraction of one unit that must not straddle two.
        return math.floor(least) if least >= 1 else math.floor(1e4 / math.ceil(1 / least)) / 1e4

    return {"num_cpus": each("CPU"), "num_gpus": each("GPU") if gpus else 0}


@dataclass(frozen=True)
class Failure:
    """An error as a value. Raised, it would be wrapped by Ray, and logged with the user's text."""

    kind: type[LogprobeError]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, error: LogprobeError) -> Failure:
        return cls(type(error), vars(error))

    def error(self) -> LogprobeError:
        # Not through `__init__`, whose parameters are each subclass's own.
        error = self.kind.__new__(self.kind, self.attributes["message"])
        vars(error).update(self.attributes)
        return error
