"""`logprobe check`, as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from logprobe.cli.main import app
from support.relay import Answer

SAMPLES = Path(__file__).with_name("samples")
KEY = "sk-not-a-real-key"
ECHO = "completions.echo.text"


def run(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def ignore_echo(call):
    return call.forward("echo")


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_is_taken_with_or_without_v1(relay, ending):
    result = run(relay.url + ending, "--only", "chat.reply.valid")
    assert result.exit_code == 0
    assert f"toy at {relay.url}, profile openai, tolerance 0.3 nats" in result.stdout
    size = relay.calls[-1].forward().doc["usage"]["prompt_tokens"]
    assert f"Spent 2 requests, {size} prompt tokens and 1 completion tokens" in result.stdout
    assert result.stdout.endswith("Conforming.\n")


def test_a_failure_comes_with_a_curl_command_that_repeats_it_without_the_key(relay, tmp_path):
    files = [tmp_path / name for name in ("r.json", "r.xml", "r.md")]
    formats = ["--json", files[0], "--junit", files[1], "--markdown", files[2]]
    result = run(relay.plant(ignore_echo), "--only", "completions.echo", "--api-key", KEY, *formats)
    assert result.exit_code == 1
    assert "expected: a text that starts with 'The old lighthouse" in result.stdout
    assert all(KEY not in text for text in (result.output, *map(Path.read_text, files)))

    (command,) = (line for line in result.stdout.splitlines() if line.startswith("curl"))
    sent = {call.data for call in relay.calls}
    environment = os.environ | {"LOGPROBE_API_KEY": KEY}
    output = subprocess.check_output(["sh", "-c", command], env=environment, timeout=30)
    assert relay.calls[-1].data in sent
    assert {call.handler.headers["authorization"] for call in relay.calls} == {f"Bearer {KEY}"}
    assert f"got:      {json.loads(output)['choices'][0]['text']!r}" in result.stdout

    report = json.loads(files[0].read_text())
    assert (report["format"], report["version"], report["exit_code"]) == ("logprobe-check", 1, 1)
    assert [r["curl"] for r in report["results"] if r["outcome"] == "fail"] == [[command]]
    suite = ElementTree.parse(files[1]).find("testsuite")
    assert [case.get("name") for case in suite.findall("testcase[failure]")] == [ECHO]
    assert (suite.get("tests"), suite.get("failures")) == (str(len(report["results"])), "1")
    assert f"| `{ECHO}` | MUST | fail |" in files[2].read_text()


def test_the_curl_command_keeps_a_byte_order_mark(relay):
    marked = Answer(400, [{}])
    url = relay.plant(lambda call: marked if call.data[:1] == b"\xef" else call.forward())
    result = run(
        url, "--profile", "logprobe", "--only", "chat.requests.content-type", "--json", "-"
    )
    (commands,) = (r["curl"] for r in json.loads(result.stdout)["results"] if r["curl"])
    sent = [call.data for call in relay.calls[-3:]]
    subprocess.run(["bash", "-c", ";".join(commands)], check=True, capture_output=True, timeout=30)
    assert [call.data for call in relay.calls[-3:]] == sent
    assert relay.calls[-3].handler.headers["content-type"] is None


def test_a_servers_words_stay_words(relay, tmp_path):
    words = "[red]\x1b[2J\x00\ud800<script>|\n```'; echo $(hacked) ![x](y)"

    def fault(call):
        if call.path == "/v1/models":
            return Answer(200, [{"data": [{"id": words}]}])
        return Answer(500 if call.chat else 400, [{"error": {"message": words}}])

    xml, markdown = tmp_path / "r.xml", tmp_path / "r.md"
    result = run(
        relay.plant(fault), "--only", "*.reply.valid", "--junit", xml, "--markdown", markdown
    )
    assert result.exit_code == 1 and r"[red]\x1b[2J\x00\ud800" in result.stdout
    assert "\x1b" not in result.output
    assert "<script>" in ElementTree.parse(xml).find(".//failure").text
    before, _, after = markdown.read_text().split("\n````\n")
    assert not any(markup in before + after for markup in ("<script>", "![x]"))
    assert after.splitlines()[-1].count("|") == 5

    (command,) = (line for line in result.stdout.splitlines() if line.startswith("curl"))
    subprocess.run(["sh", "-c", command], check=True, capture_output=True, timeout=30)
    assert relay.calls[-1].get("model") == words


def test_expected_failures_excuse_a_rule_and_report_one_that_passes(relay):
    listed = ["--expected-failures", SAMPLES / "expected-failures.v1.toml"]
    result = run(relay.plant(ignore_echo), "--only", ECHO, "--only", "chat.stream.opening", *listed)
    assert result.exit_code == 0
    assert f"{ECHO} (MUST, expected fail)" in result.stdout
    assert "Listed as expected failures, but passed: chat.stream.opening." in result.stdout


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--expected-failures", b'[failures]\n"chat" = ""', "version = 1"),
        ("--expected-failures", b"version = 2", "version = 1"),
        ("--expected-failures", b'version = 1\n[failures]\nchat.reply = ""', "takes lines like"),
        ("--expected-failures", b'version = 1\n[failure]\n"chat" = ""', "takes lines like"),
        ("--expected-failures", b'version = 1\n[failures]\n"caht" = ""', "'caht' matches no rule"),
        ("--expected-failures", b"\xff\xfe\x00", "Cannot read"),
        ("--reference", b"", "not a reference file"),
        ("--reference", b'{"format": "logprobe-reference", "version": 2}', "version: Input should"),
        ("--reference", b"\xff\xfe\x00", "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_before_any_request(relay, tmp_path, flag, content, message):
    (path := tmp_path / "file").write_bytes(content)
    result = run(relay.url, flag, path)
    assert (result.exit_code, relay.calls) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "nothing"], "See --list"),
        (["--only", "chat.load"], "--heavy"),
        (["--tolerance", "nan"], "--tolerance"),
        (["--tolerance", "1", "--precision", "float32"], "not both"),
        (["--timeout", "0"], "--timeout"),
        (["--api-key", "clé\nx"], "API key"),
        (["--json", "/no/such/folder/r.json"], "Cannot write"),
        (["--json", "-", "--junit", "-"], "named twice"),
        (["--reference", "/no/such/file"], "Cannot read"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(relay, arguments, message):
    result = run(relay.url, *arguments)
    assert (result.exit_code, relay.calls) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize("form", ["ftp://{}", "http://me:secret@{}", "http://{}?key=secret", "{}x"])
def test_a_bad_url_is_refused(relay, form):
    result = run(form.format(relay.url.removeprefix("http://")))
    assert (result.exit_code, relay.calls) == (2, [])
    assert "URL" in result.stderr and "secret" not in result.output


def test_a_run_that_cannot_start_leaves_no_stale_verdict(relay, tmp_path):
    (path := tmp_path / "r.json").write_text('{"exit_code": 0}')
    result = run(relay.plant(lambda call: Answer(401, [{}])), "--json", path)
    report = json.loads(path.read_text())
    assert result.exit_code == report["exit_code"] == 2 and "denied access" in report["error"]


def test_list_follows_the_profile_and_needs_no_server():
    plain, everything = run("--list"), run("--list", "--profile", "logprobe", "--heavy")
    assert plain.exit_code == everything.exit_code == 0
    assert "chat.top-logprobs.exact-count" in plain.stdout and "SHOULD" in plain.stdout
    for rule in ("chat.prompt-logprobs.layout", "chat.load.isolation"):
        assert rule not in plain.stdout and rule in everything.stdout
    assert "SHOULD" not in everything.stdout


def test_checking_against_a_reference_imports_no_torch(relay, toy_reference):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from logprobe.cli.main import main; main()"
    )

    def logprobe(*arguments):
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    checked = logprobe("check", relay.url, "--reference", toy_reference, "--only", "*.reference")
    assert (checked.returncode, checked.stderr) == (0, "")
    recorded = logprobe("reference", "any", "-o", "-")
    assert recorded.returncode == 2 and "pip install 'logprobe[torch]'" in recorded.stderr
