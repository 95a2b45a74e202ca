"""Middleware for a POST's life: a place in the queue, a bounded body, and an end.

The handler runs as a task of its own, which is cancelled when its client leaves or stalls, or when
the server stops. So no route needs to watch for these.
"""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from logprobe.contract import LogprobeError, RequestError
from logprobe.openai_layer.errors import UnavailableError, envelope, error_response
from logprobe.openai_layer.pipeline.delivery import STREAM_FAILURE
from logprobe.openai_layer.settings import Settings

_FAREWELL_SECONDS = 1.0
_PIECE_BYTES = 2**18


class SlowBodyError(RequestError):
    status = 408
    default_code = "request_timeout"


class TooLargeError(RequestError):
    status = 413
    default_code = "body_too_large"


class QueueFullError(RequestError):
    status = 429
    default_code = "queue_full"
    retry_after = 1.0


class StoppingError(UnavailableError):
    default_code = "server_stopping"
    retry_after = 1.0

    def __init__(self) -> None:
        super().__init__("The server is stopping, and could not finish the request.")


def check_size(size: int, settings: Settings) -> None:
    if size > (most := settings.max_body_mb) * 2**20:
        raise TooLargeError(f"The body is too large: this server's --max-body-mb is {most}.")


class Traffic(set["_Exchange"]):
    """The requests that are under way."""

    def end(self) -> None:
        """Ends each with an error."""
        for exchange in self:
            exchange.interrupt(StoppingError())


class Admission:
    def __init__(self, app: ASGIApp, traffic: Traffic, settings: Settings) -> None:
        self._app = app
        self._traffic = traffic
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A GET costs nothing, and /health and /metrics must answer when the queue is full.
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif len(self._traffic) >= (most := self._settings.max_requests):
            message = f"The server is at its --max-requests of {most}. Try again shortly."
            await error_response(QueueFullError(message))(scope, receive, send)
        else:
            exchange = _Exchange(self._app, self._settings, scope, receive, send)
            self._traffic.add(exchange)
            try:
                await exchange.run()
            finally:
                self._traffic.discard(exchange)


class _Exchange:
    def __init__(
        self, app: ASGIApp, settings: Settings, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._app, self._settings = app, settings
        self._scope, self._receive, self._send = scope, receive, send
        self._body: deque[bytes] = deque()  # as it came, since joining it would block
        self._start: Message | None = None  # of the reply, once that has been sent
        self._answered = False
        self._cut_short = False
        self._error: LogprobeError | None = None
        self._over = asyncio.Event()
        self._work = asyncio.create_task(self._serve())

    def interrupt(self, error: LogprobeError | None = None) -> None:
        """Drops the work. `error` is told to the client, if it can still be told anything."""
        if not (self._cut_short or self._answered):
            self._cut_short, self._error = True, error
            self._work.cancel()

    async def run(self) -> None:
        try:
            await self._work
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not self._cut_short or (task and task.cancelling()):
                raise
        if self._error is not None and not self._answered:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await self._tell(self._error)

    async def _serve(self) -> None:
        try:
            if not await self._read():
                return
        except RequestError as error:
            self._error = error
            return
        watcher = asyncio.create_task(self._watch())
        try:
            await self._app(self._scope, self._replay, self._forward)
        finally:
            watcher.cancel()

    async def _read(self) -> bool:
        """False if the client has left."""
        stated = Headers(scope=self._scope).get("content-length", "")
        check_size(int(stated) if stated.isdecimal() else 0, self._settings)
        size = 0
        while True:
            try:
                async with asyncio.timeout(self._settings.client_timeout):
                    message = await self._receive()
            except TimeoutError:
                raise SlowBodyError("The rest of the body did not arrive.") from None
            if message["type"] == "http.disconnect":
                return False
            self._body.append(message.get("body", b""))
            check_size(size := size + len(self._body[-1]), self._settings)
            if not message.get("more_body"):
                return True

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.interrupt()
        if self._answered:  # otherwise the handler is being cancelled, and once is enough
            self._over.set()

    async def _replay(self) -> Message:
        if self._body:
            piece = self._body.popleft()
            return {"type": "http.request", "body": piece, "more_body": bool(self._body)}
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _forward(self, message: Message) -> None:
        last = message["type"] == "http.response.body" and not message.get("more_body")
        if last and len(body := message.get("body", b"")) > _PIECE_BYTES:
            # The server takes a whole reply into its buffer at once, where one that is never read
            # would stay for good, outside the queue's bound and the timeout.
            for start in range(0, len(body), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                await self._forward(
                    {**message, "body": body[start:end], "more_body": end < len(body)}
                )
            return
        # Before it is sent, since the server then reports a disconnect at once.
        self._answered = last
        stall = asyncio.get_running_loop().call_later(self._settings.client_timeout, self._drop)
        try:
            await self._send(message)
        finally:
            stall.cancel()
        self._start = self._start or message

    def _drop(self) -> None:
        self._answered = False
        self.interrupt()

    async def _tell(self, error: LogprobeError) -> None:
        if self._start is None:
            await error_response(error)(self._scope, self._receive, self._send)
        elif ending := self._start.get(STREAM_FAILURE):
            await self._send({"type": "http.response.body", "body": ending(envelope(error)[1])})
