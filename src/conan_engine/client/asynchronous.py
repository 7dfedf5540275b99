"""The client for asyncio."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Any, Self, TypeVar

from conan_engine.arguments import Role
from conan_engine.client.base import BaseClient
from conan_engine.client.runtime import Event, Task, Work
from conan_engine.client.settings import Target
from conan_engine.client.stream import OnRefusal, Stream, StreamResult
from conan_engine.client.transport import Transport
from conan_engine.protocol import Limits
from conan_engine.result import Result

T = TypeVar("T")


class Tasks:
    def connect(self, target: Target) -> Transport:
        # Each protocol is imported only by those who use it.
        if target.protocol == "http":
            from conan_engine.client.http_async import AsyncHttp

            return AsyncHttp(target)
        from conan_engine.client.grpc import GrpcTransport

        return GrpcTransport(target, blocking=False)

    def owner(self) -> object:
        return os.getpid(), asyncio.get_running_loop()

    def start(self, work: Work[Any], *, endless: bool = False) -> Task:
        task = asyncio.create_task(work())
        # Of a call's failed requests only one is awaited, and asyncio would log the others.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def finish(self, task: asyncio.Task[T]) -> T:
        return await task

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def event(self) -> Event:
        return asyncio.Event()

    async def wait(self, event: Event) -> None:
        await event.wait()

    def close(self) -> None:
        pass


class AsyncClient(BaseClient):
    """As `Client`, for the tasks of one event loop. Cancelling a call cancels its requests."""

    _runtime = Tasks

    async def limits(self) -> Limits:
        """The model's dimension and limits, read from the server."""
        return await self._core.limits()

    async def aggregate(self, templates: Any, *, role: Role, lengths: Any = None, strict: bool = True) -> Result:
        """As `Client.aggregate`. The rows must not change until it returns."""
        return await self._core.aggregate(templates, role, lengths, strict)

    async def stream(
        self,
        templates: AsyncIterable[Any] | Iterable[Any],
        *,
        role: str | int | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> AsyncGenerator[StreamResult, None]:
        """As `Client.stream`. A plain iterable is read on the event loop, so it shouldn't block."""
        source = templates if isinstance(templates, AsyncIterable) else _taking_turns(templates)
        with Stream(self._core, source, role, on_refusal) as stream:
            while result := await stream.next():
                yield result

    async def wait_until_ready(self, timeout: float = 60) -> None:
        """As `Client.wait_until_ready`."""
        await self._core.wait_until_ready(timeout)

    async def statistics(self) -> list[dict[str, Any]]:
        """As `Client.statistics`."""
        return await self._core.statistics()

    async def close(self) -> None:
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _taking_turns(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
        await asyncio.sleep(0)
