"""Reads a request's rows in the shared memory of a client on this machine, if the server allows that."""

import mmap
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import InputError
from conan_engine.protocol import MappedRows

SHARED_MEMORY_VARIABLE = "CONAN_SHARED_MEMORY"
"""The model maps clients' memory only if this is 1."""


def mapped_rows(parameter: object) -> NDArray[Any]:
    """Returns a read-only view of the rows that a request's parameter names."""
    if os.environ.get(SHARED_MEMORY_VARIABLE) != "1":
        raise InputError("this model may map no shared memory region")
    try:
        where = MappedRows.parse(parameter)
        rows = np.frombuffer(_map(where.region, where.holder), where.dtype, where.rows * where.dim, where.offset)
        return rows.reshape(where.rows, where.dim)
    except (OSError, OverflowError, ValueError):  # one message for all, so that it tells nothing about other files
        raise InputError("the model can't map those rows of a shared memory region") from None


@lru_cache(maxsize=64)
def _map(region: str, holder: str) -> mmap.mmap:
    """Maps the file that a process holds open, if it is that region. Its client frees the pages when it is done."""
    path_only = os.open(f"/proc/{holder}", os.O_PATH)  # whatever the file is, this has no effect on it
    try:
        own = Path(f"/proc/self/fd/{path_only}")
        if own.readlink() != Path(f"/dev/shm/{region} (deleted)") or not own.is_file():
            raise PermissionError
        with own.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    finally:
        os.close(path_only)
