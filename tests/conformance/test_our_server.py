"""Our own server with a real model, held to every rule and to plain transformers."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from logprobe.cli.main import app
from logprobe.conformance import Outcome, check
from logprobe.conformance.references.file import read_reference
from support.models import SMOL

SAVED = Path(__file__).with_name("samples") / "smollm2-135m.v1.json"
NOT_IN_A_TEXT_MODEL = ("chat.images.", "likelihood.images.", "embeddings.")


def test_the_server_conforms(smol_url):
    report = check(smol_url, profile="logprobe", reference=SAVED)
    assert [f"{r.id}: {r.explain()}" for r in report.having(Outcome.FAIL)] == []
    unjudged = {r.id: r.reason for r in report.results if r.outcome is not Outcome.PASS}
    assert {id: why for id, why in unjudged.items() if not id.startswith(NOT_IN_A_TEXT_MODEL)} == {}
    assert (report.exit_code, report.tolerance) == (0, 1e-3)


def test_a_new_recording_agrees_with_the_saved_one(tmp_path):
    result = CliRunner().invoke(app, ["reference", SMOL, "-o", str(tmp_path / "new.json")])
    assert result.exit_code == 0, result.output
    new, saved = read_reference(tmp_path / "new.json"), read_reference(SAVED)
    for ours, theirs in zip(new.cases, saved.cases, strict=True):
        assert (ours.prompt, ours.ids) == (theirs.prompt, theirs.ids)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
        assert ours.next_logprobs == pytest.approx(theirs.next_logprobs, abs=1e-3)


def test_a_model_that_does_not_load_leaves_the_file_alone(tmp_path):
    (path := tmp_path / "kept.json").write_text("kept")
    result = CliRunner().invoke(app, ["reference", str(tmp_path), "-o", str(path)])
    assert result.exit_code == 2 and "Cannot load" in result.stderr
    assert path.read_text() == "kept"
