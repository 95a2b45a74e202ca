"""`logprobe serve` as a person meets it."""

import json
import shlex
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from support.models import tiny_model
from support.server import LOGPROBE, serve
from support.tokenizers import sentencepiece


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A saved model without a chat template."""
    path, tokenizer = tmp_path_factory.mktemp("model"), sentencepiece()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(path)
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(path)
    return path


def refusal(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_the_greeting_has_a_request_that_works_and_ctrl_c_ends_quietly(folder):
    command = [LOGPROBE, "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            _, url, _, body = shlex.split(process.stdout.readline().decode().split("try: ")[1])
            assert url.startswith("http://127.0.0.1:")
            choice = httpx.post(url, json=json.loads(body)).json()["choices"][0]
            assert choice["logprobs"]["token_logprobs"][1] < 0
        finally:
            process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=30)[1]


def test_the_flags_reach_the_server(folder):
    names = ["--served-model-name", "one", "--served-model-name", "two"]
    flags = ["--max-logprobs", 3, "--max-model-len", 16, "--dtype", "bfloat16", "--cache-gb", 0.01]
    with serve(folder, *names, *flags) as url, httpx.Client(base_url=f"{url}/v1") as client:
        assert [model["id"] for model in client.get("/models").json()["data"]] == ["one", "two"]

        def error(route, **body):
            return client.post(route, json={"model": "two", **body}).json()["error"]

        assert error("/completions", prompt="hi", logprobs=4, max_tokens=1)["param"] == "logprobs"
        assert error("/completions", prompt=[5] * 17)["code"] == "context_length_exceeded"
        chat = error("/chat/completions", messages=[{"role": "user", "content": "hi"}])
        assert "no chat template" in chat["message"]


def test_a_wrong_name_is_named(tmp_path):
    assert f"'{tmp_path}/absent'" in refusal(LOGPROBE, "serve", tmp_path / "absent", "--port", 0)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is already in use" in refusal(LOGPROBE, "serve", "--port", port)


def test_a_missing_extra_gives_the_pip_command():
    program = "import sys; sys.modules['torch'] = None; from logprobe.cli.main import main; main()"
    assert "pip install" in refusal(sys.executable, "-c", program, "serve", "--port", 0)
