"""The client for asyncio."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conan_engine.arguments import Role
from conan_engine.client.base import BaseClient
from conan_engine.client.call import Wanted
from conan_engine.client.runtime import AsyncioRuntime
from conan_engine.client.stream import OnRefusal, Stream, StreamResult
from conan_engine.protocol import Limits
from conan_engine.result import Result

_TURN_SECONDS = 5e-4


class AsyncClient(BaseClient):
    """Calls a served model, from the tasks of one event loop. Cancelling a call cancels its requests."""

    _runtime = AsyncioRuntime

    async def limits(self) -> Limits:
        """Returns the model's dimension and limits, read from the server."""
        return await self._core.limits()

    async def refresh_limits(self, fingerprint: int | None = None) -> Limits:
        """See `Client.refresh_limits`."""
        return await self._core.refresh_limits(fingerprint)

    async def aggregate(
        self, templates: Any, *, role: Role, lengths: Any = None, strict: bool = True, weights: bool = True
    ) -> Result:
        """See `Client.aggregate`. The rows must not change until it returns."""
        return await self._core.aggregate(templates, role, lengths, Wanted(strict, weights))

    async def aggregate_crops(self, templates: Any, *, role: Role, strict: bool = True, weights: bool = True) -> Result:
        """See `Client.aggregate_crops`. The crops must not change until it returns."""
        return await self._core.aggregate(templates, role, None, Wanted(strict, weights, crops=True))

    async def buffer(self, rows: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """See `Client.buffer`."""
        return await self._core.buffer(rows, dtype)

    async def stream(
        self,
        templates: AsyncIterable[Any] | Iterable[Any],
        *,
        role: str | int | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> AsyncGenerator[StreamResult, None]:
        """See `Client.stream`. A plain iterable is read on the event loop, so it shouldn't block."""
        source = templates if isinstance(templates, AsyncIterable) else _cooperative(templates)
        with Stream(self._core, source, role, on_refusal) as stream:
            while results := await stream.next_batch():
                for result in results:
                    yield result

    async def wait_until_ready(self, timeout: float = 60) -> None:
        """See `Client.wait_until_ready`."""
        await self._core.wait_until_ready(timeout)

    async def statistics(self) -> list[dict[str, Any]]:
        """See `Client.statistics`."""
        return await self._core.statistics()

    async def close(self) -> None:
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _cooperative(items: Iterable[Any]) -> AsyncIterator[Any]:
    """Yields the items, and lets other tasks run every `_TURN_SECONDS`."""
    end_of_turn = 0.0
    for item in items:
        yield item
        if time.monotonic() > end_of_turn:
            await asyncio.sleep(0)
            end_of_turn = time.monotonic() + _TURN_SECONDS
