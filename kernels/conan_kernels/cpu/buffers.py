"""Working memory that is reused from call to call. Only a few idle buffers are kept, however many threads call."""

from __future__ import annotations

import ctypes
import mmap

import numpy as np
from numpy.typing import NDArray

from conan_kernels.cpu.threads import THREADS

Buffer = NDArray[np.uint8]

LARGE_BYTES = 1 << 20
"""Below this size, the C library's allocator reuses memory well enough by itself."""

_KEPT_BUFFERS = 2
_KEPT_BYTES = max(8 * THREADS, 64) << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class BufferPool:
    """Threads may share it. It has no lock, which a fork or Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    def take(self) -> Buffer:
        """An idle buffer, or else an empty one. Its size and its contents are whatever an earlier call left."""
        try:
            return self._idle.pop()
        except IndexError:
            return np.empty(0, np.uint8)

    def grown(self, buffer: Buffer, size: int) -> Buffer:
        """A new buffer of `size` bytes, in place of one that was too small."""
        _release_pages(buffer)
        return np.empty(size, np.uint8)

    def give_back(self, buffer: Buffer) -> None:
        """Takes a buffer that no thread reads or writes any more."""
        if len(self._idle) < _KEPT_BUFFERS and len(buffer) <= _KEPT_BYTES:
            self._idle.append(buffer)
        else:
            _release_pages(buffer)


def _release_pages(buffer: Buffer) -> None:
    """Returns a large buffer's pages to the system. Merely freed, they would stay in the heap of their thread."""
    if len(buffer) >= LARGE_BYTES:
        start = buffer.ctypes.data + -buffer.ctypes.data % mmap.PAGESIZE
        size = buffer.ctypes.data + len(buffer) - start
        _madvise(start, size - size % mmap.PAGESIZE, mmap.MADV_DONTNEED)
