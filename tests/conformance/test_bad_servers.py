"""A server that misbehaves gets a clear result, and the user no traceback."""

import json
import socket
import time

import pytest

from logprobe.conformance import CannotRunError, Outcome, check
from logprobe.conformance.reporting.reports import summary
from logprobe.conformance.runner import UNREADABLE
from support.relay import Answer

KEY = "sk-not-a-real-key"
VALID = "chat.reply.valid"


def on_generation(fault):
    return lambda call: fault(call) if call.route else call.forward()


def error(status, message, **headers):
    return lambda call: Answer(status, [{"error": {"message": message}}], headers=headers)


def hang(call):
    call.handler.rfile.read(1)  # until the client leaves


def drip(call):
    call.handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
    for _ in range(200):
        call.handler.wfile.write(b" ")
        time.sleep(0.02)


def failure(url, rule, **options):
    report = check(url, only=[rule], **options)
    (result,) = report.having(Outcome.FAIL)
    assert (result.id, report.exit_code) == (rule, 1)
    return result


def test_nothing_listens():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(CannotRunError, match="Cannot connect"):
            check(f"127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (hang, r"did not answer: expected a whole reply within 0.3 s"),
        (lambda call: None, "did not answer.*broke"),
        (lambda call: Answer(raw=b"<html>Welcome</html>"), "names no model.*<html>Welcome"),
        (lambda call: Answer(200, [{"data": []}]), "names no model.*empty"),
        (lambda call: Answer(200, [{"data": [7]}]), "names no model"),
        (lambda call: Answer(302, raw=b"", headers={"Location": "/in"}), "HTTP 302"),
        (error(401, f"Bad key {KEY}"), r"denied access \(HTTP 401: 'Bad key \[key\]'\).*--api-key"),
        (error(429, "Slow down", **{"Retry-After": "0"}), "rate limit did not lift.*Slow down"),
        (error(429, "Out of quota", **{"Retry-After": "3600"}), "rate limit.*Out of quota"),
    ],
)
def test_a_run_that_cannot_start_says_why(relay, fault, message):
    with pytest.raises(CannotRunError, match=message):
        check(relay.plant(fault), api_key=KEY, timeout=0.3 if fault is hang else 30)


def test_a_server_that_stops_answering_ends_the_run(relay):
    report = check(
        relay.plant(lambda call: hang(call) if call.body else call.forward()), timeout=0.5
    )
    assert report.exit_code == 2
    assert report.error == "The server left 3 requests in a row unanswered."
    assert len(relay.calls) == 4
    assert "within 0.5 s" in report.having(Outcome.FAIL)[0].expected


def test_a_reply_that_never_ends_times_out(relay):
    assert "within 0.5 s" in failure(relay.plant(on_generation(drip)), VALID, timeout=0.5).expected


@pytest.mark.parametrize("status", [401, 403, 429])
def test_a_denial_in_the_middle_gives_no_verdict_and_keeps_the_results(relay, status):
    deny = error(status, "No more", **{"Retry-After": "0"})
    report = check(relay.plant(lambda call: deny(call) if call.get("stop") else call.forward()))
    assert report.exit_code == 2 and f"HTTP {status}: 'No more'" in report.error
    assert report.having(Outcome.PASS) and not report.having(Outcome.FAIL)


def test_a_rate_limit_is_waited_out(relay):
    limit = error(429, "Slow down", **{"Retry-After": "0.01"})
    url = relay.plant(lambda call: limit(call) if len(relay.calls) % 2 else call.forward())
    assert [result.outcome for result in check(url, only=[VALID]).results] == [Outcome.PASS]


@pytest.mark.parametrize("only", [[], ["chat.top-logprobs"]], ids=str)
def test_a_server_that_refuses_all_logprobs_is_not_called_conforming(relay, only):
    refuse = error(400, "No logprobs here")
    url = relay.plant(lambda call: call.forward() if call.k is None else refuse(call))
    report = check(url, only=only)
    assert report.exit_code == 2 and "No logprobs here" in report.error


def test_the_verdict_owns_up_to_rules_that_were_not_judged(relay):
    url = relay.plant(on_generation(lambda call: call.forward(max_tokens=2)))
    report = check(url, only=["completions.values.own-entry"])
    assert summary(report)[-1] == "Conforming. Not judged: 2 blocked MUST rules."


