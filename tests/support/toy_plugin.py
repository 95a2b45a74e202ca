"""The toy model as the backend `toy`, for processes that no test can patch.

Its model is a folder, where each process that loads it leaves a file named by its id. A prompt
that starts with SLOW takes its time, one with FATAL kills its process, and one with NAN fails.
"""

import os
import signal
import time
from pathlib import Path

from logprobe.adapters import Plugin
from logprobe.contract import LoadError
from support.toy import toy_backend, toy_logits

SLOW, FATAL, NAN = "\x01", "\x02", "\x03"


def install(folder):
    """The environment variables with which a process finds this plugin."""
    (info := folder / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[logprobe.backends]\ntoy = {__name__}:plugin\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}


def _load(model):
    if not Path(model).is_dir():
        raise LoadError(f"There is no toy in '{model}'.")
    (trace := Path(model, str(os.getpid()))).touch()

    def logits(ids):
        if ord(FATAL) in ids[:2]:
            os.kill(os.getpid(), signal.SIGKILL)
        if ord(SLOW) in ids[:2]:
            with trace.open("a") as file:
                file.write(".")
            time.sleep(0.02)
        return toy_logits(ids) * (float("nan") if ord(NAN) in ids[:2] else 1)

    return toy_backend(logits, context_length=2048)


plugin = Plugin(load=_load, summary="A toy.")
