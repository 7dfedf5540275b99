"""An array that stays in its file, and whose rows are read when they are asked for.

It isn't memory-mapped, because a mapped file that shrinks ends the process with a bus error, and one that is
overwritten silently gives other rows.
"""

from __future__ import annotations

import os
import weakref
from math import prod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.data.scratch import row_spans, stacked
from conan_engine.errors import InputError

IN_MEMORY_BYTES = 64 << 20
"""An array up to this size is read at once."""


class FileArray:
    """The C-ordered array at `offset` in `file`. Indexing its first axis gives NumPy arrays. Threads may share it."""

    def __init__(self, file: IO[bytes], dtype: Any, shape: tuple[int, ...], offset: int) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.shape, self._offset, self._name = shape, offset, file.name
        self._row_bytes = self.dtype.itemsize * prod(shape[1:])
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._size_and_time()
        if min(shape) < 0 or offset + shape[0] * self._row_bytes > self._version[0]:
            raise EOFError("the file is shorter than its array")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> NDArray[Any]:
        """The rows that NumPy would give for an integer, a slice, a mask or a list of indices."""
        if isinstance(index, slice) and index.step is None:
            first, stop, _ = index.indices(len(self))
            return self._read([first], [max(stop - first, 0)])
        is_plain = isinstance(index, np.ndarray) and index.dtype.kind == "i"
        rows = index if is_plain and ((index >= 0) & (index < len(self))).all() else np.arange(len(self))[index]
        flat = np.ravel(rows)
        starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)  # of each run of consecutive rows
        read = self._read(flat[starts].tolist(), np.diff(starts, append=len(flat)).tolist())
        return read.reshape(*np.shape(rows), *self.shape[1:]) if np.ndim(rows) else read[0]

    def reshape(self, *shape: int) -> FileArray:
        """The same rows, with another shape after the first axis."""
        with open(self._descriptor, "rb", closefd=False) as file:
            reshaped = FileArray(file, self.dtype, shape, self._offset)
        reshaped._name, reshaped._version = self._name, self._version
        return reshaped

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the values, as a descriptor means nothing to another process."""
        return np.asarray, (self[:],)

    def _read(self, firsts: list[int], counts: list[int]) -> NDArray[Any]:
        out = np.empty((sum(counts), *self.shape[1:]), self.dtype)
        unread, size = out.reshape(-1).view(np.uint8).data, self._row_bytes
        for first, count in zip(firsts, counts, strict=True):
            position, left = self._offset + first * size, count * size
            while left and (got := os.preadv(self._descriptor, [unread[:left]], position)):
                unread, position, left = unread[got:], position + got, left - got
        if len(unread) or self._size_and_time() != self._version:
            raise InputError(f"{self._name}: it changed while it was being read")
        return out

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


Stored = NDArray[Any] | FileArray


def read_array(file: IO[bytes], dtype: Any, shape: tuple[int, ...], offset: int, is_fortran: bool = False) -> Stored:
    """The array at `offset`: in memory if it is small, and otherwise left on disk."""
    values = FileArray(file, dtype, (prod(shape),), offset)
    if len(values) * values.dtype.itemsize <= IN_MEMORY_BYTES or not shape:
        return values[:].reshape(shape, order="F" if is_fortran else "C")
    if not is_fortran or len(shape) == 1 or values.dtype.kind != "f":  # only floats are read as a matrix
        return FileArray(file, dtype, shape, offset)
    # Each row is spread over the whole file, so the matrix is copied in row order.
    column_starts = range(0, len(values), shape[0])
    blocks = (
        np.stack([values[start + span.start : start + span.stop] for start in column_starts], 1)
        for span in row_spans(shape[0], len(column_starts))
    )
    return stacked(blocks).reshape(shape)  # more than two axes are accepted only if they have size 1
