"""Sends rows through shared memory, where a server on this machine allows it.

Rows in a caller's buffer are read where they are. Other rows on the host are copied into a region, and their outputs
use the socket. For rows on a GPU, see `cuda_region`.
"""

import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.call import Call
from conan_engine.client.cuda_region import CudaCall, CudaRegions
from conan_engine.client.region import REGION_BYTES, HostRegion, is_abandoned
from conan_engine.client.transport import SharedLocation, Transport
from conan_engine.errors import ConanError, DeadlineError, ServerError, SharedMemoryError
from conan_engine.protocol import Tensors

OPENING_BYTES = 1 << 20
"""A client that never sends this much at once isn't worth a region."""
SHARED_BYTES = 128 << 10
"""A smaller request is as quick on the socket."""
_UNREGISTER_SECONDS = 2


class SharedMemory:
    """All that a client shares with one server."""

    def __init__(self) -> None:
        has_python = bool(sys.executable) and not getattr(sys, "frozen", False)  # to run a region's cleaner
        self._may_open = sys.platform == "linux" and has_python
        self._model_maps = True
        self._host = _Staging()
        self._on_gpu = CudaRegions()
        self._buffers: dict[str, weakref.ref[HostRegion]] = {}  # by name; each lives as long as its caller's array

    async def infer(
        self, transport: Transport, call: Call[Any], part: Any, version: str, timeout: float
    ) -> Tensors | None:
        """Sends a request through shared memory. Returns None if it must go through the socket instead."""
        if type(call) is CudaCall:
            return await self._on_gpu.infer(transport, call, part, version, timeout)
        if (size := call.size(part)) < SHARED_BYTES:
            return None

        async def send(location: SharedLocation) -> Tensors:
            """Has the model map the rows, or if it can't, has Triton pass them on from the registered region."""
            if location.holder and call.limits.packed and self._model_maps:
                with suppress(SharedMemoryError):
                    return await transport.infer(call.request(part, location), version, timeout)
                self._model_maps = False
            return await transport.infer(call.request(part, location._replace(holder="")), version, timeout)

        if self._buffers and (rows := call.in_place(part)) is not None:
            for reference in list(self._buffers.values()):
                if (region := reference()) and (location := region.locate(rows)):
                    with suppress(SharedMemoryError):
                        return await send(location)
                    self._buffers.pop(region.name, None)  # Triton has restarted, and it has no name to register again
        if OPENING_BYTES <= size <= REGION_BYTES and self._may_open:
            await self._host.open(transport, timeout)
        return await self._host.infer(transport, call, part, send)

    async def buffer(self, transport: Transport, size: int, timeout: float) -> NDArray[np.uint8] | None:
        """Returns the bytes of a new region that the server has mapped, or None if that isn't possible."""
        if not self._may_open:
            return None
        with suppress(ServerError, OSError, OverflowError):
            region = await _register(transport, size, timeout)
            self._buffers = {name: one for name, one in self._buffers.copy().items() if one()}
            self._buffers[region.name] = weakref.ref(region)
            return region.as_buffer()
        return None

    def shares_gpu(self) -> bool:
        return self._may_open and not self._on_gpu.is_refused

    def is_open(self) -> bool:
        """Returns whether the server has a region on the host, or a caller's buffer."""
        return bool(self._host.region) or any(region() for region in list(self._buffers.values()))

    def forget_refusal(self) -> None:
        """Allows another attempt to open regions, as a server that failed may come back with other settings."""
        self._model_maps = True
        self._host.is_refused = self._on_gpu.is_refused = False

    async def close(self, transport: Transport) -> None:
        """Unregisters every region. A caller's buffer keeps its rows."""
        self._may_open = False
        self._on_gpu.close()
        await self._host.close(transport)
        while self._buffers:
            await _unregister(transport, self._buffers.popitem()[0])


class _Staging:
    """Owns a region into which requests' rows are copied: it opens it on demand, and replaces it when it is lost."""

    def __init__(self) -> None:
        self.region: HostRegion | None = None
        self.is_refused = self._is_closed = False
        self._opening = threading.Lock()

    async def open(self, transport: Transport, timeout: float) -> None:
        if self.region or self.is_refused or not self._opening.acquire(blocking=False):
            return
        try:
            self.region = self.region or await _register(transport, REGION_BYTES, timeout)
        except DeadlineError:
            raise
        except (ServerError, OSError):  # not allowed, another user's or another machine's server, or no room
            self.is_refused = True
        finally:
            self._opening.release()
        if self._is_closed:  # meanwhile
            await self.close(transport)

    async def infer(
        self, transport: Transport, call: Call[Any], part: Any, send: Callable[[SharedLocation], Awaitable[Tensors]]
    ) -> Tensors | None:
        if not (region := self.region):
            return None
        try:
            with region.lease(call.size(part)) as lease:
                if not lease:
                    answer = None
                else:
                    call.write(part, lease[1])
                    answer = await send(lease[0])
        except ConanError as error:
            if region.is_intact() and not isinstance(error, SharedMemoryError):
                raise
        else:
            if region.is_intact():  # or else the server may have read rows that were half wiped
                return answer
        await self._drop(transport, region)  # as a rule the server has restarted, and the next request opens another
        return None

    async def close(self, transport: Transport) -> None:
        self._is_closed = True
        if region := self.region:
            await self._drop(transport, region)

    async def _drop(self, transport: Transport, region: HostRegion) -> None:
        if self.region is region:
            self.region = None
            region.close()
            await _unregister(transport, region.name)


async def _register(transport: Transport, size: int, timeout: float) -> HostRegion:
    """Creates a region and has the server map it, after it has dropped those that clients have left behind."""
    status = await transport.query("SystemSharedMemoryStatus", timeout)  # fails early if the server shares no memory
    for name in filter(is_abandoned, status.get("regions", ())):
        await _unregister(transport, name)
    with HostRegion.create(size) as region:
        await transport.query("SystemSharedMemoryRegister", timeout, **region.registration)
    return region


async def _unregister(transport: Transport, name: str) -> None:
    with suppress(ServerError):
        await transport.query("SystemSharedMemoryUnregister", _UNREGISTER_SECONDS, name=name)
