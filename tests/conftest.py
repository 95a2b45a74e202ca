import gc
import os
from pathlib import Path

import pytest

# Triton reads this when it is first imported.
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Loading a model runs the garbage collector, which would take most of a test's time over all
    that has been imported so far. So each file hides what is already alive from the collector."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def smol_url():
    """The root URL of a real server with its default model, SmolLM2-135M-Instruct."""
    from support.server import serve

    with serve() as url:
        yield url


@pytest.fixture(scope="session")
def shared():
    """Public data and specifications that lie beside the checkout."""
    from support.server import SHARED

    if not SHARED.is_dir():
        pytest.skip("needs the ../shared folder")
    return SHARED
