"""A gRPC channel that is safe across a fork, as it has no call in flight at that moment.

A thread that waits in gRPC leaves a pointer to its stack there. In a forked child that stack is reused, while gRPC
fails every inherited call and follows the pointer to wake its caller, which crashes the child. So a fork holds new
calls back, waits briefly for those in flight, and cancels the rest, which the parent then sends again.
"""

import asyncio
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

MIN_AGE_SECONDS = 0.1
"""A younger call isn't cancelled, as that can crash Triton: see `cancellation`."""
_DRAIN_SECONDS = 0.5
"""How long a fork waits for the calls in flight."""
_RESEND_SECONDS = 0.05
"""The pause before a cancelled call is sent again, so that a pool of processes waits for it only once."""
_POLL_SECONDS = 0.001


class ForkSafeChannel:
    """Makes unary calls with `call` if it is `blocking`, or else with `call_async`. Raises ValueError once closed.

    `connect(library)` opens a channel of `grpc` or `grpc.aio`. `paths` gives each method's path, by its name.
    """

    def __init__(self, connect: Callable[[Any], Any], paths: Mapping[str, str], metadata: Any, *, blocking: bool):
        self._connect, self._paths, self._metadata = connect, paths, metadata
        self._channels: dict[Any, Any] = {}  # by library
        self._methods: dict[str, Any] = {}
        self._aio_methods: dict[str, Any] = {}
        self._calls: dict[object, int | None] = {}  # those on the blocking channel, and the thread that waits for each
        self._aio_calls: dict[Any, int] = {}  # with the thread of their event loop
        self._is_closed = False
        with _process.lock:
            _process.channels.add(self)
            if blocking or not _process.can_use_aio:
                self._methods = self._open(grpc)
            else:
                self._loop, _process.has_used_aio = asyncio.get_running_loop(), True
                self._aio_methods = self._open(grpc.aio)

    def call(self, method: str, message: bytes, timeout: float) -> Any:
        end, key = time.monotonic() + timeout, object()
        while True:
            try:
                with _process.lock:
                    methods = self._enter(key, threading.get_ident())
                return methods[method](message, timeout=end - time.monotonic(), metadata=self._metadata)
            except (grpc.RpcError, ValueError):
                if key not in self._calls or methods is self._methods:
                    raise
            finally:
                self._calls.pop(key, None)
            time.sleep(_RESEND_SECONDS)

    async def call_async(self, method: str, message: bytes, timeout: float) -> Any:
        """Calls on `grpc.aio`, or where a fork prevents that, on the blocking channel, which is slower."""
        end = time.monotonic() + timeout
        if self._aio_methods:
            await _acquire_lock()
            try:
                call = self._aio_methods[method](message, timeout=end - time.monotonic(), metadata=self._metadata)
                self._aio_calls[call] = threading.get_ident()
            finally:
                _process.lock.release()
            try:
                return await call
            except asyncio.CancelledError:
                if call in self._aio_calls or ((task := asyncio.current_task()) and task.cancelling()):
                    raise
            finally:
                self._aio_calls.pop(call, None)
        while (reply := await self._call_in_background(method, message, end)) is None:
            await asyncio.sleep(_RESEND_SECONDS)
        return reply

    async def close(self) -> None:
        with _process.lock:
            self._is_closed = True
            self._close_blocking()
            if channel := self._channels.pop(grpc.aio, None):
                await channel.close()  # with no grace period, it doesn't suspend

    def _open(self, library: Any) -> dict[str, Any]:
        if self._is_closed:
            raise ValueError("the channel is closed")
        channel = self._channels[library] = self._connect(library)
        return {name: channel.unary_unary(path) for name, path in self._paths.items()}

    def _enter(self, key: object, thread: int | None) -> dict[str, Any]:
        """Records a call on the blocking channel, and returns its methods. Others replace them if it is closed."""
        self._methods = self._methods or self._open(grpc)
        self._calls[key] = thread
        return self._methods

    def _close_blocking(self) -> None:
        self._methods = {}
        if channel := self._channels.pop(grpc, None):
            channel.close()

    async def _call_in_background(self, method: str, message: bytes, end: float) -> Any:
        """Returns the reply, or None if the channel was closed. gRPC's thread for the call needs no event loop."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def finish(_: object) -> None:
            self._calls.pop(finished, None)
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(finished.set)

        await _acquire_lock()
        try:
            methods = self._enter(finished, None)
            call = methods[method].future(message, timeout=end - time.monotonic(), metadata=self._metadata)
            call.add_done_callback(finish)
        except BaseException:
            self._calls.pop(finished, None)
            raise
        finally:
            _process.lock.release()
        try:
            await finished.wait()
        except asyncio.CancelledError:
            with _process.lock:
                call.cancel()
            raise
        return call.result() if methods is self._methods or call.code() is grpc.StatusCode.OK else None

    def has_calls(self) -> bool:
        return bool(self._calls or self._aio_calls)

    def is_drained(self) -> bool:
        """Tells whether every call has ended, but for those that can't while this thread is forking."""
        return {*self._calls.copy().values(), *self._aio_calls.copy().values()} <= {threading.get_ident()}

    def cancel_calls(self) -> None:
        """Cancels the calls in flight, each of which is sent again after the fork."""
        here = threading.get_ident()
        if self._calls and here not in self._calls.copy().values():  # a signal handler can't wait for its thread's call
            self._close_blocking()
        if self._aio_calls and here not in self._aio_calls.copy().values() and self._loop.is_running():
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._cancel_aio_calls)
        _wait_until(self.is_drained)
        if self._aio_calls:
            time.sleep(MIN_AGE_SECONDS)
        self._cancel_aio_calls()  # their loop is on this thread, stopped or blocked

    def _cancel_aio_calls(self) -> None:
        for call in self._aio_calls.copy():
            if self._aio_calls.pop(call, None):
                with suppress(RuntimeError):
                    call.cancel()


