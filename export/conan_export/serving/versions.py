"""Reloads a served model. Triton runs a private copy of the repository, which gets only the versions that work.

Left to poll the repository itself, Triton would load half-copied files, try a broken version again every second, unload
the model on a typo in its config, and fail to restart while the newest version is broken.
"""

import itertools
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from conan_engine.backends.labels import check_export
from conan_engine.errors import ConanError, InputError, Setting, UnavailableError
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_export.repository.config import (
    CONFIG_FILE,
    NATIVE_FILES,
    bound_batches,
    read_config,
    version_folders,
    with_companions,
    write_config,
)
from conan_export.repository.descriptions import describe_versions, readable_models
from conan_export.serving.server import Server, Versions, public_paths_in_errors

Trial = Callable[[Path, threading.Event], Versions]
"""Serves a model's folder in a second Triton, and returns its versions if it works. The event cancels it."""

_POLL_SECONDS = 1
_COPY_PARAMETER = "staged_copy"
"""A parameter that numbers each copy in its config, so that Triton's API shows which one has loaded."""
_logger = logging.getLogger(__name__)


class StagedRepository:
    """The repository `live`, of links to copies of the models in `source`. The model `name` is kept up to date.

    If it takes crops, its recogniser and its ensemble are copied, tried and replaced together with it.

    Its newest `keep` versions are served, or without `keep` those of its config's version policy.
    """

    def __init__(self, source: Path, name: str, scratch: Path, keep: int | None = None) -> None:
        self.source, self.name, self.live = source, name, scratch / "live"
        self._scratch, self._numbers, self._keep = scratch, itertools.count(), keep
        self._tried = self._snapshot()
        self.live.mkdir()
        self._served = self._copy(self._folders())
        self._publish(self._served)
        for config in source.glob(f"[!.]*/{CONFIG_FILE}"):
            if not (self.live / config.parent.name).exists():
                self._publish(self._copy([config.parent]))

    def watch(self, server: Server, trial: Trial, stopping: threading.Event) -> None:
        """Has the server load each change of the model that passes its trial, until `stopping` is set."""
        seen = self._tried
        while not stopping.wait(_POLL_SECONDS):
            before, seen = seen, self._snapshot()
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
        old = self._served
        unused = new = self._copy(self._folders())
        try:
            with public_paths_in_errors(new, self.source):
                versions = trial(new / self.name, stopping)
            self._publish(new, instead_of=old)
            if not server.await_parameter(_COPY_PARAMETER, new.name, stopping, _names(new)):
                raise UnavailableError("the new one worked in its trial, but didn't load beside the old")
            unused, self._served = old, new
        finally:
            if unused == new:
                self._publish(old, instead_of=new)
            shutil.rmtree(unused)
        server.versions, newest = versions, max(versions)
        older = describe_older(versions)
        _logger.info("now serving version %s of %s, fingerprint %s%s", newest, self.name, versions[newest], older)

    def _folders(self) -> list[Path]:
        """Returns the folders that are kept up to date."""
        folders = with_companions(self.source / self.name)
        if missing := [one for one in folders if not (one / CONFIG_FILE).is_file()]:
            raise InputError(f"{self.source / self.name} takes crops, but {missing[0] / CONFIG_FILE} is missing")
        return folders

    def _keep_of(self, folder: Path) -> int | None:
        return self._keep if folder.name == self.name else None

    def _snapshot(self) -> object:
        """Returns a value that changes whenever a file that would be served does."""
        try:
            found = {path: path.stat() for one in self._folders() for path in _files(one, self._keep_of(one))}
        except (ConanError, OSError) as error:
            return str(error)
        return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in found.items()}

    def _copy(self, folders: list[Path]) -> Path:
        """Copies models into a new, numbered repository, and returns it."""
        repository = self._scratch / str(next(self._numbers))
        try:
            for folder in folders:
                self._copy_model(folder, repository / folder.name, is_watched=self.source / self.name in folders)
        except BaseException:
            shutil.rmtree(repository, ignore_errors=True)
            raise
        return repository

    def _copy_model(self, folder: Path, copy: Path, *, is_watched: bool) -> None:
        keep = self._keep_of(folder)
        for version in served_versions(folder, keep):  # an ensemble's is empty
            (copy / version.name).mkdir(parents=True)
            (copy / version.name / "__pycache__").touch()  # blocks Python's, which Triton would take for a change
        for path in _files(folder, keep):
            target = copy / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
            target.chmod(path.stat().st_mode | 0o600)
        if is_watched or any(copy.glob(f"*/{CHECKPOINT_FILE}")):
            _update_config(copy, keep)
        for graph in (version / name for version in version_folders(copy) for name in NATIVE_FILES.values()):
            if graph.is_file() and is_watched:  # Triton's own backends would run a damaged one
                check_export(folder / graph.relative_to(copy), graph.read_bytes())

    def _publish(self, copies: Path, instead_of: Path | None = None) -> None:
        """Points the live repository at each model of a numbered one, atomically, and drops those that it lacks."""
        for copy in copies.iterdir():
            (link := self._scratch / "link").symlink_to(copy)
            link.replace(self.live / copy.name)
        for name in _names(instead_of or copies) - _names(copies):
            (self.live / name).unlink(missing_ok=True)


def served_versions(folder: Path, keep: int | None = None) -> list[Path]:
    """Returns the folders of the newest `keep` versions, or else of those that the config names. The newest is last."""
    config, folders = read_config(folder), version_folders(folder)
    if keep and config.HasField("version_policy"):  # it may hold a version back on purpose
        raise InputError(f"{folder / CONFIG_FILE} has a version_policy of its own", Setting("keep_versions"))
    policy = config.version_policy
    if policy.HasField("specific"):
        return [version for version in folders if int(version.name) in policy.specific.versions]
    return folders if policy.HasField("all") else folders[-(keep or policy.latest.num_versions or 1) :]


def describe_older(versions: Versions) -> str:
    """Returns the text that follows the newest version in a message. It is empty if only that one is loaded."""
    older = list(versions.items())[1:]
    return "".join(f"; also version {number}, fingerprint {fingerprint or 'unknown'}" for number, fingerprint in older)


def _names(repository: Path) -> set[str]:
    return {model.name for model in repository.iterdir()}


def _files(folder: Path, keep: int | None) -> Iterator[Path]:
    """Yields a model's files, except hidden ones and those of versions that aren't served."""
    unused = set(version_folders(folder)) - set(served_versions(folder, keep))
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [
            one for one in folders if one[0] != "." and one != "__pycache__" and Path(parent, one) not in unused
        ]
        yield from (Path(parent, name) for name in files if name[0] != ".")


def _update_config(folder: Path, keep: int | None) -> None:
    """Writes a copy's number and version policy into its config, and describes the versions that it serves."""
    config = read_config(folder)
    bound_batches(config)  # which version 0.1 didn't export
    if keep:
        config.version_policy.latest.num_versions = keep
    config.parameters[_COPY_PARAMETER].string_value = folder.parent.name
    # A version may have been added by hand. A damaged one is reported when it is checked or loaded.
    if models := readable_models(served_versions(folder, keep)):
        describe_versions(config, models)
    write_config(config, folder)
