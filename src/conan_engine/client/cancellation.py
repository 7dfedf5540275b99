"""A gRPC channel that doesn't cancel a call which it has only just sent.

Before version 2.57, Triton frees a request twice, and aborts, if the request's cancellation and its response both come
while it is still taking the request in. A deadline that passes and a channel that closes are cancellations too. So the
caller stops waiting when it wants to, but the call itself runs on until it is answered or old enough.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from conan_engine.client.fork import ForkSafeChannel

MIN_AGE_SECONDS = 0.1
"""No younger call is cancelled."""
_POLL_SECONDS = 0.001


class LateCancellingChannel:
    """Has the methods of `ForkSafeChannel`. A timeout below `MIN_AGE_SECONDS` raises TimeoutError."""

    def __init__(self, channel: ForkSafeChannel, *, blocking: bool) -> None:
        self._channel, self._blocking = channel, blocking
        self._pool = ThreadPoolExecutor(1 << 20, "conan request")  # a bound would make calls wait for abandoned ones

    def call(self, method: str, message: bytes, timeout: float) -> Any:
        if timeout >= MIN_AGE_SECONDS:
            return self._channel.call(method, message, timeout)
        return self._pool.submit(self._channel.call, method, message, MIN_AGE_SECONDS).result(timeout)

    async def call_async(self, method: str, message: bytes, timeout: float) -> Any:
        loop = asyncio.get_running_loop()
        old_enough = loop.time() + MIN_AGE_SECONDS
        call = loop.create_task(self._channel.call_async(method, message, max(timeout, MIN_AGE_SECONDS)))
        try:
            finished, _ = await asyncio.wait([call], timeout=timeout if timeout < MIN_AGE_SECONDS else None)
            if not finished:
                raise TimeoutError
        except BaseException:
            call.add_done_callback(lambda _: call.cancelled() or call.exception())  # or asyncio would log its error
            loop.call_at(old_enough, call.cancel)
            raise
        return call.result()

    async def close(self) -> None:
        end = time.monotonic() + MIN_AGE_SECONDS
        try:
            while self._channel.has_calls() and time.monotonic() < end:
                if self._blocking:
                    time.sleep(_POLL_SECONDS)
                else:
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            await self._channel.close()
