"""Shares GPU memory between processes through CUDA's IPC, and pins host memory. It needs torch and cuda-bindings.

Each mapping and pin lasts as long as the array that stands for it. An allocation lasts a few seconds longer, as CUDA
doesn't allow it to be freed while the model has it mapped.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, runtime
from numpy.typing import NDArray
from torch import Tensor

from conan_engine.protocol import IDLE_SECONDS

_HANDLE_BYTES = 64
_BLOCK_BYTES = 2 << 20
"""A handle opens whole blocks of this size, so an allocation must not share one with another."""
_FREE_AFTER_SECONDS = IDLE_SECONDS + 2
_MAX_UNFREED_BYTES = 1 << 30
_unfreed: dict[int, int] = {}  # the size of each allocation that has been dropped, by address


class AlreadyMappedError(OSError):
    """A handle's memory has the address of some that was freed while this process had it mapped."""


class _DeviceBytes:
    """Describes memory on a GPU to torch, whose tensor keeps this object alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


def allocate(size: int, device: torch.device) -> tuple[Tensor, bytes]:
    """Allocates at least `size` bytes on a GPU, and returns them with their IPC handle.

    It avoids torch's allocator, as a handle to one of its blocks would expose the other tensors in that block.
    """
    if sum(_unfreed.copy().values()) >= _MAX_UNFREED_BYTES:
        raise OSError("too much GPU memory is waiting to be freed")
    size += -size % _BLOCK_BYTES
    with torch.cuda.device(device):
        (address,) = _call(runtime.cudaMalloc, size)
        owner = _DeviceBytes(address, size)
        _when_destroyed(owner, partial(_free_later, address, size, _on_current_gpu(runtime.cudaFree, address)))
        (handle,) = _call(runtime.cudaIpcGetMemHandle, address)
        return torch.as_tensor(owner, device=device), ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def open_handle(handle: bytes) -> Tensor:
    """Returns the bytes that another process has allocated, on the current GPU or on a peer of it."""
    opaque = runtime.cudaIpcMemHandle_t()
    ctypes.memmove(opaque.getPtr(), handle.ljust(_HANDLE_BYTES), _HANDLE_BYTES)
    (address,) = _call(runtime.cudaIpcOpenMemHandle, opaque, runtime.cudaIpcMemLazyEnablePeerAccess)
    owner = _DeviceBytes(address, _call(driver.cuMemGetAddressRange, address)[1])
    _when_destroyed(owner, _on_current_gpu(runtime.cudaIpcCloseMemHandle, address))
    return torch.as_tensor(owner)


def pin(memory: NDArray[np.uint8]) -> None:
    """Pins a read-only mapping, so that a GPU can copy from it without the CPU."""
    flags = runtime.cudaHostRegisterPortable | runtime.cudaHostRegisterReadOnly
    _call(runtime.cudaHostRegister, memory.ctypes.data, memory.nbytes, flags)
    _when_destroyed(memory, _on_current_gpu(runtime.cudaHostUnregister, memory.ctypes.data))


def _call(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Returns the results of one of CUDA's functions, or raises OSError."""
    status, *results = function(*arguments)
    if status:
        raise (AlreadyMappedError if status.name == "cudaErrorAlreadyMapped" else OSError)(status.name)
    return list(results)


def _on_current_gpu(function: Callable[[int], Any], address: int) -> Callable[[], None]:
    """Returns a call of one of CUDA's functions that any thread can make for the GPU that is current now."""
    device = torch.cuda.current_device()

    def call() -> None:
        with torch.cuda.device(device):
            function(address)

    return call


def _when_destroyed(owner: object, release: Callable[[], None]) -> None:
    """Has `release` called as `owner` is destroyed, but not in a forked child or at exit."""
    process = os.getpid()
    weakref.finalize(owner, lambda: release() if os.getpid() == process else None).atexit = False


def _free_later(address: int, size: int, free: Callable[[], None]) -> None:
    def run() -> None:
        del _unfreed[address]
        free()

    _unfreed[address], timer = size, threading.Timer(_FREE_AFTER_SECONDS, run)
    timer.daemon = True
    with suppress(RuntimeError):  # the interpreter is exiting
        timer.start()
