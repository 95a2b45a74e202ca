"""What version 0.1.0 showed in its docs, and the files that it wrote, still work.

The samples are never regenerated. A half-finished scoring run is in scoring/files/test_resuming.py.
"""

import json
import pkgutil
from pathlib import Path

import pytest

from logprobe.cli.config import read_config
from logprobe.conformance import check
from logprobe.conformance.catalog import all_rules
from logprobe.conformance.options import make_options
from logprobe.conformance.reporting.reports import as_json
from logprobe.conformance.wire.hosting import hosted
from support.faults import toy_app
from support.relay import relay_to

TESTS = Path(__file__).parent
SAMPLES = TESTS / "conformance" / "samples"
SHOWN_IN_DOCS = {
    "adapters": "Plugin TokenBackend load_backend",
    "conformance": "CannotRunError Report check",
    "conformance.testing": "rule_tests",
    "contract": "Backend Capabilities LoadError LogprobeError TokenModel Tokenizer",
    "engine_local": "Engine EngineModel FunctionRunner",
    "openai_layer": "Settings create_app create_router",
    "scoring": "Ranked Scorer TextScore",
}


@pytest.mark.parametrize("module", SHOWN_IN_DOCS)
def test_the_documented_imports_work(module):
    for name in SHOWN_IN_DOCS[module].split():
        assert callable(pkgutil.resolve_name(f"logprobe.{module}:{name}"))


def test_a_config_file_opens(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    entries = read_config(TESTS / "cli" / "samples" / "models.v1.toml")
    assert [e.names for e in entries] == [("smol", "gpt-3.5-turbo"), ("small",), ("big-v1.5",)]


def test_a_reference_opens_whole():
    path = SAMPLES / "smollm2-135m.v1.json"
    assert make_options(reference=path).reference.model_dump() == json.loads(path.read_bytes())


def test_expected_failures_open():
    listed = make_options(expected_failures=SAMPLES / "expected-failures.v1.toml").expected_failures
    assert list(listed) == ["completions.echo.text", "chat.stream.opening"]


def test_no_rule_has_lost_its_id():
    """Files of expected failures and reports name rules by them."""
    assert set((SAMPLES / "rule-ids.txt").read_text().split()) - set(all_rules()) == set()


def test_whatever_reads_a_saved_report_reads_a_new_one():
    saved = json.loads((SAMPLES / "report.v1.json").read_bytes())
    with hosted(toy_app()) as url, relay_to(url) as relay:
        ignores_echo = relay.plant(lambda call: call.forward("echo"))
        new = json.loads(as_json(check(ignores_echo, only=["completions.echo.scores"])))

    results = {result["id"]: result for result in new["results"]}
    for then, now in [(saved, new), *((r, results[r["id"]]) for r in saved["results"])]:
        assert {key: type(now[key]) for key in then} == {key: type(then[key]) for key in then}
        for key in then.keys() & {"format", "version", "exit_code", "profile", "level", "outcome"}:
            assert now[key] == then[key]
