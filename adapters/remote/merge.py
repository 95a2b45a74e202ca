"""The choices of one request, run side by side."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


def merge(sources: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Items as they come. The first failure, or closing the result, stops every source."""
    return sources[0] if len(sources) == 1 else _merged(sources)


async def _merged(sources: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    news: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue()

    async def drain(source: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    news.put_nowait((item,))
            news.put_nowait(None)
        except Exception as error:
            news.put_nowait(error)

    tasks = [asyncio.create_task(drain(source)) for source in sources]
    try:
        for _ in tasks:
            while (new := await news.get()) is not None:
                if isinstance(new, Exception):
                    raise new
                yield new[0]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Places:
    """How many choices may be upstream at once. The others wait here, in order."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._current: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def one(self) -> asyncio.Semaphore:
        loop, current = asyncio.get_running_loop(), self._current
        if current is None or current[0] is not loop:  # a semaphore serves one loop
            current = self._current = loop, asyncio.Semaphore(self._count)
        return current[1]
