"""Turns a file or a folder into a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES
from conan_engine.data import labels
from conan_engine.data.arrays import Arrays, Matrix
from conan_engine.data.dataset import NO_ROLE, Dataset
from conan_engine.data.embedding_tables import read_embedding_table
from conan_engine.data.extractor import with_extractor_hash
from conan_engine.data.folders import HDF5_SUFFIXES, files_in, read_folder
from conan_engine.data.formats import TABLE_FORMATS
from conan_engine.data.scratch import blocks_of, stacked
from conan_engine.data.table import HASH_ONLY, ColumnSpec, Table, plain_name
from conan_engine.data.table_files import (
    naming,
    open_arrays,
    pick_matrix,
    read_table,
    require_matrix,
    table_of_arrays,
    tables_beside,
)
from conan_engine.errors import InputError, MissingSubjectError, Setting
from conan_engine.files import PathLike
from conan_engine.tails import NonMatedTails

_ROW_COLUMNS = ("template_id", "subject_id", "role", "media_id", "score", "path")
_COLUMNS = (*_ROW_COLUMNS, "template_1", "template_2", "label")
_FLIPS = ("sum", "mean", "first")
_STRONG_CORRELATION = 0.5


@dataclass(frozen=True)
class Reading:
    """Settings that say how to read a data file."""

    key: str | None = None  # the embeddings' name, in a file of several arrays or columns
    columns: Mapping[str, str] = field(default_factory=dict)  # from a standard column name to the file's own
    role: str | None = None  # for templates that have none
    gallery_lists: Sequence[PathLike] = ()  # tables of template_id and subject_id, as IJB's 1:N lists are
    probe_lists: Sequence[PathLike] = ()
    only_listed: bool = False  # leave out the templates that no list names
    flip: str | None = None  # how to combine a row that holds a face's embedding and then its mirror image's
    weight_by_score: bool = False  # read the detector's scores
    scores: PathLike | None = None  # the table that has them, if it is another one
    for_two_files: bool = False  # `columns` also describes a second file, so a folder may have no use for it

    def __post_init__(self) -> None:
        for what, given, known in (("role", self.role, ROLES), ("flip", self.flip, _FLIPS)):
            if given not in (None, *known):
                raise InputError(f"{what} must be {' or '.join(known)}, not {given!r}")
        if unknown := [name for name in self.columns if name not in _COLUMNS]:
            raise InputError(f"no column {unknown[0]!r} is ever read: choose from {', '.join(_COLUMNS)}")


def load_dataset(
    path: PathLike,
    table: PathLike | None = None,
    reading: Reading | None = None,
    *,
    need_subjects: bool = False,
    need_roles: bool = True,
    default_role: str | None = None,
    subjects: bool = True,
    media: bool = True,
    images: bool = False,
) -> Dataset:
    """Opens the embeddings at `path`, and reads their table: by default the one inside the file, or else beside it.

    A file with no roles at all gets `default_role`, or with `need_roles=False` stays without. `media` and `images` say
    whether those columns are read, as they can take more memory than the others together. `subjects=False` ignores
    a table's subject ids, even those that contradict each other.
    """
    source = path = Path(path)
    table = None if table is None else Path(table)
    reading = reading or Reading()
    if not path.exists():
        raise InputError(f"{path}: no such file")
    lists = _lists(table, reading)
    tables: list[Table] = []
    ignored = [] if subjects else ["subject_id"]
    if path.is_dir() or path.suffix.lower() in HDF5_SUFFIXES:
        if table := table or _table_beside(path):
            lists.append((table, NO_ROLE))
        dataset = _load_folder(path, reading, has_lists=bool(lists))
    else:
        arrays = {} if path.suffix.lower() in TABLE_FORMATS else open_arrays(path)
        if {"fingerprint", "template_id", "vectors"} <= arrays.keys():
            # These are aggregated vectors, so the settings for raw embeddings don't apply.
            reading = replace(reading, key="vectors", columns={}, flip=None)
        wanted = {
            "role": True,
            "subject_id": True,
            "extractor_hash": True,
            "media_id": media,
            "path": images or reading.weight_by_score,
            "score": reading.weight_by_score and reading.scores is None,
        }
        optional = [name for name in wanted if wanted[name]]
        elsewhere = ["role", "subject_id"] if lists else []
        spec = ColumnSpec(["template_id"], optional, reading.columns, labels.ijb_row_columns, elsewhere)
        matrix, tables = _matrix_and_tables(path, arrays, reading.key, spec, table)
        rows = tables[-1].without(ignored)
        source = Path(rows.source)
        dataset = labels.group_rows(matrix, rows, need_subjects and not lists)
        scores = labels.read_scores(rows, reading.scores, reading.columns) if reading.weight_by_score else None
        dataset = replace(
            dataset, scores=scores, fingerprint=_fingerprint(path, arrays), non_mated_tails=_tails(path, arrays)
        )
    if lists:
        listed = [(labels.read_list(file, role, reading.columns).without(ignored), role) for file, role in lists]
        dataset = labels.join_lists(dataset, listed, need_subjects, reading.only_listed)
        tables += [one for one, _ in listed]
    elif reading.only_listed:
        fault = "keeping only the listed templates needs a list, or a folder's table"
        raise InputError(fault, Setting("Reading.gallery_lists"), Setting("Reading.probe_lists"))
    dataset = with_extractor_hash(dataset, tables)
    if reading.flip:
        dataset = _combine_flips(path, dataset, reading.flip)
    if not np.any(dataset.subject_ids != ""):
        dataset = replace(dataset, subject_ids=None)
    with naming(source):
        dataset = replace(dataset, roles=_filled_roles(dataset, reading.role, default_role, need_roles))
        if need_subjects and dataset.subject_ids is None and source.is_dir():
            fault = "its templates have no subjects: add a table, or take each subject from its folder's name"
            raise MissingSubjectError(fault, Setting("Reading.columns", {"subject_id": "folder"}))
        if need_subjects:
            dataset.require_subjects()
    return dataset


def input_files(path: Path, table: Path | None, reading: Reading) -> list[Path]:
    """Returns every file that `load_dataset` may read."""
    tables = [table] if table else tables_beside(path)
    files = files_in(path) + tables + [file for file, _ in _lists(table, reading)]
    scores = reading.scores or (table and labels.ijb_scores(table))
    return [*files, Path(scores)] if scores else files


def _lists(table: Path | None, reading: Reading) -> labels.Lists:
    by_role = reading.probe_lists, reading.gallery_lists
    lists = [(Path(path), role) for role, paths in enumerate(by_role) for path in paths]
    return lists or (labels.ijb_lists(table) if table else [])


def _table_beside(path: Path) -> Path | None:
    found = tables_beside(path)
    if len(found) > 1:
        raise InputError(f"{path}: say whether its table is {' or '.join(map(str, found))}", Setting("table"))
    return found[0] if found else None


def _load_folder(path: Path, reading: Reading, has_lists: bool) -> Dataset:
    """Reads a folder. `reading.columns` describes its lists if it has any, and otherwise can only regroup its files."""
    if reading.weight_by_score:
        raise InputError(f"{path}: detector scores need a matrix with a table, not a folder or HDF5")
    renamed = {name: own for name, own in reading.columns.items() if plain_name(own) != plain_name(name)}
    by_subject = not has_lists and plain_name(renamed.get("template_id", "")) == plain_name("subject_id")
    by_folder = not has_lists and plain_name(renamed.get("subject_id", "")) == "folder"
    is_used = {"template_id": has_lists or by_subject, "subject_id": has_lists or by_folder, "role": has_lists}
    for name, own in renamed.items():
        if name in _ROW_COLUMNS and not is_used.get(name) and not reading.for_two_files:
            takes = "roles and subjects from its table" if has_lists else "template_id=subject_id and subject_id=folder"
            fault = f"{name}={own} doesn't apply to a folder, which takes only {takes}"
            raise InputError(f"{path}: {fault}", Setting("Reading.columns"))
    return read_folder(path, reading.key, by_folder or by_subject, by_subject)


def _matrix_and_tables(
    path: Path, arrays: Arrays, key: str | None, spec: ColumnSpec, table: Path | None
) -> tuple[Matrix, list[Table]]:
    """Returns the embeddings, and their tables: the file's own columns, and then any separate table.

    The last has the columns of `spec`, from `table`, or else from the file, or else from beside it.
    """
    matrix: Matrix
    if is_table := path.suffix.lower() in TABLE_FORMATS:
        matrix, inside = read_embedding_table(path, key, HASH_ONLY if table else spec)
    else:
        matrix = require_matrix(path, pick_matrix(path, arrays, key))
        has_ids = not table and spec.matches(list(arrays))["template_id"]
        inside = table_of_arrays(path, arrays, spec if has_ids else HASH_ONLY, len(matrix))
    if "template_id" in inside.columns:
        return matrix, [inside]
    if not (table := table or _table_beside(path)):
        needs = "needs a table with one line per row"
        if is_table:
            fault = f"no column is named {spec.own_name('template_id')}, so it {needs}"
            raise InputError(f"{path}: {fault}", Setting("Reading.columns"), Setting("table"))
        raise InputError(f"{path.with_suffix('.csv')}: no such file; {path} {needs}", Setting("table"))
    return matrix, [inside, read_table(table, spec, aligned_with=(path, len(matrix)))]


def _fingerprint(path: Path, arrays: Arrays) -> int | None:
    if "fingerprint" not in arrays:
        return None
    with naming(path):
        found = np.unique(np.asarray(arrays["fingerprint"]()))
        if len(found) != 1 or not str(found[0]).isdecimal():
            raise InputError("its fingerprint isn't one whole number, so its vectors aren't from one checkpoint")
    return int(found[0])


def _tails(path: Path, arrays: Arrays) -> NonMatedTails | None:
    try:
        return NonMatedTails.parse(np.asarray(arrays["non_mated_tails"]())) if "non_mated_tails" in arrays else None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _filled_roles(dataset: Dataset, role: str | None, default_role: str | None, need_roles: bool) -> NDArray[np.int32]:
    """Returns the roles, with `role` for templates that have none, or `default_role` if none has any."""
    has_none = dataset.roles == NO_ROLE
    if role and not has_none.any() and (dataset.roles != ROLES.index(role)).any():
        raise InputError(
            "a given role is only for templates that have none, but these have their own", Setting("Reading.role")
        )
    if given := role or (default_role if has_none.all() else None):
        return np.where(has_none, np.int32(ROLES.index(given)), dataset.roles)
    if has_none.any() and (need_roles or not has_none.all()):
        fault = f"template {dataset.first_id(has_none)!r} has no role"
        if has_none.all():
            raise InputError(
                f"{fault}: add a role column, or give all one role", Setting("Reading.columns"), Setting("Reading.role")
            )
        raise InputError(
            f"{fault}: list it, give it one, or leave it out", Setting("Reading.role"), Setting("Reading.only_listed")
        )
    return dataset.roles


def _combine_flips(path: Path, dataset: Dataset, flip: str) -> Dataset:
    """Halves rows that hold a face's embedding and then its mirror image's, as insightface's IJB script saves them."""
    half, odd = divmod(dataset.dim, 2)
    if odd or not _halves_are_alike(dataset.sample_rows()):
        fault = f"its rows are {dataset.dim} wide" if odd else "the two halves of its rows aren't alike"
        raise InputError(f"{path}: {fault}, so they aren't a face and its mirror image", Setting("Reading.flip"))

    def combined(rows: NDArray[Any]) -> Any:
        if flip == "first":
            return rows[:, :half]
        total = np.add(rows[:, :half], rows[:, half:], dtype=np.float32)
        return total if flip == "sum" else total / 2

    return replace(dataset, matrix=stacked(map(combined, blocks_of(dataset.matrix))))


def _halves_are_alike(rows: NDArray[np.float64]) -> bool:
    """Returns whether columns correlate positively with their counterparts in the other half, or it can't be told.

    In plain rows, such correlations are as often negative as positive, however strong they are.
    """
    if len(rows) < 3:
        return True
    left, right = np.split(rows - rows.mean(0), 2, axis=1)
    spreads = np.linalg.norm(left, axis=0) * np.linalg.norm(right, axis=0)
    if not spreads.any():
        return True
    correlations = (left * right).sum(0)[spreads > 0] / spreads[spreads > 0]
    standard_error = correlations.std() / len(correlations) ** 0.5
    return bool(correlations.mean() > min(3 * standard_error, _STRONG_CORRELATION))
