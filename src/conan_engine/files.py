"""Atomic output."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from conan_engine.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yields a draft path of the same name, which becomes `path` only if the block succeeds.

    The draft may be made a file or a folder. A folder never replaces one that holds anything.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise InputError(f"can't write {path}: the folder {target.parent} doesn't exist")
    if target.is_dir() and any(target.iterdir()):
        raise InputError(f"can't write {path}: it is a folder that isn't empty")
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(f"can't write {path}: it is a device or a pipe, which the output would replace")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".conan-") as folder:
        draft = Path(folder, target.name)
        yield draft
        for written in (draft, *draft.rglob("*")):
            if written.is_file():
                with written.open("rb") as file:
                    os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)  # a file that was kept private stays so
        draft.replace(target)
