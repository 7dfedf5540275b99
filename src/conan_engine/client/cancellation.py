"""A gRPC channel that avoids cancelling a call which it has only just sent.

Triton 2.51 frees a request twice, and aborts, if the request's cancellation and its response both come while it is
still taking the request in. A deadline that passes and a channel that closes are cancellations too. So the caller stops
waiting when it wants to, but the call itself runs on until it is answered or old enough.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from conan_engine.client.fork import MIN_AGE_SECONDS, ForkSafeChannel

_POLL_SECONDS = 0.001


class LateCancellingChannel:
    """Makes calls on a `ForkSafeChannel`. Raises ValueError once it is closing.

    When a timeout that is shorter than `MIN_AGE_SECONDS` passes, the error is TimeoutError, and not one of gRPC's.
    """

    def __init__(self, channel: ForkSafeChannel, *, blocking: bool) -> None:
        self._channel, self._blocking, self._is_closing = channel, blocking, False
        self._pool = ThreadPoolExecutor(1 << 20, "conan request")  # a bound would make calls wait for abandoned ones

    def call(self, method: str, message: bytes, timeout: float) -> Any:
        self._check_open()
        if timeout >= MIN_AGE_SECONDS:
            return self._channel.call(method, message, timeout)
        try:
            call = self._pool.submit(self._channel.call, method, message, MIN_AGE_SECONDS)
        except RuntimeError:  # no thread starts while the interpreter exits
            return self._channel.call(method, message, MIN_AGE_SECONDS)
        return call.result(timeout)

    async def call_async(self, method: str, message: bytes, timeout: float) -> Any:
        loop, old_enough = asyncio.get_running_loop(), 0.0

        async def send() -> Any:
            nonlocal old_enough
            self._check_open()
            old_enough = loop.time() + MIN_AGE_SECONDS
            return await self._channel.call_async(method, message, max(timeout, MIN_AGE_SECONDS))

        call = loop.create_task(send())
        try:
            finished, _ = await asyncio.wait([call], timeout=timeout if timeout < MIN_AGE_SECONDS else None)
            if not finished:
                raise TimeoutError
        except BaseException:
            call.add_done_callback(lambda _: call.cancelled() or call.exception())  # or asyncio would log its error
            if old_enough:
                loop.call_at(old_enough, call.cancel)
            else:  # it hasn't been sent
                call.cancel()
            raise
        return call.result()

    async def close(self) -> None:
        self._is_closing, end = True, time.monotonic() + MIN_AGE_SECONDS
        try:
            while self._channel.has_calls() and time.monotonic() < end:
                if self._blocking:
                    time.sleep(_POLL_SECONDS)
                else:
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._pool.shutdown(wait=False)
            await self._channel.close()

    def _check_open(self) -> None:
        if self._is_closing:
            raise ValueError("the channel is closed")
