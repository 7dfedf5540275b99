"""Everything that differs between threads and asyncio. The client's logic awaits only this and its transports."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from conan_engine.errors import InputError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, Any]]
Task = Future[Any] | asyncio.Task[Any]


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine without an event loop. On threads everything blocks, so it finishes in its first step."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking client awaited an event loop")


class _Latch:
    """An event that is set once. Each waiter wakes the next, which is cheaper than all contending for the GIL."""

    __slots__ = ("_lock", "set")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()
        self.set = self._lock.release

    def wait(self) -> None:
        with self._lock:
            pass


class ThreadRuntime:
    """Runs concurrent work on threads. Its coroutines block, and never suspend."""

    is_blocking = True
    event = threading.Event
    latch = _Latch

    def __init__(self) -> None:
        # Each call bounds its own tasks. A bound here could deadlock, as a stream's tasks wait for others.
        self._pool = ThreadPoolExecutor(1 << 20, "conan client")

    def owner(self) -> object:
        """Identifies the process or event loop. Connections that were made in one are of no use in another."""
        return os.getpid()

    def start(self, work: Work, *, daemon: bool = False) -> Task:
        """Runs `work` concurrently. The process doesn't wait for a `daemon` task when it exits."""
        if not daemon:
            with suppress(RuntimeError):  # a pool takes no work once the main thread has ended, though others go on
                return self._pool.submit(lambda: run_blocking(work()))
        task: Future[Any] = Future()
        task.set_running_or_notify_cancel()  # a thread can't be cancelled

        def run() -> None:
            try:
                task.set_result(run_blocking(work()))
            except BaseException as error:
                task.set_exception(error)

        try:
            threading.Thread(target=run, name="conan stream" if daemon else "conan client", daemon=True).start()
        except RuntimeError as error:
            raise InputError(f"the client can't start a thread: {error}") from None
        return task

    async def result(self, task: Any) -> Any:
        return task.result()

    async def wait(self, event: Any) -> None:
        event.wait()

    async def wait_at_most(self, event: Any, seconds: float) -> None:
        event.wait(seconds)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        self._pool.shutdown(wait=False)


class AsyncioRuntime:
    """Has the methods of `ThreadRuntime`, for the tasks of one event loop."""

    is_blocking = False
    event = latch = asyncio.Event
    sleep = staticmethod(asyncio.sleep)

    def owner(self) -> object:
        return os.getpid(), asyncio.get_running_loop()

    def start(self, work: Work, *, daemon: bool = False) -> Task:
        task = asyncio.create_task(work())
        # Of a call's failed requests only one is awaited, and asyncio would log the others.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def result(self, task: Any) -> Any:
        return await task

    async def wait(self, event: Any) -> None:
        await event.wait()

    async def wait_at_most(self, event: Any, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, event.set)
        await event.wait()
        timer.cancel()

    def close(self) -> None:
        pass


Runtime = ThreadRuntime | AsyncioRuntime
