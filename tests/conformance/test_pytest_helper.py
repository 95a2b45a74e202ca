"""`rule_tests`, in a pytest run of its own."""

import subprocess
import sys
from pathlib import Path

SAMPLES = Path(__file__).with_name("samples")
MODULE = """
import pytest
from logprobe.conformance.testing import rule_tests
from support.faults import toy_app

@pytest.fixture(scope="module")
def url():
    return {url!r}

test_app = rule_tests(toy_app(), only=["chat.structured.entries", "embeddings"])
test_url = rule_tests({url!r}, only=["completions.echo.scores", "errors.model"])
test_listed = rule_tests(
    fixture="url",
    only=["completions.echo.text", "chat.stream.opening"],
    expected_failures={listed!r},
)
test_nowhere = rule_tests({url!r} + "/elsewhere", only=["chat.reply.valid"])
"""


def test_each_rule_is_a_test(relay, tmp_path):
    url = relay.plant(lambda call: call.forward("echo", "model"))
    listed = str(SAMPLES / "expected-failures.v1.toml")
    (tmp_path / "test_it.py").write_text(MODULE.format(url=url, listed=listed))
    tests = Path(__file__).parents[1]
    command = [sys.executable, "-m", "pytest", "-v", "-o", f"pythonpath={tests}"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=120
    ).stdout
    for line in (
        "test_app[chat.values.own-entry] PASSED",
        "test_app[embeddings.same-vector] SKIPPED",
        "test_url[completions.echo.text] FAILED",
        "test_url[completions.echo.scores] SKIPPED",
        "test_url[errors.model.unknown] XFAIL",
        "test_listed[completions.echo.text] XFAIL",
        "chat.stream.opening is listed as an expected failure, but passed",
        "test_nowhere[chat.reply.valid] FAILED",
        f"curl -sS {url}/v1/completions",
        "2 failed",
    ):
        assert line in output, output
