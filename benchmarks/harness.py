"""What the HTTP benchmarks share: fresh servers, and the workloads and timer in ../shared."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT.parent / "shared/yardstick"), str(ROOT / "tests")]

import workloads  # noqa: E402
from time_server import run as time_server  # noqa: E402

from support.server import serve  # noqa: E402

__all__ = ["MODEL", "paused_peer", "peer", "serve", "time_server", "workloads"]

# So that a benchmark that is ended still stops its servers.
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def peer(command):
    """Starts another server with `--host` and `--port` added, and yields its root URL."""
    with _started(command) as (url, _):
        yield url


@contextmanager
def paused_peer(command):
    """Like `peer`, but it runs only inside `with turn() as url`, since an idle one may spin."""
    with _started(command) as (url, process):

        @contextmanager
        def turn():
            os.killpg(process.pid, signal.SIGCONT)
            yield url
            os.killpg(process.pid, signal.SIGSTOP)

        os.killpg(process.pid, signal.SIGSTOP)
        yield turn


@contextmanager
def _started(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    words += ["--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            while not _healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{words[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.2)
            yield url, process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGCONT)
                os.killpg(process.pid, signal.SIGTERM)


def _healthy(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False
