"""Shared memory that only this user can open, and that keeps no embedding once its request or its client has ended.

It has a name in /dev/shm only while it is empty, until the server has mapped it. The server's mapping outlasts a
client that is killed, so a small process, the keeper, then gives the pages back.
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

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.transport import Place

REGION_BYTES = 32 << 20
_FOLDER = Path("/dev/shm")
_KEEPER = Path(__file__).with_name("keeper.py")
_open_regions: weakref.WeakValueDictionary[str, Region] = weakref.WeakValueDictionary()


class Region:
    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", _KEEPER, str(os.getpid()), str(descriptor), _FOLDER / name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[descriptor],
            start_new_session=True,  # a signal to the client's whole group spares it
        )
        self.close = weakref.finalize(self, _dismiss, self._keeper, os.getpid())
        memory = mmap.mmap(descriptor, REGION_BYTES)
        self._floats = np.frombuffer(memory, np.float32)
        self._leases: set[tuple[int, int]] = set()
        self._lock = threading.Lock()
        _open_regions[name] = self

    @classmethod
    @contextmanager
    def made(cls) -> Iterator[Region]:
        """A new region, which a server can open by name within the block. It is closed if the block fails."""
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
        return self.close.alive and self._keeper.poll() is None

    @contextmanager
    def lease(self, size: int) -> Iterator[tuple[Place, NDArray[np.float32]] | None]:
        """`size` bytes that are zeroed afterwards, or None if there is no room. The lowest, which are in the cache."""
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
            yield Place(self.name, start), floats
        finally:
            floats.view(np.uint8).fill(0)
            with self._lock:
                self._leases.remove(span)


def is_abandoned(name: str) -> bool:
    """Whether a server's region is the empty one of a client that ended without saying so."""
    if not (found := re.fullmatch(rf"{_prefix()}(\d+)-[0-9a-f]+", name)):
        return False
    return name not in _open_regions if int(found[1]) == os.getpid() else not Path("/proc", found[1]).exists()


def _prefix() -> str:
    """A process id means something only within its namespace."""
    return f"conan-client-{os.getuid()}-{Path('/proc/self/ns/pid').stat().st_ino}-"


def _dismiss(keeper: subprocess.Popen[bytes], client: int) -> None:
    if os.getpid() == client:  # a forked child's exit must leave its parent's region alone
        assert keeper.stdin is not None
        with suppress(BrokenPipeError), keeper.stdin as pipe:
            pipe.write(b".")  # closing alone won't do if this process has forked
        keeper.wait()
