"""The socket that the server answers on, and the server's run."""

from __future__ import annotations

import asyncio
import errno
import json
import shlex
import socket
from collections.abc import Mapping
from typing import Any

from logprobe.contract import Backend, LoadError


def claim_port(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a taken port is told before a model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _refusal(host, port, error) from error
    return listener


def run_server(app: Any, listener: socket.socket, backends: Mapping[str, Backend]) -> None:
    """Says where the server is, serves until a signal, and closes the backends."""
    import uvicorn

    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server that was loading at the same time came first
        raise _refusal(host, port, error) from error
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    print(
        _greeting(f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/v1", backends),
        flush=True,
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75))

    async def serve() -> None:
        try:
            await server.serve(sockets=[listener])
        finally:
            for backend in set(backends.values()):
                await backend.aclose()

    asyncio.run(serve())


def _greeting(url: str, backends: Mapping[str, Backend]) -> str:
    name, backend = next(iter(backends.items()))
    body: dict[str, Any] = {"model": name} if len(set(backends.values())) > 1 else {}
    text, route = "The capital of France is", "completions"
    if not backend.capabilities.completions:
        route = "chat/completions"
        body |= {"messages": [{"role": "user", "content": text}], "logprobs": True}
    else:
        body |= {"prompt": text, "logprobs": 2, "echo": backend.capabilities.prompt_logprobs}
    data = shlex.quote(json.dumps(body | {"max_tokens": 1}))
    return f"Serving {', '.join(backends)} at {url} - try: curl {url}/{route} -d {data}"


def _refusal(host: str, port: int, error: Exception) -> LoadError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return LoadError(f"Port {port} is already in use on {host}: choose another with --port.")
    return LoadError(f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}.")
