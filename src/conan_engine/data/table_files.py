"""Opens a file in any format, picks its matrix, and reads its label columns into a `Table`."""

import re
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from conan_engine.arguments import Integers, type_problem
from conan_engine.data.arrays import Arrays, Matrix, NotAnArrayError
from conan_engine.data.formats import ARRAY_FORMATS, TABLE_FORMATS
from conan_engine.data.ids import ESCAPED_COLUMN, as_text, canonical, first_spellings, unescaped
from conan_engine.data.table import Cells, Column, ColumnSpec, Table, TableReader
from conan_engine.errors import InputError, MissingSubjectError, Setting

_Indexes = dict[int, list[Integers]]
"""For the position of each column that may be pandas' index, its values batch by batch."""

_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_SUFFIXES_BESIDE = (".csv", ".tsv", ".parquet")
_RESET_INDEX = ("index", "level_0")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before the message of any fault that the block finds in it."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path}: it isn't UTF-8 text: save it in UTF-8") from None
    except InputError as error:
        kind = MissingSubjectError if isinstance(error, MissingSubjectError) else InputError
        raise kind(f"{path}: {error.message}", *error.settings) from None


def open_arrays(path: Path) -> Arrays:
    """Opens a file of arrays by its suffix."""
    if path.suffix.lower() not in ARRAY_FORMATS or not path.is_file():
        kinds = f"a {', '.join(ARRAY_FORMATS)} or HDF5 file, a CSV, Parquet or JSON table, or a folder"
        raise InputError(f"{path}: embeddings must be in {kinds}")
    return ARRAY_FORMATS[path.suffix.lower()](path)


def pick_matrix(path: Path, arrays: Arrays, key: str | None) -> Matrix:
    """Returns the array named `key`, or else the only one that can be the embeddings."""
    matrices = {}
    with naming(path):
        for name in arrays if key is None else ():
            with suppress(NotAnArrayError):
                if (found := arrays[name]()).ndim == 2 and found.dtype.kind == "f":
                    matrices[name] = found
        name = choose(list(matrices or arrays), key, "array")
        return matrices[name] if matrices else arrays[name]()


def choose(names: list[str], key: str | None, kind: str) -> str:
    """Returns `key`, which must be one of `names`, or without a key the only name."""
    if key is not None and key in names:
        return key
    if names == [""] or (key is None and len(names) == 1):
        return names[0]
    more = " and more" if len(names) > 10 else ""
    fault = f"say which {kind} holds the embeddings" if key is None else f"no {kind} is named {key!r}"
    raise InputError(f"{fault}: it has {names[:10]}{more}", Setting("Reading.key"))


def require_matrix(source: object, rows: Matrix) -> Matrix:
    """Returns `rows`, after refusing anything but floats of shape [N, D]."""
    if rows.ndim != 2 or not all(rows.shape):
        raise InputError(f"{source}: its shape is {list(rows.shape)}, but it must be [rows, D], and not empty")
    if rows.dtype.kind != "f":
        raise InputError(f"{source}: it {type_problem(rows.dtype)}")
    return rows


@contextmanager
def open_table(path: Path, spec: ColumnSpec) -> Iterator[TableReader]:
    """Opens a table by its suffix, or as text if that is unknown. Errors in the block get the file's name."""
    with naming(path):
        if not path.exists():
            raise InputError("no such file")
        with TABLE_FORMATS.get(path.suffix.lower(), TABLE_FORMATS[".txt"])(path, spec) as reader:
            yield reader


def tables_beside(path: Path) -> list[Path]:
    """Returns the tables that have the name of a file or a folder, but for their suffix."""
    stem = path.resolve() if path.is_dir() else path.with_suffix("")
    return [table for suffix in _SUFFIXES_BESIDE if (table := Path(f"{stem}{suffix}")).exists() and table != path]


def read_table(path: Path, spec: ColumnSpec, aligned_with: tuple[object, int] | None = None) -> Table:
    """Reads the columns of `spec`. `aligned_with` gives the name and length of a file whose rows it must match."""
    with open_table(path, spec) as reader:
        table = TableBuilder(reader, spec, aligned=bool(aligned_with)).table(path)
        if aligned_with and len(table) != aligned_with[1]:
            raise InputError(f"it has {len(table):,} lines of data, but {aligned_with[0]} has {aligned_with[1]:,} rows")
    return table


