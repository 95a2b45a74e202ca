"""Real `logprobe serve` processes."""

import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

LOGPROBE = str(Path(sys.executable).with_name("logprobe"))
SHARED = Path(__file__).resolve().parents[3] / "shared"


@contextmanager
def serve(*arguments, command=LOGPROBE, **options):
    """Yields the server's root URL, without /v1. It listens on a free loopback port."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [command, "serve", *map(str, arguments), "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            **options,
        )
        watchdog = threading.Timer(600, process.kill)
        watchdog.start()
        try:
            greeting = next((line for line in process.stdout if line.startswith("Serving")), None)
            watchdog.cancel()
            if greeting is None:
                log.seek(0)
                raise RuntimeError(f"The server did not start:\n{log.read()}")
            yield re.search(r" at (http://\S+)/v1", greeting)[1]
        finally:
            watchdog.cancel()
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            process.stdout.close()
