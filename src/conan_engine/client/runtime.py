"""All that differs between threads and asyncio. The client's logic awaits nothing else, bar its transports."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from conan_engine.client.settings import Target
from conan_engine.client.transport import Transport

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class Event(Protocol):
    def set(self) -> None: ...
    def clear(self) -> None: ...
    def wait(self) -> Any: ...


class Task(Protocol):
    def cancel(self) -> bool: ...


class Runtime(Protocol):
    def connect(self, target: Target) -> Transport: ...

    def owner(self) -> object:
        """The process or event loop in which this runs. Connections made in one are of no use in another."""
        ...

    def start(self, work: Work[Any], *, endless: bool = False) -> Task:
        """Runs `work` beside the caller. If it is `endless`, the process may exit without it."""
        ...

    async def finish(self, task: Any) -> Any:
        """The result of a task."""
        ...

    async def sleep(self, seconds: float) -> None: ...

    def event(self) -> Event: ...

    async def wait(self, event: Event) -> None: ...

    def close(self) -> None: ...
