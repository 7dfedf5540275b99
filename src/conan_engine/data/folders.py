"""Reads data that is spread over many arrays: a folder with one per template, or the HDF5 files of CoNAN's authors."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conan_engine.arguments import ROLES
from conan_engine.data.arrays import Arrays, Matrix
from conan_engine.data.dataset import NO_ROLE, Dataset
from conan_engine.data.formats import ARRAY_FORMATS
from conan_engine.data.ids import ESCAPED_COLUMN, canonical, first_spellings, id_array
from conan_engine.data.scratch import blocks_of, stacked
from conan_engine.data.table import Column, ColumnSpec, Table
from conan_engine.data.table_files import (
    open_arrays,
    pick_matrix,
    read_table,
    require_matrix,
    table_of_arrays,
    tables_beside,
)
from conan_engine.errors import InputError, needs_extra

HDF5_SUFFIXES = (".hdf5", ".h5")

_SYSTEM_FOLDERS = {
    *["@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot", "lost+found"],
    *["__macosx", "network trash folder", "$recycle.bin", "system volume information"],
}
_ROLE_FOLDERS = {"probe": 0, "probes": 0, "gallery": 1, "galleries": 1}
_HDF5_NAME = re.compile(r"([^/]+)/(?:probe_[^/]+|(gallery)/(?:images|video)/[^/]+)")


class _Entry(NamedTuple):
    """One array: a template, or one of its media."""

    file: Path
    source: str  # what messages call it
    template_id: str
    subject_id: str
    role: int
    rows: Any


def is_users_folder(name: str) -> bool:
    """Returns whether a folder's name is neither hidden nor one that a system adds."""
    return name[0] != "." and name.lower() not in _SYSTEM_FOLDERS


def names_under(root: Path) -> list[str]:
    """Returns the relative paths of a folder's files, at any depth.

    It skips hidden names, the folders that NAS boxes, archivers and Windows add, and links that would make a loop.
    """
    names = []
    for top, folders, files in os.walk(root, onerror=_raise, followlinks=True):
        here = Path(top).relative_to(root)
        walked = [(root / parent).resolve() for parent in (here, *here.parents)]
        above = {folder for path in walked for folder in (path, *path.parents)}
        folders[:] = [name for name in filter(is_users_folder, folders) if Path(top, name).resolve() not in above]
        names += [(here / name).as_posix() for name in files if name[0] != "."]
    return names


def files_in(path: Path, suffixes: Collection[str] = (*ARRAY_FORMATS, *HDF5_SUFFIXES)) -> list[Path]:
    """Returns the files of these kinds under a folder, in natural order. A file gives itself."""
    if not path.is_dir():
        return [path]
    return sorted(
        (file for file in map(path.joinpath, names_under(path)) if file.suffix.lower() in suffixes), key=_natural
    )


def read_folder(path: Path, key: str | None, subject_folders: bool, by_subject: bool) -> Dataset:
    """Reads a folder or an HDF5 file into one matrix.

    `subject_folders` takes a file's folder for its subject, even if no folder names a role. `by_subject` makes one
    template of each subject's arrays in each role, named `ada` or, if there are both roles, `gallery/ada`.
    """
    files = files_in(path)
    is_hdf5 = [file.suffix.lower() in HDF5_SUFFIXES for file in files]
    if len(set(is_hdf5)) != 1:
        raise InputError(f"{path}: a folder must hold either one array file per template, or HDF5 files")
    entries: Iterable[_Entry] = (_file_entry(path, file, key, subject_folders) for file in files)
    if is_hdf5[0]:
        entries = chain.from_iterable(map(_hdf5_entries, files))
    found: list[tuple[str, str, int, int]] = []
    matrix = stacked(_blocks(entries, found))
    if not len(matrix):
        raise InputError(f"{path}: it holds no rows")

    names, subject_names, roles, sizes = zip(*found, strict=True)
    ids, subjects = first_spellings(names), first_spellings(subject_names)
    if by_subject:
        if "" in subjects:
            raise InputError(f"{path}: {ids[subjects.index('')]!r} isn't in one folder that is named after its subject")
        prefixes = {code: f"{role}/" for code, role in enumerate(ROLES)} if len(set(roles)) > 1 else {}
        ids = [prefixes.get(role, "") + subject for subject, role in zip(subjects, roles, strict=True)]
    templates = Column.of(ids)
    firsts, entry_of_row = templates.first_rows(), np.repeat(np.arange(len(sizes)), sizes)
    labels = id_array(templates.values), np.array(roles, np.int32)[firsts], id_array(subjects)[firsts]
    media = entry_of_row if is_hdf5[0] or by_subject else None
    return Dataset.grouped(matrix, templates.codes[entry_of_row], *labels, media=media)


