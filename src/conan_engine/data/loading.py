"""From a file or a folder to a Dataset."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.data import ijb
from conan_engine.data.arrays import Arrays, open_arrays, pick_rows, require_rows
from conan_engine.data.dataset import Dataset
from conan_engine.data.folders import HDF5_SUFFIXES, files_in, read_folder
from conan_engine.data.labels import NO_ROLE, Labels, complete, join_lists
from conan_engine.data.reading import Reading
from conan_engine.data.scratch import blocks_of, stacked
from conan_engine.data.table import Batch, Layout, Table
from conan_engine.data.table_files import TABLE_SUFFIXES, read_table
from conan_engine.errors import InputError
from conan_engine.files import PathLike
from conan_engine.templates import ROLES, Integers

_BATCH = 1 << 16
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def load_dataset(
    path: PathLike,
    table: PathLike | None = None,
    reading: Reading | None = None,
    *,
    need_subjects: bool = False,
    default_role: str | None = None,
    media: bool = True,
    images: bool = False,
) -> Dataset:
    """Maps the embeddings at `path`, and reads their table: by default the one inside the file, or else beside it.

    `default_role` is for a file with no roles at all. `media` and `images` say whether those columns are read, as
    they can take more memory than the others together.
    """
    path, reading = Path(path), reading or Reading()
    table = None if table is None else Path(table)
    lists = _lists(table, reading)
    if path.is_dir() or path.suffix.lower() in HDF5_SUFFIXES:
        if reading.weight_by_score:
            raise InputError(f"{path}: detector scores need a matrix with a table, not a folder or HDF5")
        dataset, source = read_folder(path, reading.key), path
        if table := table or _table_beside(path):
            lists.append((table, NO_ROLE))
    else:
        arrays = open_arrays(path)
        if {"fingerprint", "template_id", "vectors"} <= arrays.keys():
            # These are finished vectors, so what describes an extractor's files is meant for another file.
            reading = replace(reading, key="vectors", columns={}, flip=None)
        matrix = pick_rows(path, arrays, reading.key)
        require_rows(path, matrix)
        wanted = {"role": True, "subject_id": True, "media_id": media, "path": images or reading.weight_by_score}
        wanted["score"] = reading.weight_by_score and reading.scores is None
        layout = Layout(["template_id"], [name for name in wanted if wanted[name]], reading.columns, ijb.row_columns)
        layout = replace(layout, elsewhere=["role", "subject_id"] if lists else [])
        rows = _table_of_rows(path, arrays, table, layout, len(matrix))
        dataset = replace(_group(matrix, rows, need_subjects and not lists), fingerprint=_fingerprint(path, arrays))
        source = Path(rows.source)
        if reading.weight_by_score:
            dataset = replace(dataset, scores=_scores(rows, reading))
    if lists:
        dataset = join_lists(dataset, lists, reading, need_subjects)
    elif reading.only_listed:
        raise InputError("--only-listed goes with --gallery-list, --probe-list, or a folder's table")
    if reading.flip:
        dataset = replace(dataset, matrix=_unflipped(path, dataset.matrix, reading.flip))
    return complete(dataset, source, reading.role, default_role, need_subjects)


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
    return [table for suffix in TABLE_SUFFIXES if (table := Path(f"{stem}{suffix}")).exists()]


def _table_beside(path: Path) -> Path | None:
    found = _tables_beside(path)
    if len(found) > 1:
        raise InputError(f"{path}: say with --table whether its table is {' or '.join(map(str, found))}")
    return found[0] if found else None


def _table_of_rows(path: Path, arrays: Arrays, table: Path | None, layout: Layout, count: int) -> Table:
    if table is None and not Layout(layout.required, (), layout.renamed).missing(list(arrays)):
        return _table_inside(path, arrays, layout, count)
    if not (table := table or _table_beside(path)):
        fault = f"no such file; {path} needs a table with one line per row (see --table)"
        raise InputError(f"{path.with_suffix('.csv')}: {fault}")
    read = read_table(table, layout)
    if len(read) != count:
        raise InputError(f"{table}: it has {len(read):,} lines of data, but {path} has {count:,} rows")
    return read


def _table_inside(path: Path, arrays: Arrays, layout: Layout, count: int) -> Table:
    try:
        names = {column: list(arrays)[place] for column, place in layout.places(list(arrays)).items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    columns = [arrays[name]() for name in names.values()]
    for name, column in zip(names.values(), columns, strict=True):
        if column.shape != (count,):
            raise InputError(f"{path}: {name!r} has the shape {list(column.shape)}, but there are {count:,} rows")

    def batches() -> Iterator[Batch]:
        for first in range(0, count, _BATCH):
            parts = [column[first : first + _BATCH] for column in columns]
            yield range(first, first + len(parts[0])), [_as_text(part) for part in parts]

    return Table.collect(path, list(names), batches(), "index")


def _as_text(values: NDArray[Any]) -> list[str]:
    if values.dtype.kind == "S":
        return [value.decode(errors="backslashreplace") for value in values.tolist()]
    if values.dtype.kind == "f":
        return ["" if math.isnan(value) else str(value).removesuffix(".0") for value in values.tolist()]
    return ["" if value is None else str(value) for value in values.tolist()]


def _fingerprint(path: Path, arrays: Arrays) -> int | None:
    if "fingerprint" not in arrays:
        return None
    found = np.unique(arrays["fingerprint"]())
    if len(found) != 1 or not str(found[0]).isdecimal():
        raise InputError(f"{path}: its fingerprint isn't one whole number, so its vectors aren't from one checkpoint")
    return int(found[0])


def _group(matrix: NDArray[Any], table: Table, need_subjects: bool) -> Dataset:
    labels, owners = Labels.of(table, need_subjects), table.columns["template_id"].codes
    places, lengths = np.argsort(owners, kind="stable"), np.bincount(owners)
    media = _media(table) if "media_id" in table.columns else None
    images = table.columns.get("path")
    return Dataset(matrix, places, lengths, labels.template_ids, labels.roles, labels.subject_ids, media, images=images)


def _media(table: Table) -> Integers:
    """A number for each medium of each template. A row that names none is a medium of its own."""
    column = table.columns["media_id"]
    is_unnamed = (table.ids("media_id", may_be_empty=True) == "")[column.codes]
    keys = table.columns["template_id"].codes.astype(np.int64) * len(column.values) + column.codes
    return np.unique(np.where(is_unnamed, -1 - np.arange(len(table)), keys), return_inverse=True)[1]


def _scores(rows: Table, reading: Reading) -> NDArray[np.float32]:
    table = rows
    if "score" not in rows.columns:
        if not (path := reading.scores or ijb.scores_beside(Path(rows.source))):
            raise InputError(f"{rows.source}: no column is named score (see --column and --scores)")
        table = read_table(Path(path), Layout(["score"], ["path"], reading.columns, ijb.score_columns))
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


def _unflipped(path: Path, matrix: NDArray[Any], flip: str) -> NDArray[Any]:
    half, odd = divmod(matrix.shape[1], 2)
    if odd:
        raise InputError(f"{path}: its rows are {matrix.shape[1]} wide, so they aren't two halves for --flip")
    if flip == "first":
        return matrix[:, :half]
    share = 1 if flip == "sum" else 0.5
    return stacked(np.add(rows[:, :half], rows[:, half:], dtype=np.float32) * share for rows in blocks_of(matrix))