class _Process:
    """This process's channels, and its fork handlers."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held throughout a fork
        self.channels: weakref.WeakSet[ForkSafeChannel] = weakref.WeakSet()
        self.has_used_aio = False
        self.can_use_aio = True  # its one polling thread can't be started again in a child

    def before_fork(self) -> None:
        self.lock.acquire()
        _wait_until(lambda: all(channel.is_drained() for channel in self.channels))
        for channel in self.channels:
            channel.cancel_calls()
        if self.has_used_aio and self.can_use_aio:  # gRPC ends a cancelled call a little after Python does
            pollers = {thread.native_id for thread in threading.enumerate() if "_poll_wrapper" in thread.name}
            _wait_until(lambda: _are_asleep(lambda thread, name: thread in pollers or name == b"event_engine"))

    def after_fork_in_parent(self) -> None:
        self.lock.release()

    def after_fork_in_child(self) -> None:
        for channel in self.channels:  # finalising one would wait for threads that are gone; a list is freed at exit
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))
        self.lock, self.channels, self.can_use_aio = threading.RLock(), weakref.WeakSet(), not self.has_used_aio
        # gRPC starts its threads again, and aborts if `subprocess` closes their descriptors before they are asleep.
        _wait_until(lambda: _are_asleep(lambda thread, _: thread != threading.get_native_id()))


async def _acquire_lock() -> None:
    while not _process.lock.acquire(blocking=False):  # the event loop must run, for its other calls to end
        await asyncio.sleep(_POLL_SECONDS)


def _wait_until(condition: Callable[[], bool]) -> None:
    end = time.monotonic() + _DRAIN_SECONDS
    while not condition() and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)


def _are_asleep(is_watched: Callable[[int, bytes], bool]) -> bool:
    """Tells whether every thread is asleep that `is_watched`, given its id and its name. Only Linux says."""
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            name, _, state = (task / "stat").read_bytes().partition(b" (")[2].rpartition(b") ")
            if state.startswith((b"R", b"D")) and is_watched(int(task.name), name):
                return False
    return True


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_process.before_fork,
        after_in_parent=_process.after_fork_in_parent,
        after_in_child=_process.after_fork_in_child,
    )
