"""From a file or a folder to a Dataset."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES, Integers
from conan_engine.data import ijb
from conan_engine.data.arrays import Arrays, open_arrays, pick_rows, require_rows
from conan_engine.data.dataset import NO_ROLE, Dataset
from conan_engine.data.embedding_tables import read_embedding_table
from conan_engine.data.file_array import Stored
from conan_engine.data.flips import unflipped
from conan_engine.data.folders import HDF5_SUFFIXES, files_in, read_folder
from conan_engine.data.labels import Labels, complete, join_lists
from conan_engine.data.reading import ROW_COLUMNS, Reading
from conan_engine.data.sheets import arrays_sheet
from conan_engine.data.table import Layout, Table, plain_name
from conan_engine.data.table_files import SHEET_SUFFIXES, TABLE_SUFFIXES, collect, naming, read_table
from conan_engine.errors import InputError
from conan_engine.files import PathLike

_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def load_dataset(
    path: PathLike,
    table: PathLike | None = None,
    reading: Reading | None = None,
    *,
    need_subjects: bool = False,
    need_roles: bool = True,
    default_role: str | None = None,
    media: bool = True,
    images: bool = False,
) -> Dataset:
    """Opens the embeddings at `path`, and reads their table: by default the one inside the file, or else beside it.

    A file with no roles at all gets `default_role`, or with `need_roles=False` stays without. `media` and `images` say
    whether those columns are read, as they can take more memory than the others together.
    """
    path, reading = Path(path), reading or Reading()
    table = None if table is None else Path(table)
    lists = _lists(table, reading)
    if path.is_dir() or path.suffix.lower() in HDF5_SUFFIXES:
        if table := table or _table_beside(path):
            lists.append((table, NO_ROLE))
        dataset, source = _folder(path, reading, has_tables=bool(lists)), path
    else:
        arrays = {} if path.suffix.lower() in SHEET_SUFFIXES else open_arrays(path)
        if {"fingerprint", "template_id", "vectors"} <= arrays.keys():
            # These are finished vectors, so what describes an extractor's files is meant for another file.
            reading = replace(reading, key="vectors", columns={}, flip=None)
        wanted = {"role": True, "subject_id": True, "media_id": media, "path": images or reading.weight_by_score}
        wanted["score"] = reading.weight_by_score and reading.scores is None
        layout = Layout(["template_id"], [name for name in wanted if wanted[name]], reading.columns, ijb.row_columns)
        layout = replace(layout, elsewhere=["role", "subject_id"] if lists else [])
        matrix, inside = _matrix(path, arrays, reading.key, layout, has_table=bool(table))
        rows = _separate_table(path, table, layout, len(matrix)) if inside is None else inside
        dataset = replace(_group(matrix, rows, need_subjects and not lists), fingerprint=_fingerprint(path, arrays))
        source = Path(rows.source)
        if reading.weight_by_score:
            dataset = replace(dataset, scores=_scores(rows, reading))
    if lists:
        dataset = join_lists(dataset, lists, reading, need_subjects)
    elif reading.only_listed:
        raise InputError("--only-listed goes with --gallery-list, --probe-list, or a folder's table")
    if reading.flip:
        dataset = unflipped(path, dataset, reading.flip)
    return complete(dataset, source, reading.role, default_role, need_roles, need_subjects)


def input_files(path: Path, table: Path | None, reading: Reading) -> list[Path]:
    """Every file that loading may read."""
    tables = [table] if table else _tables_beside(path)
    scores = reading.scores or (table and ijb.scores_beside(table))
    return [
        *files_in(path),
        *tables,
        *(file for file, _ in _lists(table, reading)),
        *([Path(scores)] if scores else []),
    ]


def _lists(table: Path | None, reading: Reading) -> list[tuple[Path, int]]:
    given = {"probe": reading.probe_lists, "gallery": reading.gallery_lists}
    lists = [(Path(path), ROLES.index(role)) for role, paths in given.items() for path in paths]
    return lists or (ijb.lists_beside(table) if table else [])


def _tables_beside(path: Path) -> list[Path]:
    stem = path.resolve() if path.is_dir() else path.with_suffix("")
    return [table for suffix in TABLE_SUFFIXES if (table := Path(f"{stem}{suffix}")).exists() and table != path]


def _table_beside(path: Path) -> Path | None:
    found = _tables_beside(path)
    if len(found) > 1:
        raise InputError(f"{path}: say with --table whether its table is {' or '.join(map(str, found))}")
    return found[0] if found else None


def _folder(path: Path, reading: Reading, has_tables: bool) -> Dataset:
    """Where a folder has tables, `reading.columns` describes those. Otherwise it can only regroup the folder."""
    if reading.weight_by_score:
        raise InputError(f"{path}: detector scores need a matrix with a table, not a folder or HDF5")
    renamed = {name: own for name, own in reading.columns.items() if plain_name(own) != plain_name(name)}
    by_subject = not has_tables and plain_name(renamed.get("template_id", "")) == plain_name("subject_id")
    by_folder = not has_tables and plain_name(renamed.get("subject_id", "")) == "folder"
    if has_tables:
        used, takes = {"template_id", "subject_id", "role"}, "its table gives only roles and subjects"
    else:
        used = {name for name, is_used in (("template_id", by_subject), ("subject_id", by_folder)) if is_used}
        takes = "it takes only template_id=subject_id and subject_id=folder"
    if not reading.for_two_files and (unused := [name for name in renamed if name in ROW_COLUMNS and name not in used]):
        raise InputError(f"{path}: --column {unused[0]}={renamed[unused[0]]} doesn't apply to a folder: {takes}")
    return read_folder(path, reading.key, by_folder or by_subject, by_subject)


def _matrix(
    path: Path, arrays: Arrays, key: str | None, layout: Layout, has_table: bool
) -> tuple[Stored, Table | None]:
    """The embeddings, and the columns of `layout` if the same file holds those and no other table was given."""
    if path.suffix.lower() in SHEET_SUFFIXES:
        return read_embedding_table(path, key, Layout(()) if has_table else layout)
    require_rows(path, matrix := pick_rows(path, arrays, key))
    if has_table or not layout.has_required(list(arrays)):
        return matrix, None
    with naming(path):
        return matrix, collect(path, arrays_sheet(arrays, len(matrix)), layout)


def _separate_table(path: Path, table: Path | None, layout: Layout, count: int) -> Table:
    if not (table := table or _table_beside(path)):
        needs = "needs a table with one line per row (see --table)"
        if path.suffix.lower() in SHEET_SUFFIXES:
            raise InputError(
                f"{path}: no column is named {layout.own_name('template_id')} (see --column), so it {needs}"
            )
        raise InputError(f"{path.with_suffix('.csv')}: no such file; {path} {needs}")
    read = read_table(table, layout, aligned=True)
    if len(read) != count:
        raise InputError(f"{table}: it has {len(read):,} lines of data, but {path} has {count:,} rows")
    return read


def _fingerprint(path: Path, arrays: Arrays) -> int | None:
    if "fingerprint" not in arrays:
        return None
    found = np.unique(np.asarray(arrays["fingerprint"]()))
    if len(found) != 1 or not str(found[0]).isdecimal():
        raise InputError(f"{path}: its fingerprint isn't one whole number, so its vectors aren't from one checkpoint")
    return int(found[0])


def _group(matrix: Stored, table: Table, need_subjects: bool) -> Dataset:
    labels, owners = Labels.of(table, need_subjects), table.columns["template_id"].codes
    places, lengths = np.argsort(owners, kind="stable"), np.bincount(owners)
    media = _media(table) if "media_id" in table.columns else None
    images = table.columns.get("path")
    return Dataset(matrix, places, lengths, labels.template_ids, labels.roles, labels.subject_ids, media, images=images)


def _media(table: Table) -> Integers:
    """A number for each medium of each template. A row that names none is a medium of its own."""
    column = table.columns["media_id"]
    is_unnamed = np.array([not name for name in table.ids("media_id", may_be_empty=True)])[column.codes]
    keys = table.columns["template_id"].codes.astype(np.int64) * len(column.values) + column.codes
    return np.unique(np.where(is_unnamed, -1 - np.arange(len(table)), keys), return_inverse=True)[1]


def _scores(rows: Table, reading: Reading) -> NDArray[np.float32]:
    table = rows
    if "score" not in rows.columns:
        if not (path := reading.scores or ijb.scores_beside(Path(rows.source))):
            raise InputError(f"{rows.source}: no column is named score (see --column and --scores)")
        table = read_table(Path(path), Layout(["score"], ["path"], reading.columns, ijb.score_columns), aligned=True)
        if len(table) != len(rows):
            raise InputError(f"{path}: it has {len(table):,} lines of data, but {rows.source} has {len(rows):,}")
        if "path" in table.columns and "path" in rows.columns:
            ours, theirs = rows.columns["path"], table.columns["path"]
            if (row := next((row for row in range(len(rows)) if ours[row] != theirs[row]), None)) is not None:
                table.refuse(row, f"it is of {theirs[row]!r}, but that row of {rows.source} is of {ours[row]!r}")
    return table.decode("score", _score, "must be a number of 0 or more, written as 0.95 is", np.float32)


def _score(cell: str) -> float:
    if not _THOUSANDS.fullmatch(cell):
        cell = cell.replace(",", ".")
    if not 0 <= (score := float(cell)) <= np.finfo(np.float32).max.item():
        raise ValueError(cell)
    return score