@pytest.mark.parametrize(
    "key", ["Zq7" * 200, "Zq7Zq7/Zq7Zq7/Zq7", "Zq7Zq7\\Zq7Zq7"], ids=["cut", "slash", "backslash"]
)
@pytest.mark.parametrize("shape", ["message", "other"])
def test_a_key_that_is_quoted_cut_short_or_escaped_is_not_shown(relay, key, shape):
    raw = json.dumps({"error": {shape: f"Bad key {key}"}}).replace("/", "\\/").encode()
    result = failure(relay.plant(on_generation(lambda _: Answer(500, raw=raw))), VALID, api_key=key)
    assert "Bad key [key]" in result.got and "Zq7" not in result.explain()


@pytest.mark.parametrize(
    ("raw", "expected", "got"),
    [
        (b"<html>\x1b[2JBad gateway</html>", "JSON", r"'<html>\x1b[2JBad gateway</html>'"),
        (b'{"choices": [NaN]}', "JSON, whose numbers are finite", "NaN"),
        (b'{"choices": [-1e999]}', "JSON, whose numbers are finite", "-1e999"),
        (b'"caf\xe9"', "a body in UTF-8", r"""b'"caf\xe9"'"""),
        (b"[" * 100_000, "JSON", "'[[["),
        (b"null", "an object with a list of `choices`", "None"),
        (b'{"choices": [{"index": 0, "message": 7}]}', UNREADABLE, "one that cannot be read"),
    ],
    ids=["html", "nan", "overflow", "latin-1", "deep", "null", "shape"],
)
def test_a_body_that_cannot_be_read_fails_the_rule(relay, raw, expected, got):
    result = failure(relay.plant(on_generation(lambda call: Answer(raw=raw))), VALID)
    assert result.expected == expected and result.got.startswith(got)


def cut_between_chunks(call, data):
    return Answer(streamed=True, raw=data[: data.index(b"\n\n") + 2])


def cut_inside_a_chunk(call, data):
    return Answer(streamed=True, raw=data[:40])


def break_the_connection(call, data):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    call.handler.wfile.write(head + b"28\r\n" + data[:40] + b"\r\n")


def fail_in_the_stream(call, data):
    return Answer(docs=[{"error": {"message": "The GPU fell off"}}], streamed=True, done=False)


@pytest.mark.parametrize(
    ("cut", "got"),
    [
        (cut_between_chunks, "just ends, after 1 chunks"),
        (cut_inside_a_chunk, '{"id"'),
        (break_the_connection, "a connection that broke after 40 bytes"),
        (fail_in_the_stream, "The GPU fell off"),
    ],
)
def test_a_cut_stream_fails_the_rule(relay, cut, got):
    def fault(call):
        return cut(call, call.forward().encode()) if call.get("stream") else call.forward()

    assert got in failure(relay.plant(fault), "chat.stream.framing").got


def test_streams_may_use_crlf_and_comments(relay):
    def fault(call):
        answer = call.forward()
        if answer.streamed:
            answer.raw = (b": ping\n\n" + answer.encode()).replace(b"\n", b"\r\n")
        return answer

    report = check(relay.plant(fault), only=["*.stream.same-as-whole"])
    assert {result.outcome for result in report.results} == {Outcome.PASS}


@pytest.mark.parametrize("junk", [None, "x", -(10**400), [], {"a": [1]}], ids=type)
def test_junk_in_any_field_raises_nothing(relay, junk):
    """The same field is spoiled in every reply, for each field in turn."""

    def spoil(node, name):
        if isinstance(node, dict):
            return {key: junk if key == name else spoil(value, name) for key, value in node.items()}
        return [spoil(item, name) for item in node] if isinstance(node, list) else node

    good = {}

    def fault(call):
        if (key := (call.path, call.data)) not in good:
            good[key] = call.forward()
        answer = good[key]
        return Answer(answer.status, spoil(answer.docs, name), answer.streamed)

    for name in ("choices", "logprobs", "logprob", "text_offset", "usage", "data"):
        report = check(relay.plant(fault), model="toy", only=["*.usage.counts", "models.list"])
        assert report.having(Outcome.FAIL), name
