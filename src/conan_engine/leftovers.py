"""Locks a run's temporary files, so that a later run can remove them if this one is killed before it does.

A run's files in a folder all start with `conan-run-ID`, and it holds a lock on `conan-run-ID.lock` among them. The
kernel releases that however the run ends, and unlike a process id it means the same in every container that shares the
folder. It imports only the standard library, as the server's watchdog loads it too.
"""

import fcntl
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_NAME = re.compile(r"conan-run-[0-9a-f]{16}\.lock")


def lock_new_prefix(folder: Path) -> tuple[Path, int]:
    """Sweeps `folder`, and returns a new prefix for files in it, and a descriptor that keeps them while it is open."""
    sweep(folder)
    prefix = folder.absolute() / f"conan-run-{os.urandom(8).hex()}"
    descriptor = os.open(f"{prefix}.lock", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    # An empty lock file is never swept, so the run is safe before it has the lock, and where locks don't work.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with open(f"{prefix}.lock", "r+b") as second:  # noqa: PTH123
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)  # some file systems grant every lock
            except BlockingIOError:
                os.write(descriptor, b"\n".join(_machine()))
    return prefix, descriptor


@contextmanager
def locked_folder(parent: Path) -> Iterator[tuple[Path, int]]:
    """Yields a private folder that is removed after the block, and the descriptor of its lock."""
    folder, descriptor = lock_new_prefix(parent)
    try:
        folder.mkdir(0o700)
        yield folder, descriptor
    finally:
        remove(folder)
        os.close(descriptor)


@contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """Yields a locked folder within this user's `.conan-drafts-UID` in `parent`, which exists only while it is needed.

    Only that is swept, so the number of files in `parent` costs nothing. Raises `OSError` if the name is taken.
    """
    drafts = parent / f".conan-drafts-{os.geteuid()}"

    def check_owner() -> None:
        if not stat.S_ISDIR((found := drafts.lstat()).st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{drafts} isn't this user's folder")

    try:
        drafts.mkdir(0o700)
    except FileExistsError:
        check_owner()
    try:
        with locked_folder(drafts) as (folder, _):
            check_owner()  # as anyone could replace it until it held the lock file
            yield folder
    finally:
        with suppress(OSError):  # another run is using it
            drafts.rmdir()


def remove_hidden(folder: Path) -> None:
    """Removes what `hidden_folder` made, for a process that won't reach the end of its block."""
    remove(folder)
    with suppress(OSError):
        folder.parent.rmdir()


def sweep(folder: Path) -> None:
    """Removes from `folder` the files of this user's runs on this machine that have ended."""
    for lock in _entries(folder, "conan-run-", os.geteuid()):
        with suppress(OSError):  # it is locked, or another run has just removed it
            if _LOCK_NAME.fullmatch(lock.name) and stat.S_ISREG(lock.lstat().st_mode):
                with lock.open("r+b") as file:
                    # A network file system may not show another machine's locks.
                    if _machine() & set(file.read(1024).splitlines()):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        remove(lock.with_suffix(""))


def remove(prefix: Path) -> None:
    """Removes a run's files. Its lock file goes last, and stays if any other does, so that a later sweep finds them."""
    lock = prefix.with_suffix(".lock")
    try:
        owner = lock.lstat().st_uid  # which isn't this user where a mount gives all its files one owner
    except OSError:
        owner = os.geteuid()
    for path in _entries(prefix.parent, prefix.name, owner):
        with suppress(OSError):
            if stat.S_ISDIR(path.lstat().st_mode):
                shutil.rmtree(path, ignore_errors=True)
            elif path != lock:
                path.unlink()
    if list(_entries(prefix.parent, prefix.name, owner)) == [lock]:
        with suppress(OSError):
            lock.unlink()


def _entries(folder: Path, start: str, owner: int) -> Iterator[Path]:
    """Yields the entries of `folder` that belong to `owner`, and whose names begin with `start`."""
    with suppress(OSError):
        for path in [folder / name for name in os.listdir(folder) if name.startswith(start)]:  # noqa: PTH208
            with suppress(OSError):
                if path.lstat().st_uid == owner:
                    yield path


def _machine() -> set[bytes]:
    """Returns this machine's names: its host name outlasts a reboot, and its boot id is the same in its containers."""
    names = {b"host " + os.fsencode(os.uname().nodename)}
    with suppress(OSError):
        names.add(b"boot " + Path("/proc/sys/kernel/random/boot_id").read_bytes().strip())
    return names
