"""Runs a plan and sends its reply, whole or streamed, for as long as the client listens."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from logprobe.contract import Event, Finished
from logprobe.contract.audit import audited
from logprobe.openai_layer.errors import envelope, error_response, renaming
from logprobe.openai_layer.pipeline.planning import Plan
from logprobe.openai_layer.pipeline.rendering import Renderer

_INLINE_VALUES = 2000
"""About a millisecond of rendering. More goes to a thread, so that other streams keep moving."""

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the chunks back
)


class Deferred(Response):
    """A response that does its work as it is sent, and drops it if the client leaves."""

    def __init__(self, answer: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._serve(scope, receive, send))
        tasks = (work, asyncio.create_task(_disconnect(receive)))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not work.cancelled():
            work.result()
        if self.background is not None:
            await self.background()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer()
        except Exception as failure:
            response = error_response(failure)
        await response(scope, receive, send)


class Delivery(Deferred):
    """The reply to a plan.

    The backend's iterator is opened and closed within one call, so no path can leak it, and the
    status is chosen only once there is something to say.
    """

    def __init__(self, renderer: Renderer) -> None:
        super().__init__(self._whole)
        self._renderer = renderer

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        serve = self._stream if self._renderer.streams else super()._serve
        await serve(scope, receive, send)

    async def _whole(self) -> Response:
        async with aclosing(_events(self._renderer.plan)) as source:
            events = [event async for event in source]
        body = await _render(partial(self._renderer.whole, events), events)
        return Response(body, media_type="application/json")

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._frames()) as frames:
            try:
                first = await anext(frames)
            except Exception as failure:
                await error_response(failure)(scope, receive, send)
                return
            headers = list(_STREAM_HEADERS)
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for frame in frames:
                await send({"type": "http.response.body", "body": frame, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def _frames(self) -> AsyncGenerator[bytes, None]:
        """Raises a failure that comes before the first frame, and ends with any later one."""
        begun = False
        try:
            async with aclosing(_events(self._renderer.plan)) as events:
                async for event in events:
                    frame = await _render(partial(self._renderer.stream, event), [event])
                    begun = True
                    yield frame
            yield self._renderer.stream_end()
        except Exception as failure:
            if not begun:
                raise
            yield self._renderer.stream_failure(envelope(failure)[1])


async def _events(plan: Plan) -> AsyncGenerator[Event, None]:
    with renaming(plan.names):
        async with aclosing(audited(plan.model.backend, plan.jobs)) as events:
            async for event in events:
                yield event


async def _render(render: Callable[[], bytes], events: Iterable[Event]) -> bytes:
    values = sum(
        len(event.ids) + (0 if event.rows is None else event.rows.top_ids.size)
        for event in events
        if not isinstance(event, Finished)
    )
    return render() if values <= _INLINE_VALUES else await asyncio.to_thread(render)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
