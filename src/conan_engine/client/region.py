"""A region of shared memory that only this user can open, and that keeps no embedding after its request has ended.

It has a name in /dev/shm only while it is empty, until the server has mapped it. The server's mapping outlasts a
client that is killed, so a small process, the cleaner, then frees the pages. The model reaches the file through the
cleaner's descriptor.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import secrets
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.pacing import HOST_MEMORY
from conan_engine.client.transport import SharedLocation
from conan_engine.protocol import REGION_PREFIX

REGION_BYTES = HOST_MEMORY.window * HOST_MEMORY.max_bytes
_LEASE_STEP_BYTES = 1 << 20
"""A call's requests differ a little in size. Leases are rounded up to this, so that each fits where another was."""
_FOLDER = Path("/dev/shm")
_CLEANER = Path(__file__).with_name("region_cleaner.py")
_open_regions: weakref.WeakValueDictionary[str, HostRegion] = weakref.WeakValueDictionary()
_buffers: weakref.WeakSet[HostRegion] = weakref.WeakSet()
_snapshots: dict[int, list[tuple[HostRegion, NDArray[np.uint8]]]] = {}  # by the thread that is forking
_MAP_FIXED = 0x10


class HostRegion:
    """A file in /dev/shm, with its cleaner process, and a first-fit allocator for the requests that use it."""

    def __init__(self, name: str, descriptor: int, size: int) -> None:
        self._cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", _CLEANER, str(os.getpid()), str(descriptor), _FOLDER / name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[descriptor],
            start_new_session=True,  # a signal to the client's whole group spares it
        )
        self._finalizer = weakref.finalize(self, _stop_cleaner, self._cleaner, os.getpid())
        memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self.__array_interface__, self._address = memory.__array_interface__, memory.ctypes.data
        self.name, self.size, self._memory, self._holder = name, size, memory, f"{self._cleaner.pid}/fd/{descriptor}"
        self.registration = {"name": name, "byte_size": size, "key": f"/{name}", "offset": 0}  # for Triton's request
        self._leases: set[tuple[int, int]] = set()
        self._lock = threading.Lock()
        _open_regions[name] = self

    @classmethod
    @contextmanager
    def create(cls, size: int = REGION_BYTES) -> Iterator[HostRegion]:
        """Yields a new region, which a server can open by name within the block. It is closed if the block fails."""
        path = _FOLDER / new_name()
        descriptor, region = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), None
        try:
            os.posix_fallocate(descriptor, 0, size)  # a full /dev/shm is an error now, and not a SIGBUS later
            yield (region := cls(path.name, descriptor, size))
        except BaseException:
            if region:
                region.close()
            raise
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)

    @contextmanager
    def lease(self, size: int) -> Iterator[tuple[SharedLocation, NDArray[np.uint8]] | None]:
        """Yields the lowest free `size` bytes, and zeroes them afterwards. Yields None if there is no room."""
        with self._lock:
            start = 0
            for taken_start, taken_stop in sorted(self._leases):
                if start + size <= taken_start:
                    break
                start = taken_stop
            span = start, start + size + -size % _LEASE_STEP_BYTES
            if has_room := start + size <= self.size and self.is_intact():
                self._leases.add(span)
        if not has_room:
            yield None
            return
        memory = self._memory[start : start + size]
        try:
            yield SharedLocation(self.name, start, self._holder), memory
        finally:
            memory[:] = 0
            with self._lock:
                self._leases.remove(span)

    def is_intact(self) -> bool:
        return self._finalizer.alive and self._cleaner.poll() is None

    def close(self) -> None:
        self._finalizer()

    def as_buffer(self) -> NDArray[np.uint8]:
        """Returns the region's bytes, as an array that keeps it open, even while the program's exit handlers run."""
        self._finalizer.atexit = False  # the cleaner notices the exit by itself
        _buffers.add(self)
        return np.asarray(self)

    def unshare(self, contents: NDArray[np.uint8]) -> None:
        """Replaces the mapping with private memory at the same address, which holds `contents`."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        address, size = ctypes.c_void_p(self._address), ctypes.c_size_t(self.size)
        ctypes.CDLL(None).mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        self._memory[:] = contents

    def locate(self, array: NDArray[Any]) -> SharedLocation | None:
        """Returns where a contiguous array is in this region, or None if it is elsewhere."""
        offset = array.ctypes.data - self._address
        return SharedLocation(self.name, offset, self._holder) if 0 <= offset <= self.size - array.nbytes else None


def new_name() -> str:
    """Returns a name for a region, from which `is_abandoned` can tell its process."""
    return f"{_prefix()}{os.getpid()}-{secrets.token_hex(12)}"


def is_abandoned(name: str) -> bool:
    """Returns whether a region that the server lists belongs to a client that ended without unregistering it."""
    if not (found := re.fullmatch(rf"{_prefix()}(\d+)-[0-9a-f]+", name)):
        return False
    return name not in _open_regions if int(found[1]) == os.getpid() else not Path("/proc", found[1]).exists()


def _prefix() -> str:
    """Returns the start of this user's region names. It has the PID namespace, as a PID is unique only there."""
    return f"{REGION_PREFIX}{os.getuid()}-{Path('/proc/self/ns/pid').stat().st_ino}-"


def _stop_cleaner(cleaner: subprocess.Popen[bytes], client: int) -> None:
    if os.getpid() == client:  # a forked child's exit must leave its parent's region alone
        assert cleaner.stdin is not None
        with suppress(BrokenPipeError), cleaner.stdin as pipe:
            pipe.write(b".")  # closing alone won't do if this process has forked
        cleaner.wait()


def _snapshot_buffers() -> None:
    _snapshots[threading.get_ident()] = [(region, np.array(region)) for region in list(_buffers)]


def _unshare_buffers() -> None:
    """Gives a forked child its own copy of each buffer, as of any array. Workers would overwrite each other's rows."""
    for region, contents in _snapshots.get(threading.get_ident(), ()):
        region.unshare(contents)
    _snapshots.clear()
    _buffers.clear()


if sys.platform == "linux":
    os.register_at_fork(
        before=_snapshot_buffers,
        after_in_parent=lambda: _snapshots.pop(threading.get_ident(), None),
        after_in_child=_unshare_buffers,
    )
