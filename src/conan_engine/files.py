"""Atomic output, temporary folders that a terminated process doesn't leave behind, and checksums of torch files."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from conan_engine.errors import InputError

PathLike = str | os.PathLike[str]

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_live_folders: dict[Path, tuple[int, Callable[[Path], None]]] = {}
"""Each temporary folder in use, with the id of the process that made it, and the function that removes it."""


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a private folder that is removed after the block, or when SIGTERM or SIGHUP ends the process.

    Such a signal then waits for a running native call to return. One that the program handles or ignores is left to it.
    In a `parent`, the folder is hidden. If this process is killed, the next such folder in the same place removes it.
    """
    is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    unhandled = [number for number in _STOP_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    folder = Path()
    try:
        for number in unhandled:
            signal.signal(number, _remove_folders_and_stop)
        with ExitStack() as stack:
            folder, remove = _enter_folder(stack, parent)
            _live_folders[folder] = os.getpid(), remove
            yield folder
    finally:
        _live_folders.pop(folder, None)
        for number in unhandled:
            if signal.getsignal(number) is _remove_folders_and_stop:
                signal.signal(number, signal.SIG_DFL)


def _enter_folder(stack: ExitStack, parent: Path | None) -> tuple[Path, Callable[[Path], None]]:
    """Returns a folder that lasts as long as `stack`, and the function that removes it sooner."""
    if sys.platform != "win32":  # which lacks the locks
        from conan_engine import leftovers

        if parent is None:
            return stack.enter_context(leftovers.locked_folder(Path(tempfile.gettempdir())))[0], leftovers.remove
        with suppress(OSError):  # a folder that no later run removes still does the job
            return stack.enter_context(leftovers.hidden_folder(parent)), leftovers.remove_hidden
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent, prefix=".conan-")))
    return folder, partial(shutil.rmtree, ignore_errors=True)


def _remove_folders_and_stop(number: int, _: object) -> None:
    for folder, (owner, remove) in list(_live_folders.items()):
        if owner == os.getpid():  # a forked child must leave its parent's alone
            remove(folder)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container survives a signal that has no handler


def check_writable(path: PathLike) -> Path:
    """Refuses a path that `atomic` couldn't replace, and returns it with its links resolved."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise InputError(f"can't write {path}: the folder {target.parent} doesn't exist")
    if target.is_dir() and any(target.iterdir()):
        raise InputError(f"can't write {path}: it is a folder that isn't empty")
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(f"can't write {path}: it is a device or a pipe, which the output would replace")
    return target


@contextmanager
def atomic(path: PathLike, *, private: bool = False) -> Iterator[Path]:
    """Yields a draft path of the same name, which becomes `path` only if the block succeeds.

    The draft may be made a file or a folder. A folder never replaces one that holds anything. A file that is
    replaced keeps its permissions, unless the new one is `private`: then only its owner can read it.
    """
    target = check_writable(path)
    with temporary_folder(target.parent) as folder:
        draft = folder / target.name
        yield draft
        for written in (draft, *draft.rglob("*")):
            if written.is_file():
                with written.open("rb") as file:
                    os.fsync(file.fileno())
        if private:
            draft.chmod(0o600)
        elif target.exists():
            shutil.copymode(target, draft)  # a file that was kept private stays so
        draft.replace(target)


def check_torch_file(path: PathLike) -> None:
    """Refuses a file of `torch.save` whose checksums show damage, which `torch.load` wouldn't notice."""
    if not zipfile.is_zipfile(path):  # the format before torch 1.6 has none
        return
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # they can be turned off
            is_damaged = has_checksums and archive.testzip() is not None
    except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError):
        is_damaged = True
    if is_damaged:
        raise InputError(f"{path}: it is damaged: its contents don't match their checksums")
