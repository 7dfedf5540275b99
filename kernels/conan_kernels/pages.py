"""Returns an array's pages to the operating system while its memory stays mapped."""

import ctypes
import mmap
from typing import Any

from numpy.typing import NDArray

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def advise_pages(array: NDArray[Any], advice: int) -> None:
    """Calls `madvise` on the pages that lie wholly inside a contiguous array, which must span more than one."""
    skipped = -array.ctypes.data % mmap.PAGESIZE
    size = array.nbytes - skipped
    _madvise(array.ctypes.data + skipped, size - size % mmap.PAGESIZE, advice)
