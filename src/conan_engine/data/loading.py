"""From `X.npy` and `X.csv` to a Dataset."""

from __future__ import annotations

from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.data.dataset import Dataset
from conan_engine.data.table import Column, Table, read_table
from conan_engine.errors import InputError
from conan_engine.files import PathLike
from conan_engine.templates import ROLES, Integers

_ROLE_CODES = {spelling: code for code, role in enumerate(ROLES) for spelling in (role, str(code))}


def load_dataset(path: PathLike, table: PathLike | None = None, *, need_subjects: bool = False) -> Dataset:
    """Maps the matrix at `path`, and reads its table: by default the `.csv` file of the same name."""
    matrix = _map_matrix(Path(path))
    table_path = Path(path).with_suffix(".csv") if table is None else Path(table)
    if not table_path.exists():
        raise InputError(f"{table_path}: no such file; {path} needs a table with one line per row (see --table)")
    required = ["template_id", "role", *(["subject_id"] if need_subjects else [])]
    try:
        read = read_table(table_path, required, optional=[] if need_subjects else ["subject_id"])
        for name in required:
            _refuse_first(read, name, read.columns[name].values == "", "is empty")
        if len(read.lines) != len(matrix):
            raise InputError(f"it has {len(read.lines):,} lines of data, but {path} has {len(matrix):,} rows")
        return _group(matrix, read)
    except InputError as error:
        raise InputError(f"{table_path}: {error}") from None


def _map_matrix(path: Path) -> NDArray[np.floating[Any]]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        matrix: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError):
        # NumPy's own message can quote the file's first bytes, which may be an embedding.
        raise InputError(f"{path}: not a complete .npy file of numbers, as numpy.save writes one") from None
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"{path}: its shape is {list(matrix.shape)}, but it must be [rows, D], and not empty")
    if matrix.dtype.kind != "f":
        raise InputError(f"{path}: it is {matrix.dtype}, but rows must be float16, float32 or float64")
    return np.asarray(matrix)


def _group(matrix: NDArray[np.floating[Any]], table: Table) -> Dataset:
    templates, role, subject = table.columns["template_id"], table.columns["role"], table.columns.get("subject_id")
    places = np.argsort(templates.codes, kind="stable")
    lengths = np.bincount(templates.codes)
    firsts = places[np.cumsum(lengths) - lengths]

    def require_one(what: str, column: Column, codes: Integers) -> None:
        if (differs := codes != codes[firsts][templates.codes]).any():
            row = int(differs.argmax())
            found = (f"{column[at]!r} on line {table.lines[at]}" for at in (firsts[templates.codes[row]], row))
            raise InputError(f"template {templates[row]!r} has two {what}: {' and '.join(found)}")

    role_codes = np.array([_ROLE_CODES.get(value.casefold(), -1) for value in role.values])
    _refuse_first(table, "role", role_codes < 0, "must be probe or gallery")
    roles = role_codes[role.codes]
    require_one("roles", role, roles)
    if subject is not None:
        require_one("subjects", subject, subject.codes)
    subject_ids = None if subject is None else subject.values[subject.codes[firsts]]
    return Dataset(matrix, places, lengths, templates.values, roles[firsts].astype(np.int32), subject_ids)


def _refuse_first(table: Table, name: str, is_bad: NDArray[np.bool_], rule: str) -> None:
    """`is_bad` judges the column's distinct values."""
    if is_bad.any():
        column = table.columns[name]
        row = int(is_bad[column.codes].argmax())
        raise InputError(f"line {table.lines[row]}: {name} {rule}" + (f", not {column[row]!r}" if column[row] else ""))