def table_of_arrays(path: Path, arrays: Arrays, spec: ColumnSpec, rows: int) -> Table:
    """Reads the columns of `spec` from a file's arrays, each with one value per row. One hash may stand for all."""
    header = list(arrays)

    def batches(positions: Sequence[int], size: int) -> Iterator[Cells]:
        columns = {position: arrays[header[position]]() for position in positions}
        for position, column in columns.items():
            if column.shape in ((), (1,)) and spec.matches([header[position]]).get("extractor_hash"):
                columns[position] = np.broadcast_to(column, rows)
            elif column.shape != (rows,):
                raise InputError(f"{header[position]!r} has the shape {list(column.shape)}, not [{rows}]")
            size = min(size, (1 << 24) // column.dtype.itemsize + 1)
        for first in range(0, rows, size):
            span = slice(first, min(first + size, rows))
            yield np.r_[span], {position: column[span] for position, column in columns.items()}

    with naming(path):
        return TableBuilder(TableReader(header, "index", batches), spec).table(path)


class TableBuilder:
    """Collects the columns of a spec batch by batch. A row costs a few integers, however long its cells are.

    `aligned` refuses a table that pandas has reordered. The columns at `extra` are read for the caller.
    """

    def __init__(self, reader: TableReader, spec: ColumnSpec, aligned: bool = False, extra: Sequence[int] = ()) -> None:
        self._reader = reader
        self._aligned = aligned
        self._positions = spec.positions(reader.header)
        if ESCAPED_COLUMN in reader.header:
            self._positions[ESCAPED_COLUMN] = reader.header.index(ESCAPED_COLUMN)
        self._wanted = [*self._positions.values(), *extra]
        self._numbers = array("q")
        self._codes = {name: array("i") for name in self._positions}
        # Each of these numbers a column's distinct cells as they first appear, with no Python call per cell.
        self._code_of = {name: defaultdict[Any, int](count().__next__) for name in self._positions}
        self._indexes: _Indexes = {at: [] for at in _index_positions(reader) if aligned and at not in self._wanted}

    def batches(self, size: int) -> Iterator[Cells]:
        """Reads the file, and yields each batch after collecting its cells."""
        for numbers, columns in self._reader.batches([*self._wanted, *self._indexes], size):
            self._numbers.frombytes(numbers.astype(np.int64).tobytes())
            for name, position in self._positions.items():
                cells = columns[position]
                cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
                try:
                    self._codes[name].extend(map(self._code_of[name].__getitem__, cells))
                except TypeError:  # an unhashable cell isn't quoted, as it could be an embedding
                    raise InputError("a column of ids, roles or scores holds a list or an object") from None
            for position in list(self._indexes):
                try:
                    self._indexes[position].append(np.array(columns[position], np.int64))
                except (ValueError, TypeError, OverflowError):  # names or dates say nothing of the order
                    del self._indexes[position]
            yield numbers, columns

    def table(self, source: Path) -> Table:
        """Returns the table, after reading the file if `batches` hasn't."""
        if not self._numbers:
            deque(self.batches(1 << 16), maxlen=0)
        if self._aligned:
            _check_order(self._reader, self._indexes)
        cells = {name: list(found) for name, found in self._code_of.items()}
        if "yes" in cells.get(ESCAPED_COLUMN, ()):
            cells = {name: [unescaped(as_text(cell)) for cell in found] for name, found in cells.items()}
        columns = {name: _as_column(cells[name], codes) for name, codes in self._codes.items()}
        return Table(str(source), columns, np.asarray(self._numbers), self._reader.unit)


def _as_column(cells: list[Any], codes: Sequence[int]) -> Column:
    """Turns the distinct `cells` into text, and merges those that differ only in outer spaces or normal form."""
    texts = [(cell if type(cell) is str else as_text(cell)).strip() for cell in cells]
    if list(map(canonical, texts)) == cells:
        return Column(texts, np.asarray(codes))
    merged = Column.of(first_spellings(texts))
    return Column(merged.values, merged.codes[np.asarray(codes)])


def _index_positions(reader: TableReader) -> list[int]:
    """Returns the columns that may be pandas' index. In text it comes first, and saving a table again adds another."""
    leading = takewhile(lambda name: _UNNAMED.fullmatch(name) or name in _RESET_INDEX, reader.header)
    return [*range(len(list(leading))), *map(reader.header.index, reader.index_columns)]


def _check_order(reader: TableReader, indexes: _Indexes) -> None:
    """Refuses a table that pandas sorted or shuffled, going by the index that it saved with the table."""
    is_shuffled = reader.is_reversed
    remedy = "save it with index=False"
    for position, parts in indexes.items():
        name = reader.header[position]
        if parts and _is_shuffled(name, np.concatenate(parts)):
            is_shuffled = True
            if name and name not in reader.index_columns:
                remedy = f"drop the column {name!r}"
    if is_shuffled:
        raise InputError(
            "its index is out of order, as after sorting or shuffling, so its lines may not match the other file's "
            f"rows. If only this file was reordered, sort it by that index. If they do match, {remedy}"
        )


def _is_shuffled(name: str, index: Integers) -> bool:
    """Returns whether an index shows more than filtering, which keeps it rising, or concatenating, which resets it."""
    steps = np.diff(index)
    is_filtered = (steps >= 0).all()
    is_concatenated = index[0] in (0, 1) and ((steps == 1) | (index[1:] == index[0])).all()
    if is_filtered or is_concatenated:
        return False
    # A named column with repeats is the user's own, such as each frame's number in its video.
    return bool(_UNNAMED.fullmatch(name)) or name.startswith("__index") or len(np.unique(index)) == len(index)
