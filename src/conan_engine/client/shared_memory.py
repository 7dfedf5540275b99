"""Sends embeddings through shared memory, where a server on this machine allows it. The outputs use the socket."""

import sys
import threading
from contextlib import suppress

from conan_engine.client.call import Call
from conan_engine.client.region import REGION_BYTES, Region, is_abandoned
from conan_engine.client.transport import Transport
from conan_engine.errors import ConanError, DeadlineError, ServerError, SharedMemoryError
from conan_engine.protocol import Group, Tensors

OPENING_BYTES = 1 << 20
"""A client that never sends this much at once isn't worth a region."""
SHARED_BYTES = 128 << 10
"""A smaller request is as quick on the socket."""
_UNREGISTER_SECONDS = 2


class SharedMemorySender:
    """Owns the region that is shared with one server: it opens it on demand, and replaces it when it is lost."""

    def __init__(self) -> None:
        self._region: Region | None = None
        self._is_refused = False
        has_python = bool(sys.executable) and not getattr(sys, "frozen", False)  # to run the region's cleaner
        self._may_open = sys.platform == "linux" and has_python
        self._opening = threading.Lock()

    async def infer(self, transport: Transport, call: Call, group: Group, timeout: float) -> Tensors | None:
        """Sends a request through the region. Returns None if the request must go through the socket instead."""
        if not SHARED_BYTES <= (size := call.size(group)) <= REGION_BYTES:
            return None
        if not self._region and size >= OPENING_BYTES:
            await self._open(transport, timeout)
        if not (region := self._region):
            return None
        try:
            with region.lease(size) as lease:
                answer = await transport.infer(*call.request(group, lease), timeout) if lease else None
        except ConanError as error:
            if region.is_intact() and not isinstance(error, SharedMemoryError):
                raise
        else:
            if region.is_intact():  # or else the server may have read rows that were half wiped
                return answer
        await self._drop(transport, region)  # as a rule the server has restarted, and the next request opens another
        return None

    def forget_refusal(self) -> None:
        """Allows another attempt to open a region, as a server that failed may come back with other settings."""
        self._is_refused = False

    async def close(self, transport: Transport) -> None:
        self._may_open = False
        if region := self._region:
            await self._drop(transport, region)

    async def _open(self, transport: Transport, timeout: float) -> None:
        if self._is_refused or not self._may_open or not self._opening.acquire(blocking=False):
            return
        try:
            if not self._region:
                status = await transport.query("SystemSharedMemoryStatus", timeout)
                for name in filter(is_abandoned, status.get("regions", ())):
                    await _unregister(transport, name)
                with Region.create() as region:
                    fields = {"name": region.name, "key": f"/{region.name}", "offset": 0, "byte_size": REGION_BYTES}
                    await transport.query("SystemSharedMemoryRegister", timeout, **fields)
                self._region = region
        except DeadlineError:
            raise
        except (ServerError, OSError):  # not allowed, another user's or another machine's server, or no room
            self._is_refused = True
        finally:
            self._opening.release()
        if not self._may_open:  # it was closed meanwhile
            await self.close(transport)

    async def _drop(self, transport: Transport, region: Region) -> None:
        if self._region is region:
            self._region = None
            region.close()
            await _unregister(transport, region.name)


async def _unregister(transport: Transport, name: str) -> None:
    with suppress(ServerError):
        await transport.query("SystemSharedMemoryUnregister", _UNREGISTER_SECONDS, name=name)
