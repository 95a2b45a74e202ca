"""Puts an ASGI app on a loopback port, so that it is judged over real HTTP like any server."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from logprobe.conformance.signals import CannotRunError

App = Callable[..., Awaitable[None]]
Target = str | App
"""A server's URL, or an ASGI app."""


@contextmanager
def hosted(app: App) -> Iterator[str]:
    """Serves `app`, lifespan included, on a thread of this process. Yields its URL."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))

    def serve(listener: socket.socket) -> None:
        try:
            server.run([listener])
        except SystemExit:  # how uvicorn says that the app's start-up failed
            return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=serve, args=(listener,), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise CannotRunError("The app did not start; uvicorn's log has the cause.")
                time.sleep(0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join(10)
