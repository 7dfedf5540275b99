"""Shares GPU memory between processes through CUDA's IPC, and pins host memory. It needs torch and cuda-bindings.

Each allocation, mapping and pin lasts as long as the array that stands for it.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, runtime
from numpy.typing import NDArray
from torch import Tensor

_HANDLE_BYTES = 64


class _DeviceBytes:
    """Describes memory on a GPU to torch, whose tensor keeps this object alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def allocate(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    """Returns bytes on a GPU, and their handle. A handle to torch's memory would open all the tensors in its block."""
    with torch.cuda.device(device):
        (address,) = _call(runtime.cudaMalloc, size)
        owner = _DeviceBytes(address, size)
        _release_with(owner, runtime.cudaFree, address)
        (handle,) = _call(runtime.cudaIpcGetMemHandle, address)
        return torch.as_tensor(owner, device=device), ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def open_handle(handle: bytes) -> Tensor:
    """Returns the bytes that another process has allocated, on the current GPU or on a peer of it."""
    opaque = runtime.cudaIpcMemHandle_t()
    ctypes.memmove(opaque.getPtr(), handle.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    (address,) = _call(runtime.cudaIpcOpenMemHandle, opaque, runtime.cudaIpcMemLazyEnablePeerAccess)
    owner = _DeviceBytes(address, _call(driver.cuMemGetAddressRange, address)[1])
    _release_with(owner, runtime.cudaIpcCloseMemHandle, address)
    return torch.as_tensor(owner)


def pin(memory: NDArray[np.uint8]) -> None:
    """Pins a read-only mapping, so that a GPU can copy from it without the CPU."""
    flags = runtime.cudaHostRegisterPortable | runtime.cudaHostRegisterReadOnly
    _call(runtime.cudaHostRegister, memory.ctypes.data, memory.nbytes, flags)
    _release_with(memory, runtime.cudaHostUnregister, memory.ctypes.data)


def _call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Returns the results of one of CUDA's functions, or raises OSError."""
    status, *results = function(*arguments)
    if status:
        raise OSError(status.name)
    return list(results)


def _release_with(owner: object, release: Callable[[int], Any], address: int) -> None:
    """Calls `release` for the current GPU as `owner` is destroyed, on whichever thread. A forked child doesn't."""
    device, process = torch.cuda.current_device(), os.getpid()

    def run() -> None:
        if os.getpid() == process:
            with torch.cuda.device(device):
                release(address)

    weakref.finalize(owner, run).atexit = False
