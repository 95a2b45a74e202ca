"""The server as a process: its key, its warning, and its end."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from logprobe.cli.listener import warn_if_open
from logprobe.cli.server_options import api_keys
from logprobe.contract import LoadError
from support.load import metrics
from support.toy import END
from support.wire import COMPLETIONS, error_of, payloads


def check_that_half_sent_headers_time_out(port):
    """On a new connection, and on one that has had a reply."""
    half = b"GET /health HTTP/1.1\r\nHost: a\r\n"
    with (
        socket.create_connection(("127.0.0.1", port), timeout=15) as new,
        socket.create_connection(("127.0.0.1", port), timeout=15) as used,
    ):
        new.sendall(half)
        used.sendall(half + b"\r\n")
        reply = b""
        while not reply.endswith(b"}"):
            reply += used.recv(1000) or b"closed}"
        assert reply.endswith(b'"ok"}')
        used.sendall(half)
        assert (new.recv(1), used.recv(1)) == (b"", b"")


def test_sigterm_lets_short_requests_finish_and_ends_the_rest_with_an_error(until):
    flags = ["--port", "0", "--grace-period", "3", "--max-choices", "1", "--client-timeout", "2"]
    with subprocess.Popen(
        [sys.executable, "-m", "support.toy_serve", "serve", *flags],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"LOGPROBE_API_KEY": "old new"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = re.search(r" at (\S+)/v1", process.stdout.readline())[1]
            assert httpx.get(f"{url}/v1/models").status_code == 401
            assert httpx.head(f"{url}/health").status_code == 200
            check_that_half_sent_headers_time_out(httpx.URL(url).port)
            key = {"Authorization": "Bearer new"}
            with (
                httpx.Client(base_url=url, headers=key, timeout=30) as client,
                ThreadPoolExecutor() as pool,
            ):
                assert client.post(COMPLETIONS, json={"prompt": ["a", "b"]}).status_code == 400

                def ask(tokens, stream):
                    body = {
                        "prompt": "a",
                        "max_tokens": tokens,
                        "ignore_eos": True,
                        "stream": stream,
                    }
                    return pool.submit(client.post, COMPLETIONS, json=body)

                whole, stream = ask(9000, False), ask(9000, True)
                body = {"input": "a", "stream": True, "logit_bias": {str(END): -100}}
                response = pool.submit(client.post, "/v1/responses", json=body)
                short = ask(50, True)
                until(lambda: metrics(client)["logprobe_choices_running"] == 4)
                process.send_signal(signal.SIGTERM)
                assert payloads(short.result())[-1] == "[DONE]"
                assert payloads(stream.result())[-1]["error"]["code"] == "server_stopping"
                assert response.result().text.split("\n\n")[-2].startswith("event: response.failed")
                assert error_of(whole.result()) == (503, None, "server_stopping")
            out, log = process.communicate(timeout=20)
        finally:
            process.kill()
    assert (process.returncode, out) == (0, "closed\n")
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("host", "warns"), [("127.0.0.1", 0), ("::1", 0), ("0.0.0.0", 1), ("::", 1)]
)
def test_a_server_beyond_loopback_is_warned_of(caplog, host, warns):
    with caplog.at_level(logging.WARNING):
        warn_if_open(SimpleNamespace(getsockname=lambda: (host, 8000)))
    assert caplog.text.count("--api-key") == warns


def test_an_empty_key_variable_does_not_open_the_server(monkeypatch):
    monkeypatch.setenv("LOGPROBE_API_KEY", "")
    with pytest.raises(LoadError, match="is empty"):
        api_keys(None)
    assert api_keys(["given"]) == ("given",)
