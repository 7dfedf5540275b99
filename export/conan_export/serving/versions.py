"""New versions of a served model. Triton runs a private copy of the repository, which gets only those that work.

Left to poll the repository itself, Triton would load half-copied files, try a broken version again every second, unload
the model on a typo in its config, and fail to restart while the newest version is broken.
"""

from __future__ import annotations

import itertools
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty

from conan_engine.backends.labels import check_export
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import ConanError, UnavailableError
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_export.repository.config import (
    CONFIG_FILE,
    NATIVE_FILES,
    describe_rows,
    read_config,
    version_folders,
    write_config,
)
from conan_export.serving.server import Server

Trial = Callable[[Path, threading.Event], int]
"""Serves a model's folder apart, and gives its fingerprint if it works. The event cancels it."""

_LOOK_SECONDS = 1
_logger = logging.getLogger("conan_export.serving")


class Stage:
    """`live` is a repository of links to copies of `source`'s models. `name` is the one that is kept up to date."""

    def __init__(self, source: Path, name: str, scratch: Path) -> None:
        self.source, self.name, self.live = source, name, scratch / "live"
        self._scratch, self._numbers = scratch, itertools.count()
        self._tried = self._look()
        self.live.mkdir()
        for config in source.glob(f"[!.]*/{CONFIG_FILE}"):
            self._publish(self._copy(config.parent))

    @contextmanager
    def following(self, server: Server, trial: Trial) -> Iterator[None]:
        stopping = threading.Event()
        follower = threading.Thread(target=self._follow, args=[server, trial, stopping], name="versions", daemon=True)
        follower.start()
        try:
            yield
        finally:
            stopping.set()
            follower.join()

    def _follow(self, server: Server, trial: Trial, stopping: threading.Event) -> None:
        seen = self._tried
        while not stopping.wait(_LOOK_SECONDS):
            before, seen = seen, self._look()
            if seen == self._tried or seen != before:  # what still changes is being copied
                continue
            self._tried = seen
            try:
                self._update(server, trial, stopping)
            except Exception as error:  # whatever it is, later versions must still be seen
                if not stopping.is_set():
                    reason = error if isinstance(error, ConanError | OSError) else repr(error)
                    _logger.warning("%s changed, but the old version keeps serving: %s", self.name, reason)

    def _update(self, server: Server, trial: Trial, stopping: threading.Event) -> None:
        old = (self.live / self.name).readlink()
        unused = new = self._copy(self.source / self.name)
        try:
            fingerprint = trial(new, stopping)
            while not server.loads.empty():
                server.loads.get()
            self._publish(new)
            if not _await_load(server, stopping):
                self._publish(old)
                raise UnavailableError("the new one worked in its trial, but didn't load beside the old")
            unused, server.fingerprint = old, fingerprint
        except ConanError as error:
            raise UnavailableError(str(error).replace(str(new.parent), str(self.source))) from None
        finally:
            shutil.rmtree(unused.parent)
        _logger.info(
            "now serving version %s of %s, fingerprint %s", version_folders(new)[-1].name, self.name, fingerprint
        )

    def _look(self) -> object:
        """Differs whenever a file that would be served does."""
        try:
            found = {path: path.stat() for path in _files(self.source / self.name)}
        except (ConanError, OSError) as error:
            return str(error)
        return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in found.items()}

    def _copy(self, folder: Path) -> Path:
        """The model's copy, in a repository of its own."""
        copy = self._scratch / str(next(self._numbers)) / folder.name
        try:
            for version in _served(folder):  # an ensemble's is empty
                (copy / version.name).mkdir(parents=True)
                (copy / version.name / "__pycache__").touch()  # blocks Python's, which Triton would take for a change
            for path in _files(folder):
                target = copy / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
                target.chmod(path.stat().st_mode | 0o600)
            _describe_newest_rows(copy)
            for graph in (version / name for version in version_folders(copy) for name in NATIVE_FILES.values()):
                if graph.is_file() and folder.name == self.name:  # Triton's own backends would run a damaged one
                    check_export(folder / graph.relative_to(copy), graph.read_bytes())
        except BaseException:
            shutil.rmtree(copy.parent, ignore_errors=True)
            raise
        return copy

    def _publish(self, copy: Path) -> None:
        (link := self._scratch / "link").symlink_to(copy)
        link.replace(self.live / copy.name)


def newest_checkpoint(folder: Path) -> Path | None:
    """That of the version which answers, if it has one."""
    policy = read_config(folder).version_policy.specific.versions
    versions = [version for version in version_folders(folder) if not policy or int(version.name) in policy]
    return versions[-1] / CHECKPOINT_FILE if versions and (versions[-1] / CHECKPOINT_FILE).is_file() else None


def _served(folder: Path) -> list[Path]:
    """The versions that Triton may load."""
    return version_folders(folder)[0 if read_config(folder).HasField("version_policy") else -1 :]


def _files(folder: Path) -> Iterator[Path]:
    """All but hidden files, and the older versions that Triton wouldn't load."""
    older = set(version_folders(folder)) - set(_served(folder))
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [
            one for one in folders if one[0] != "." and one != "__pycache__" and Path(parent, one) not in older
        ]
        yield from (Path(parent, name) for name in files if name[0] != ".")


def _describe_newest_rows(folder: Path) -> None:
    """A version that was added by hand may expect other rows than the config tells clients and probes."""
    if path := newest_checkpoint(folder):
        with suppress(ConanError):  # Triton reports a damaged checkpoint
            config = read_config(folder)
            describe_rows(config, Checkpoint.load(path).config)
            write_config(config, folder)


def _await_load(server: Server, stopping: threading.Event) -> bool:
    for _ in range(round(server.timeouts.start / 0.1)):
        with suppress(Empty):
            return server.loads.get(timeout=0.1)
        if stopping.is_set():
            break
    return False
