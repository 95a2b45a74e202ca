"""A server that stands before a good one, and lets a fault change what passes through."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

ROUTES = {"/v1/chat/completions": "chat", "/v1/completions": "completions"}


@dataclass
class Answer:
    """`docs` is the one JSON body, or the chunks of a stream. `raw` replaces them."""

    status: int = 200
    docs: list = field(default_factory=list)
    streamed: bool = False
    done: bool = True
    raw: bytes | None = None
    headers: dict = field(default_factory=dict)

    @property
    def doc(self):
        return self.docs[0]

    @property
    def choices(self):
        return [choice for doc in self.docs for choice in doc.get("choices", [])]

    @property
    def logprobs(self):
        return [choice["logprobs"] for choice in self.choices if choice.get("logprobs")]

    def encode(self):
        if self.raw is not None:
            return self.raw
        if not self.streamed:
            return json.dumps(self.doc).encode()
        payloads = [*map(json.dumps, self.docs), *["[DONE]"] * self.done]
        return "".join(f"data: {payload}\n\n" for payload in payloads).encode()


class Call:
    """One request. `body` is its JSON object, or empty if it has none."""

    def __init__(self, upstream, handler, data, memory):
        self._upstream, self.handler, self.data = upstream, handler, data
        self.path, self.route = handler.path, ROUTES.get(handler.path)
        self.chat = self.route == "chat"
        self.memory = memory
        """Lasts while one fault is planted."""
        self.body = {}
        with suppress(ValueError):
            self.body = body if isinstance(body := json.loads(data), dict) else {}

    def get(self, name, default=None):
        return self.body.get(name, default)

    @property
    def k(self):
        if self.chat:
            return (self.get("top_logprobs") or 0) if self.get("logprobs") else None
        return self.get("logprobs")

    def forward(self, *dropped, **changed):
        """The good server's answer to this request, less some fields and with others changed."""
        body = {name: value for name, value in self.body.items() if name not in dropped} | changed
        data = json.dumps(body) if self.body else self.data
        response = self._upstream.request(self.handler.command, self.path, content=data)
        if not response.headers["content-type"].startswith("text/event-stream"):
            return Answer(response.status_code, [response.json()])
        lines = [line for line in response.text.split("\n") if line.startswith("data: {")]
        return Answer(200, [json.loads(line.removeprefix("data: ")) for line in lines], True)

    def ask(self, path, **body):
        return self._upstream.post(path, json=body).json()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        relay = self.server
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = Call(relay.upstream, self, data, relay.memory)
        relay.calls.append(call)
        try:
            answer = relay.fault(call)
        except ConnectionError:
            return  # the client has left a fault that talks to it directly
        except Exception as error:
            relay.mistakes.append(error)
            raise
        if answer is not None:
            kind = "text/event-stream" if answer.streamed else "application/json"
            self.send_response(answer.status)
            for name, value in ({"Content-Type": kind} | answer.headers).items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(answer.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Relay(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.plant(Call.forward)

    def plant(self, fault):
        """`fault` takes a `Call` and gives an `Answer`, or None if it has answered by itself."""
        self.fault, self.memory, self.calls, self.mistakes = fault, {}, [], []
        return self.url


@contextmanager
def relay_to(url):
    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        httpx.Client(base_url=url, timeout=60, limits=limits) as upstream,
        Relay(upstream) as relay,
    ):
        thread = threading.Thread(target=relay.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield relay
        finally:
            relay.shutdown()
            thread.join()
