"""How much of a cluster each replica reserves."""

import subprocess
import sys

import pytest

from logprobe.adapters.replicas.cluster import divide
from logprobe.contract import LoadError


@pytest.mark.parametrize(
    ("free", "replicas", "cpus", "gpus"),
    [
        ([{"CPU": 4}, {"CPU": 4}], 1, 4, 0),  # eight are free, and on no one node
        ([{"CPU": 7}, {"CPU": 1}], 2, 3, 0),
        ([{"CPU": 6}, {"CPU": 3}, {}], 3, 3, 0),
        ([{"CPU": 2}], 5, 0.3333, 0),
        ([{"CPU": 64}, {"CPU": 2, "GPU": 2}], 2, 1, 1),
        ([{"CPU": 8, "GPU": 1}, {"CPU": 4, "GPU": 1}], 3, 4, 0.5),
        ([{"CPU": 2, "GPU": 8}, {"CPU": 8, "GPU": 2}], 2, 4, 1),
    ],
)
def test_a_share_fits_what_a_node_has_free(free, replicas, cpus, gpus):
    assert divide(free, replicas, gpus=bool(gpus)) == {"num_cpus": cpus, "num_gpus": gpus}


def test_a_full_cluster_is_told():
    with pytest.raises(LoadError, match="has a free GPU and a free CPU"):
        divide([{"CPU": 8}, {"GPU": 1}], 1, gpus=True)


UNPLACEABLE = """
import sys
from contextlib import ExitStack
from logprobe.adapters.replicas.cluster import cluster
with ExitStack() as resources:
    resources.enter_context(cluster(sys.argv[1]))
    from logprobe.adapters.replicas import backend
    backend.SECONDS_TO_PLACE = 1
    backend.RayBackend(list, 1, {"num_cpus": 4, "num_gpus": 0}, resources)
"""


def test_a_replica_that_finds_no_node_is_not_waited_for(cluster):
    command = [sys.executable, "-c", UNPLACEABLE, cluster.address]
    done = subprocess.run(
        command, env=cluster.environment, capture_output=True, text=True, timeout=240
    )
    assert "1 of 1 replicas found no node with 4 CPUs and 0 GPUs free" in done.stderr
