"""The choice of a replica, and the flags. None of this starts Ray."""

import inspect
import subprocess
import sys
from collections import Counter

import pytest

from logprobe.adapters.affinity import Affinity
from logprobe.adapters.ray_backend import RayBackend
from logprobe.contract import Backend, Job, TextPrompt

IDLE = {0: 0, 1: 0}
SHOTS = "Some worked examples. " * 20


def job(text, salt=None):
    return Job(prompt=TextPrompt(text), cache_salt=salt)


def test_the_longest_match_wins():
    affinity = Affinity()
    affinity.choose(job(SHOTS + "a" * 300), {0: 0})
    affinity.choose(job(SHOTS + "b" * 300), {1: 0})
    assert affinity.choose(job(SHOTS + "a" * 300 + "?"), IDLE) == 0


def test_a_few_shared_words_do_not_pile_prompts_on_one_replica():
    affinity = Affinity()
    homes = [affinity.choose(job("You are helpful. " + c * 400), IDLE) for c in "abcdef"]
    assert Counter(homes) == {0: 3, 1: 3}


def test_an_overloaded_replica_is_relieved():
    affinity, loads = Affinity(), dict(IDLE)
    for i in range(60):
        loads[affinity.choose(job(f"{SHOTS}{i}"), loads)] += 1
        if i == 3:
            assert loads == {0: 4, 1: 0}
    assert max(loads.values()) <= 2 * min(loads.values()) + 4


def test_tenants_do_not_steer_each_other():
    affinity = Affinity()
    assert [affinity.choose(job(SHOTS, salt), IDLE) for salt in "abab"] == [0, 1, 0, 1]


def test_no_method_of_a_backend_is_left_to_its_default():
    methods = {name for name, value in vars(Backend).items() if inspect.isfunction(value)}
    assert methods <= vars(RayBackend).keys()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--ray-address", "auto"], "--ray-address needs --replicas"),
        (["--replicas", "2", "--config", "models.toml"], "cannot go with --config"),
        (["--replicas", "2"], "pip install 'logprobe[ray]'"),
    ],
)
def test_a_mistake_is_named(arguments, said):
    program = "import sys; sys.modules['ray'] = None; from logprobe.cli.main import main; main()"
    command = [sys.executable, "-c", program, "serve", "--port", "0", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and said in done.stderr.splitlines()[-1]
