"""Scratch memory that is reused from call to call. Only a few idle buffers are kept, however many threads call."""

import mmap

import numpy as np
from numpy.typing import NDArray

from conan_kernels.cpu.threads import THREADS
from conan_kernels.pages import advise_pages

Buffer = NDArray[np.uint8]

LARGE_BYTES = 1 << 20
"""Below this size, the C library's allocator reuses memory well enough by itself."""

_MAX_IDLE_BUFFERS = 2
_MAX_IDLE_BYTES = max(8 * THREADS, 64) << 20


class BufferPool:
    """A free list of buffers that threads may share. It has no lock, which a fork or Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    def acquire(self) -> Buffer:
        """Returns an idle buffer, with the size and contents that an earlier call left, or else an empty one."""
        try:
            return self._idle.pop()
        except IndexError:
            return np.empty(0, np.uint8)

    def grow(self, buffer: Buffer, size: int) -> Buffer:
        """Discards a buffer that is too small, and returns a new one of `size` bytes."""
        _release_pages(buffer)
        return np.empty(size, np.uint8)

    def release(self, buffer: Buffer) -> None:
        """Keeps a buffer for reuse, or frees it. No thread may still be reading or writing it."""
        if len(self._idle) < _MAX_IDLE_BUFFERS and len(buffer) <= _MAX_IDLE_BYTES:
            self._idle.append(buffer)
        else:
            _release_pages(buffer)


def _release_pages(buffer: Buffer) -> None:
    """Returns a large buffer's pages to the system. After a plain free, they would stay in their thread's heap."""
    if len(buffer) >= LARGE_BYTES:
        advise_pages(buffer, mmap.MADV_DONTNEED)
