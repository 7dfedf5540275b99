"""The client for threads."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Coroutine, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from conan_engine.arguments import Role
from conan_engine.client.base import BaseClient
from conan_engine.client.runtime import Event, Task, Work
from conan_engine.client.settings import Target
from conan_engine.client.stream import OnRefusal, Stream, StreamResult, each_of
from conan_engine.client.transport import Transport
from conan_engine.eager import eager
from conan_engine.errors import InputError
from conan_engine.protocol import Limits
from conan_engine.result import Result

T = TypeVar("T")


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    """On threads everything blocks and nothing suspends, so a coroutine ends in one step, with no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking client awaited an event loop")


class Threads:
    def __init__(self) -> None:
        # Each call bounds its own tasks. A bound here could deadlock, as a stream's tasks wait for others.
        self._pool = ThreadPoolExecutor(1 << 20, "conan client")

    def connect(self, target: Target) -> Transport:
        # Each protocol is imported only by those who use it.
        if target.protocol == "http":
            from conan_engine.client.http_blocking import BlockingHttp

            return BlockingHttp(target)
        from conan_engine.client.grpc import GrpcTransport

        return GrpcTransport(target, blocking=True)

    def owner(self) -> object:
        return os.getpid()

    def start(self, work: Work[Any], *, endless: bool = False) -> Task:
        if endless:
            threading.Thread(target=lambda: _run(work()), name="conan stream", daemon=True).start()
            return Future()  # a thread can't be cancelled
        try:
            return self._pool.submit(lambda: _run(work()))
        except RuntimeError as error:
            raise InputError(f"the client is closed, or can't start a thread: {error}") from None

    async def finish(self, task: Future[T]) -> T:
        return task.result()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def event(self) -> Event:
        return threading.Event()

    async def wait(self, event: Event) -> None:
        event.wait()

    def close(self) -> None:
        self._pool.shutdown(wait=False)


class Client(BaseClient):
    """Calls a served model. It may be shared between threads."""

    _runtime = Threads

    @property
    def limits(self) -> Limits:
        """The model's dimension and limits, read from the server."""
        return _run(self._core.limits())

    @eager
    def aggregate(self, templates: Any, *, role: Role, lengths: Any = None, strict: bool = True) -> Result:
        """As `Engine.aggregate`, for any number of templates. All of a result comes from one checkpoint."""
        return _run(self._core.aggregate(templates, role, lengths, strict))

    def stream(
        self, templates: Iterable[Any], *, role: str | int | None = None, on_refusal: OnRefusal | None = None
    ) -> Generator[StreamResult, None, None]:
        """One result for each [N, D] template, in order and as soon as it is known, in bounded memory.

        Without `role`, each item is a pair (template, role). `templates` is read ahead, on a thread of its own. A
        refused template raises in its turn, or else is passed to `on_refusal` and skipped.
        """
        with Stream(self._core, each_of(templates), role, on_refusal) as stream:
            while result := _run(stream.next()):
                yield result

    def wait_until_ready(self, timeout: float = 60) -> None:
        """Returns once a server has answered a real request. After `timeout` seconds, raises the latest failure."""
        _run(self._core.wait_until_ready(timeout))

    def statistics(self) -> list[dict[str, Any]]:
        """Triton's counts and times for the model (`model_stats`), from every server. gRPC gives numbers as text."""
        return _run(self._core.statistics())

    def close(self) -> None:
        _run(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
