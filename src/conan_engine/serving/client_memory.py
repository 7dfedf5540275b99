"""Reads a request's rows in the shared memory of a client on this machine, if the server allows that."""

import mmap
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import InputError
from conan_engine.protocol import MappedRows

SHARED_MEMORY_VARIABLE = "CONAN_SHARED_MEMORY"
"""The model maps clients' memory only if this is 1."""
_WATCH_SECONDS = 1


def mapped_rows(parameter: object) -> NDArray[Any]:
    """Returns a read-only view of the rows that a request's parameter names."""
    if os.environ.get(SHARED_MEMORY_VARIABLE) != "1":
        raise InputError("this model may map no shared memory region")
    try:
        where = MappedRows.parse(parameter)
        rows = np.frombuffer(
            _mappings.get(where.region, where.holder), where.dtype, where.rows * where.dim, where.offset
        )
        return rows.reshape(where.rows, where.dim)
    except (OSError, OverflowError, ValueError):  # one message for all, so that it tells nothing about other files
        raise InputError("the model can't map those rows of a shared memory region") from None


class _Mappings:
    """The regions that this process has mapped. A mapping would keep a killed client's rows, so each is watched."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, str], mmap.mmap] = {}  # by name and holder
        self._watcher = threading.Thread(target=self._drop_abandoned, name="client memory", daemon=True)

    def get(self, region: str, holder: str) -> mmap.mmap:
        if (memory := self._mapped.get((region, holder))) is None:
            memory = self._mapped[region, holder] = _map(region, holder)
            if not self._watcher.is_alive():
                self._watcher.start()
        return memory

    def _drop_abandoned(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            for region, holder in self._mapped.copy():
                if not _is_region(Path("/proc", holder), region):
                    del self._mapped[region, holder]


def _map(region: str, holder: str) -> mmap.mmap:
    """Maps the file that a process holds open, if it is that region."""
    path_only = os.open(f"/proc/{holder}", os.O_PATH)  # whatever the file is, this has no effect on it
    try:
        own = Path(f"/proc/self/fd/{path_only}")
        if not (_is_region(own, region) and own.is_file()):
            raise PermissionError
        with own.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    finally:
        os.close(path_only)


def _is_region(descriptor: Path, region: str) -> bool:
    with suppress(OSError):
        return descriptor.readlink() == Path(f"/dev/shm/{region} (deleted)")
    return False


_mappings = _Mappings()
