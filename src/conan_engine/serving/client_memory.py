"""Reads a request's rows in the shared memory of a client on this machine, if the server allows that."""

import logging
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Array
from conan_engine.errors import InputError
from conan_engine.protocol import CUDA_HOLDER, IDLE_SECONDS, NAME_BYTES, MappedRows

SHARED_MEMORY_VARIABLE = "CONAN_SHARED_MEMORY"
"""The model maps clients' memory only if this is 1."""
_WATCH_SECONDS = 1
_PINNED_BYTES = 1 << 30
"""A larger region isn't pinned, which would hold up other requests for too long."""
_logger = logging.getLogger(__name__)


def mapped_rows(parameter: object) -> tuple[Array, Array | None]:
    """Returns the rows that a request's parameter names, and for rows on a GPU, the float32 room for the outputs."""
    if os.environ.get(SHARED_MEMORY_VARIABLE) != "1":
        raise InputError("this model may map no shared memory region")
    try:
        where = MappedRows.parse(parameter)
        memory, size = _mappings.get(where.region, where.holder), where.rows * where.dim
        if isinstance(memory, np.ndarray):
            return np.frombuffer(memory, where.dtype, size, where.offset).reshape(where.rows, where.dim), None
        torch = sys.modules["torch"]
        if not NAME_BYTES <= where.offset < len(memory) or max(size, where.rows, where.dim) > len(memory):
            raise ValueError
        room = memory[where.offset :].view(torch.float32)
        return room.view(getattr(torch, where.dtype))[:size].view(where.rows, where.dim), room
    except (ImportError, OSError, OverflowError, RuntimeError, ValueError):
        # One message for all, so that it tells nothing about other files.
        raise InputError("the model can't map those rows of a shared memory region") from None


def runs_on_gpu() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


class _Mappings:
    """The regions that this process has mapped. A mapping would keep a killed client's rows, so each is watched."""

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, str], tuple[Array, float]] = {}  # by name and holder, with its last use
        self._watcher = threading.Thread(target=self._drop_abandoned, name="client memory", daemon=True)

    def get(self, region: str, holder: str) -> Array:
        memory, _ = self._mapped.get((region, holder), (None, 0))
        if memory is None:
            memory = (self._map_on_gpu if holder.startswith(CUDA_HOLDER) else _map_file)(region, holder)
            if not self._watcher.is_alive():
                self._watcher.start()
        self._mapped[region, holder] = memory, time.monotonic()
        return memory

    def _drop_abandoned(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            self._drop(_is_abandoned)

    def _drop(self, condition: Callable[[str, str, float], bool]) -> None:
        for key in [key for key, (_, used) in self._mapped.copy().items() if condition(*key, used)]:
            self._mapped.pop(key, None)

    def _map_on_gpu(self, region: str, holder: str) -> Array:
        """Maps the memory of a CUDA IPC handle, if it starts with that region's name. A handle can be guessed."""
        if not runs_on_gpu():
            raise PermissionError
        cuda_memory, handle = import_module("conan_engine.cuda_memory"), bytes.fromhex(holder.removeprefix(CUDA_HOLDER))
        try:
            try:
                memory = cuda_memory.open_handle(handle)
            except cuda_memory.AlreadyMappedError:  # the regions that are still in use will be mapped again
                self._drop(lambda _, other, __: other.startswith(CUDA_HOLDER))
                memory = cuda_memory.open_handle(handle)
        except OSError as error:
            _logger.warning("a client's GPU memory can't be mapped: %s", error)
            raise
        if memory[:NAME_BYTES].cpu().numpy().tobytes().rstrip(b"\0") != region.encode():
            raise PermissionError
        return memory


def _is_abandoned(region: str, holder: str, last_used: float) -> bool:
    if holder.startswith(CUDA_HOLDER):
        return time.monotonic() - last_used > IDLE_SECONDS
    return not _is_region(Path("/proc", holder), region)


def _map_file(region: str, holder: str) -> NDArray[np.uint8]:
    """Maps the file that a process holds open, read-only, if it is that region."""
    path_only = os.open(f"/proc/{holder}", os.O_PATH)  # whatever the file is, this has no effect on it
    try:
        own = Path(f"/proc/self/fd/{path_only}")
        if not (_is_region(own, region) and own.is_file()):
            raise PermissionError
        with own.open("rb") as file:
            memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    finally:
        os.close(path_only)
    if runs_on_gpu() and memory.nbytes <= _PINNED_BYTES:
        try:
            import_module("conan_engine.cuda_memory").pin(memory)
        except (ImportError, OSError) as error:
            _logger.warning("a client's shared memory can't be pinned, so its rows take one more copy: %s", error)
    return memory


def _is_region(descriptor: Path, region: str) -> bool:
    with suppress(OSError):
        return descriptor.readlink() == Path(f"/dev/shm/{region} (deleted)")
    return False


_mappings = _Mappings()
