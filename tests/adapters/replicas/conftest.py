"""One real local Ray cluster: the one that `logprobe serve --replicas 2` starts for itself."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from support.server import serve
from support.toy_plugin import install


@dataclass
class Cluster:
    url: str
    model: Path
    address: str
    environment: dict
    server: psutil.Process


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    model = tmp_path_factory.mktemp("toy")
    environment = os.environ | install(tmp_path_factory.mktemp("site"))
    environment |= {
        "RAY_AUTH_TOKEN": secrets.token_hex(16),  # or Ray writes one into the home folder
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # for those that join: it is on loopback
    }
    # Two for each replica, and one left for `score`.
    own = environment | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 5, "GPU": 0}'}
    del own["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    with serve(model, "--backend", "toy", "--replicas", 2, env=own) as url:
        raylet = psutil.Process(int(next(model.iterdir()).name)).parent()
        flags = dict(flag.partition("=")[::2] for flag in raylet.cmdline())
        server = raylet.parent()
        yield Cluster(url, model, flags["--gcs-address"], environment, server)
        started = server.children(recursive=True)
    _, left = psutil.wait_procs(started, timeout=20)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
