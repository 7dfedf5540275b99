"""A region of GPU memory that a server on this machine maps through CUDA's IPC. It needs torch and cuda-bindings."""

import sys
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Self

from conan_engine.client.pacing import CUDA_MEMORY
from conan_engine.client.region import Region, new_name

_REGION_BYTES = 4 * CUDA_MEMORY.max_bytes


class CudaRegion(Region):
    """An allocation of its own: a handle to one of torch's would open all the tensors that share its block."""

    kind = "Cuda"

    def __init__(self, device: Any) -> None:
        self._torch, self._device, self._is_open = sys.modules["torch"], device, True
        name = new_name()
        try:
            library = import_module("tritonclient.utils.cuda_shared_memory")
            self._allocation = library.create_shared_memory_region(name, _REGION_BYTES, device.index)
            library.destroy_shared_memory_region(self._allocation)  # only unlists it, so that it ends with this object
            memory = self._torch.from_dlpack(
                library.as_shared_memory_tensor(self._allocation, "UINT8", [_REGION_BYTES])
            )
            handle = b64decode(library.get_raw_handle(self._allocation))
        except Exception as error:  # the library has no narrower class
            raise OSError("GPU memory can't be shared") from error
        super().__init__(name, memory, {"raw_handle": handle, "device_id": device.index})

    @classmethod
    @contextmanager
    def create(cls, device: Any) -> Iterator[Self]:
        """Yields a new region on a GPU."""
        with sys.modules["torch"].inference_mode(False):  # or it would refuse to be written outside that mode
            region = cls(device)
        yield region

    def is_intact(self) -> bool:
        return self._is_open

    def close(self) -> None:
        self._is_open = False

    def flush(self) -> None:
        self._torch.cuda.current_stream(self._device).synchronize()