def _blocks(entries: Iterable[_Entry], found: list[tuple[str, str, int, int]]) -> Iterator[Any]:
    """Yields the entries' rows, and appends each one's template id, subject id, role and length to `found`."""
    file_of: dict[str, Path] = {}
    first = None
    for file, source, template_id, subject_id, role, rows in entries:
        if (other := file_of.setdefault(canonical(template_id), file)) != file:
            raise InputError(f"template {template_id!r} is in {other} and in {file}")
        is_empty = rows.shape is None or 0 in rows.shape
        if not is_empty:
            rows = require_matrix(source, rows[:][None] if rows.ndim == 1 else rows)
            first = first or (source, rows.shape[1])
            if rows.shape[1] != first[1]:
                raise InputError(f"{source}: its rows are {rows.shape[1]} wide, but {first[1]} in {first[0]}")
            yield from blocks_of(rows)
        found.append((template_id, subject_id, role, 0 if is_empty else len(rows)))


def _file_entry(root: Path, file: Path, key: str | None, subject_folders: bool) -> _Entry:
    """Reads one file, and takes its role and subject from a path such as `gallery/ada/1.npy` or `ada/gallery/1.npy`.

    `ada/1.npy` gives a subject only with `subject_folders`, as the folder could as well be a camera's or a day's.
    """
    name = file.relative_to(root).with_suffix("")
    roles = [_ROLE_FOLDERS[part.casefold()] for part in name.parts[:-1] if part.casefold() in _ROLE_FOLDERS]
    others = [part for part in name.parts[:-1] if part.casefold() not in _ROLE_FOLDERS]
    subject = others[0] if len(others) == 1 and (len(roles) == 1 or subject_folders) else ""
    arrays = open_arrays(file)
    if "fingerprint" in arrays:
        raise InputError(f"{file}: it holds finished vectors, not a template: move it out of the folder")
    rows = pick_matrix(file, arrays, key)
    for labels, table in _id_tables(file, arrays, rows):
        if len(set(table.columns["template_id"].values) - {""}) > 1 or ESCAPED_COLUMN in table.columns:
            fault = f"with the template ids in {labels.name} it is a data file of its own, not one template"
            raise InputError(f"{file}: {fault}: give it in place of the folder, or move it out of the folder")
    role = roles[0] if len(roles) == 1 else NO_ROLE
    return _Entry(file, str(file), name.as_posix(), subject, role, rows)


def _id_tables(file: Path, arrays: Arrays, rows: Matrix) -> Iterator[tuple[Path, Table]]:
    """Yields each table that has template ids, with its path: the file's other arrays, and the tables beside it.

    One without them, such as a table of a track's boxes, is passed over.
    """
    spec = ColumnSpec(["template_id"])
    if len(arrays) > 1 and rows.ndim == 2:
        with suppress(InputError):
            yield file, table_of_arrays(file, arrays, spec, len(rows))
    for path in tables_beside(file):
        with suppress(InputError):
            yield path, read_table(path, spec)


def _hdf5_entries(path: Path) -> Iterator[_Entry]:
    with needs_extra("data"):
        import h5py

    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise InputError(f"{path}: not an HDF5 file that can be read: {error}") from None
    with file:
        names: list[str] = []
        file.visit_links(names.append)
        for name in sorted(names, key=_natural):
            if not isinstance(file.get(name, getlink=True), h5py.HardLink):
                raise InputError(f"{path}: {name!r} is a link, and links aren't followed")
            if not isinstance(rows := file[name], h5py.Dataset):
                continue
            if not (parts := _HDF5_NAME.fullmatch(name)):
                expected = "<subject>/probe_<i>, <subject>/gallery/images/<i> or <subject>/gallery/video/<i>"
                raise InputError(f"{path}: {name!r} isn't named {expected}")
            subject, gallery = parts.groups()
            template_id = f"{subject}/gallery" if gallery else name
            yield _Entry(path, f"{path}: {name!r}", template_id, subject, ROLES.index(gallery or "probe"), rows)


def _natural(name: object) -> list[Any]:
    """Returns a sort key by which 2 comes before 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def _raise(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}")
