"""Passes CUDA tensors to a model on this machine, and its vectors back, through GPU memory that both map.

Triton's own CUDA shared memory would map a region again for each request, and return the outputs on the socket.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Array, row_mask
from conan_engine.client.call import PackedCall, Run
from conan_engine.client.region import new_name
from conan_engine.client.transport import SharedLocation, Transport
from conan_engine.errors import SharedMemoryError
from conan_engine.protocol import CUDA_HOLDER, NAME_BYTES, Tensors, output_bytes


class CudaCall(PackedCall):
    """Sends templates that are on a GPU. A response has only statuses, as the other outputs replace the rows."""

    def _plan(self, request_bytes: int) -> list[Run]:
        # Requests are built on other threads and streams, so the work that writes the rows must be done.
        sys.modules["torch"].cuda.current_stream(self.templates.device).synchronize()
        return super()._plan(request_bytes)

    def room(self, part: Run) -> int:
        """Returns the bytes that a part needs for its rows, and then for its outputs."""
        templates = part.templates
        return max(self.size(part), output_bytes(len(templates), templates.offsets.item(-1), templates.dim))

    def write(self, part: Run, memory: Array) -> None:
        torch, templates, source = sys.modules["torch"], part.templates, part.templates.source
        rows = memory[: self.size(part)].view(getattr(torch, self._dtype.name)).view(-1, templates.dim)
        if isinstance(source, list):
            torch.cat(source, out=rows)
        elif source.numel() == rows.numel():
            rows.view(source.shape).copy_(source)
        else:
            rows.copy_(source[torch.from_numpy(row_mask(templates.lengths, source.shape[1]))])

    def read(self, part: Run, memory: Array) -> None:
        """Copies the vectors and the weights that the model has written into the call's outputs."""
        torch, (vectors, weights, _) = sys.modules["torch"], self._share(part)
        written = memory.view(torch.float32)
        torch.from_numpy(vectors).view(-1).copy_(written[: vectors.size])
        if self._wanted.weights:
            torch.from_numpy(weights).copy_(written[vectors.size :][: weights.size])

    def _collect(self, part: Run, answer: Tensors) -> NDArray[np.int32]:
        _, _, status = self._share(part)
        status[:] = answer["packed_status"]
        return status


class CudaRegion:
    """Room on a GPU for one request at a time, and the stream that copies to and from it."""

    def __init__(self, size: int, device: Any) -> None:
        torch, name = sys.modules["torch"], new_name()
        size = NAME_BYTES + (1 << (size - 1).bit_length())
        with torch.inference_mode(False):  # or it would refuse to be written outside that mode
            whole, handle = import_module("conan_engine.cuda_memory").allocate(size, device)
            self.memory, self.stream = whole[NAME_BYTES:], torch.cuda.Stream(device)
        self.size, self.device = len(self.memory), device
        with self.current():
            whole[:NAME_BYTES] = torch.tensor(list(name.encode().ljust(NAME_BYTES, b"\0")), dtype=torch.uint8)
        self.location = SharedLocation(name, NAME_BYTES, CUDA_HOLDER + handle.hex())

    @contextmanager
    def current(self) -> Iterator[None]:
        """Sends torch's work within the block to this region's GPU and stream."""
        cuda = sys.modules["torch"].cuda
        with cuda.device(self.device), cuda.stream(self.stream):
            yield


class CudaRegions:
    """The regions that a client has for one server: as many as it has had requests in flight at once."""

    def __init__(self) -> None:
        self.is_refused = False
        self._idle: list[CudaRegion] = []
        self._lock = threading.Lock()

    async def infer(self, transport: Transport, call: CudaCall, part: Run, version: str, timeout: float) -> Tensors:
        """Sends a request. Raises `SharedMemoryError` if the call must go through the host instead."""
        with self._lease(call.room(part), call.templates.device) as (region, memory):
            with region.current():
                call.write(part, memory)
            region.stream.synchronize()
            try:
                answer = await transport.infer(call.request(part, region.location), version, timeout)
            except SharedMemoryError:
                self.close()
                raise
            with region.current():
                call.read(part, memory)
            return answer

    def close(self) -> None:
        """Frees the regions, and takes no more calls."""
        with self._lock:
            self.is_refused, self._idle = True, []

    @contextmanager
    def _lease(self, size: int, device: Any) -> Iterator[tuple[CudaRegion, Array]]:
        """Yields a region and its first `size` bytes, and zeroes those afterwards.

        If the block fails, the region is never used again, as the model may yet write into it.
        """
        region = self._take(size, device)
        memory = region.memory[:size]
        try:
            yield region, memory
        finally:
            with region.current():
                memory.zero_()
        with self._lock:
            if not self.is_refused:
                self._idle.append(region)

    def _take(self, size: int, device: Any) -> CudaRegion:
        """Returns the smallest idle region that fits, or else a new one in place of one that doesn't."""
        with self._lock:
            self._idle.sort(key=lambda one: one.size)
            for index, one in enumerate(self._idle):
                if one.size >= size and one.device == device:
                    return self._idle.pop(index)
            del self._idle[:1]
        try:
            return CudaRegion(size, device)
        except (ImportError, OSError, RuntimeError) as error:
            raise SharedMemoryError(f"GPU memory can't be shared: {error}") from None
