"""A region of shared memory that only this user can open, and that keeps no embedding after its request has ended.

It has a name in /dev/shm only while it is empty, until the server has mapped it. The server's mapping outlasts a
client that is killed, so a small process, the cleaner, then frees the pages.
"""

from __future__ import annotations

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
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.transport import SharedLocation

REGION_BYTES = 32 << 20
_FOLDER = Path("/dev/shm")
_CLEANER = Path(__file__).with_name("region_cleaner.py")
_open_regions: weakref.WeakValueDictionary[str, Region] = weakref.WeakValueDictionary()


class Lease(NamedTuple):
    """The part of a region that one request may use."""

    location: SharedLocation
    floats: NDArray[np.float32]


class Region:
    """One mapping of `REGION_BYTES`, with its cleaner process and a first-fit allocator."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self._cleaner = subprocess.Popen(
            [sys.executable, "-I", "-S", _CLEANER, str(os.getpid()), str(descriptor), _FOLDER / name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[descriptor],
            start_new_session=True,  # a signal to the client's whole group spares it
        )
        self.close = weakref.finalize(self, _stop_cleaner, self._cleaner, os.getpid())
        memory = mmap.mmap(descriptor, REGION_BYTES)
        self._floats = np.frombuffer(memory, np.float32)
        self._leases: set[tuple[int, int]] = set()
        self._lock = threading.Lock()
        _open_regions[name] = self

    @classmethod
    @contextmanager
    def create(cls) -> Iterator[Region]:
        """Yields a new region, which a server can open by name within the block. It is closed if the block fails."""
        path = _FOLDER / f"{_prefix()}{os.getpid()}-{secrets.token_hex(12)}"
        descriptor, region = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), None
        try:
            os.posix_fallocate(descriptor, 0, REGION_BYTES)  # a full /dev/shm is an error now, and not a SIGBUS later
            yield (region := cls(path.name, descriptor))
        except BaseException:
            if region:
                region.close()
            raise
        finally:
            path.unlink(missing_ok=True)
            os.close(descriptor)

    def is_intact(self) -> bool:
        return self.close.alive and self._cleaner.poll() is None

    @contextmanager
    def lease(self, size: int) -> Iterator[Lease | None]:
        """Yields the lowest free `size` bytes, and zeroes them afterwards. Yields None if there is no room."""
        with self._lock:
            start = 0
            for taken_start, taken_stop in sorted(self._leases):
                if start + size <= taken_start:
                    break
                start = taken_stop
            span = start, start + size + -size % mmap.PAGESIZE
            if has_room := start + size <= REGION_BYTES and self.is_intact():
                self._leases.add(span)
        if not has_room:
            yield None
            return
        floats = self._floats[start // 4 : (start + size) // 4]
        try:
            yield Lease(SharedLocation(self.name, start), floats)
        finally:
            floats.view(np.uint8).fill(0)
            with self._lock:
                self._leases.remove(span)


def is_abandoned(name: str) -> bool:
    """Returns whether a region that the server lists belongs to a client that ended without unregistering it."""
    if not (found := re.fullmatch(rf"{_prefix()}(\d+)-[0-9a-f]+", name)):
        return False
    return name not in _open_regions if int(found[1]) == os.getpid() else not Path("/proc", found[1]).exists()


def _prefix() -> str:
    """Returns the start of this user's region names. It has the PID namespace, as a PID is unique only there."""
    return f"conan-client-{os.getuid()}-{Path('/proc/self/ns/pid').stat().st_ino}-"


def _stop_cleaner(cleaner: subprocess.Popen[bytes], client: int) -> None:
    if os.getpid() == client:  # a forked child's exit must leave its parent's region alone
        assert cleaner.stdin is not None
        with suppress(BrokenPipeError), cleaner.stdin as pipe:
            pipe.write(b".")  # closing alone won't do if this process has forked
        cleaner.wait()
