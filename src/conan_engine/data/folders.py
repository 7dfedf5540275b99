"""Data in many arrays: a folder with one per template, or the HDF5 files of the paper's authors."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from conan_engine.arguments import ROLES
from conan_engine.data.arrays import ARRAY_FORMATS, open_arrays, pick_rows, require_rows
from conan_engine.data.dataset import NO_ROLE, Dataset
from conan_engine.data.ids import canonical, id_array, spelled_alike
from conan_engine.data.scratch import blocks_of, stacked
from conan_engine.errors import InputError, needs_extra

HDF5_SUFFIXES = (".hdf5", ".h5")

_ROLE_FOLDERS = {"probe": 0, "probes": 0, "gallery": 1, "galleries": 1}
_HDF5_NAME = re.compile(r"([^/]+)/(?:probe_[^/]+|(gallery)/(?:images|video)/[^/]+)")


@dataclass(frozen=True)
class _Piece:
    source: str
    template_id: str
    subject_id: str
    role: int
    rows: Any


def files_in(path: Path) -> list[Path]:
    """The array and HDF5 files under a folder, hidden ones apart, with 2 before 10. A file gives itself."""
    if not path.is_dir():
        return [path]
    found = []
    for folder, inner, names in os.walk(path, onerror=_raise, followlinks=True):
        if any(map(Path(folder).samefile, Path(folder).parents[: len(Path(folder).relative_to(path).parts)])):
            raise InputError(f"{folder}: it links to a folder above it")
        inner[:] = [name for name in inner if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted((file for file in found if file.suffix.lower() in (*ARRAY_FORMATS, *HDF5_SUFFIXES)), key=_in_order)


def read_folder(path: Path, key: str | None, subject_folders: bool, by_subject: bool) -> Dataset:
    """`subject_folders` takes a file's folder for its subject, also where no folder names a role.

    With `by_subject`, each subject has one template in each role, whose media are its arrays.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file")
    files = files_in(path)
    kinds = {file.suffix.lower() in HDF5_SUFFIXES for file in files}
    if len(kinds) != 1:
        raise InputError(f"{path}: a folder must hold either one array file per template, or HDF5 files")
    if kinds.pop():
        dataset = _gather(path, (piece for file in files for piece in _hdf5_pieces(file)), has_media=True)
    else:
        dataset = _gather(path, (_file_piece(path, file, key, subject_folders) for file in files), has_media=False)
    return _by_subject(path, dataset) if by_subject else dataset


def _by_subject(path: Path, files: Dataset) -> Dataset:
    """A template's id is its subject's. Where the folder has both roles, the role comes before it: `gallery/ada`."""
    assert files.subject_ids is not None
    if not files.has_subjects:
        name = str(files.template_ids[np.argmax(files.subject_ids == "")])
        raise InputError(f"{path}: {name!r} isn't in one folder that is named after its subject")
    prefixes = {code: f"{role}/" for code, role in enumerate(ROLES)} if len(set(files.roles)) > 1 else {}
    subjects, roles = files.subject_ids.tolist(), files.roles.tolist()
    index: dict[str, int] = {}
    ids = [prefixes.get(role, "") + subject for subject, role in zip(subjects, roles, strict=True)]
    templates = np.array([index.setdefault(name, len(index)) for name in ids])
    firsts, owners = np.unique(templates, return_index=True)[1], templates[files.template_of_row]
    return replace(
        files.select(firsts),
        row_indices=np.argsort(owners, kind="stable"),
        lengths=np.bincount(owners, minlength=len(index)),
        template_ids=id_array(list(index)),
        media=files.template_of_row if files.media is None else files.media,
    )


def _raise(error: OSError) -> None:
    raise error


def _in_order(name: object) -> list[Any]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(name)))]


def _file_piece(root: Path, file: Path, key: str | None, subject_folders: bool) -> _Piece:
    """`gallery/ada/1.npy` and `ada/gallery/1.npy` give a role and a subject; `gallery/1.npy` gives a role.

    `ada/1.npy` gives a subject only with `subject_folders`, as the folder could as well be a camera's or a day's.
    """
    name = file.relative_to(root).with_suffix("")
    roles = [_ROLE_FOLDERS[part.casefold()] for part in name.parts[:-1] if part.casefold() in _ROLE_FOLDERS]
    others = [part for part in name.parts[:-1] if part.casefold() not in _ROLE_FOLDERS]
    subject = others[0] if len(others) == 1 and (len(roles) == 1 or subject_folders) else ""
    if "fingerprint" in (arrays := open_arrays(file)):
        raise InputError(f"{file}: it holds finished vectors, not a template: move it out of the folder")
    rows = pick_rows(file, arrays, key)
    return _Piece(str(file), name.as_posix(), subject, roles[0] if len(roles) == 1 else NO_ROLE, rows)


def _hdf5_pieces(path: Path) -> Iterator[_Piece]:
    with needs_extra("data"):
        import h5py

    if not h5py.is_hdf5(path):
        raise InputError(f"{path}: not an HDF5 file")
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise InputError(f"{path}: {error}") from None
    with file:
        names: list[str] = []
        file.visit_links(names.append)
        for name in sorted(names, key=_in_order):
            if not isinstance(file.get(name, getlink=True), h5py.HardLink):
                raise InputError(f"{path}: {name!r} is a link, and links aren't followed")
            if not isinstance(rows := file[name], h5py.Dataset):
                continue
            if not (parts := _HDF5_NAME.fullmatch(name)):
                expected = "<subject>/probe_<i>, <subject>/gallery/images/<i> or <subject>/gallery/video/<i>"
                raise InputError(f"{path}: {name!r} isn't named {expected}")
            subject, gallery = parts.groups()
            template_id = f"{subject}/gallery" if gallery else name
            yield _Piece(f"{path}: {name!r}", template_id, subject, ROLES.index(gallery or "probe"), rows)


def _gather(path: Path, pieces: Iterable[_Piece], has_media: bool) -> Dataset:
    """Copies the pieces into one matrix. Where they are media, a template may be several in a row from one file."""
    templates: dict[str, tuple[str, str, str, int]] = {}
    owners, sizes = [], []

    def blocks() -> Iterator[Any]:
        first, last = None, None
        for piece in pieces:
            file = piece.rows.file.filename if has_media else piece.source
            if (name := canonical(piece.template_id)) in templates and last != (file, name):
                raise InputError(f"template {piece.template_id!r} is in {templates[name][0]} and in {file}")
            templates[name], last = (file, piece.template_id, piece.subject_id, piece.role), (file, name)
            owners.append(len(templates) - 1)
            if piece.rows.shape is None or 0 in piece.rows.shape:
                sizes.append(0)
                continue
            rows = piece.rows[:][None] if len(piece.rows.shape) == 1 else piece.rows
            require_rows(piece.source, rows)
            first = first or (piece.source, rows.shape[1])
            if rows.shape[1] != first[1]:
                raise InputError(f"{piece.source}: its rows are {rows.shape[1]} wide, but {first[1]} in {first[0]}")
            sizes.append(rows.shape[0])
            yield from blocks_of(rows)

    matrix = stacked(blocks())
    if not len(matrix):
        raise InputError(f"{path}: it holds no rows")
    _, ids, subjects, roles = zip(*templates.values(), strict=True)
    lengths = np.bincount(owners, sizes).astype(np.int64)
    media = np.repeat(np.arange(len(sizes)), sizes) if has_media else None
    labels = id_array(ids), np.array(roles, np.int32), spelled_alike(subjects)
    return Dataset(matrix, np.arange(len(matrix)), lengths, *labels, media)
