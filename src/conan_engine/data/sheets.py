"""Files with named columns, read in batches. Parquet and JSON are opened here, and text in `text_sheets`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from conan_engine.arguments import Integers
from conan_engine.data.arrays import Arrays
from conan_engine.errors import InputError, needs_extra

Cells = Any
"""Part of a column, as a sequence or an array. Its cells may be text, numbers, None or arrays."""
Batch = tuple[Integers, list[Cells]]
"""Some rows: their numbers in the file, and their cells column by column."""

_INDEX = "__index_level_0__"
_JSON_FORMS = "JSON must be a list of records or an object of equally long columns, unless its name ends in .jsonl"


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    unit: str  # what messages call a row
    batches: Callable[[Sequence[int], int], Iterator[Batch]]
    """Reads the columns at these positions, at most so many rows at a time."""
    is_text: bool = False  # whether every cell is text already
    index_columns: Sequence[str] = ()  # those that the file marks as pandas' index
    is_reversed: bool = False  # whether pandas noted an index that counts down, in place of storing it

    def text(self, cells: Cells) -> Sequence[str]:
        """The cells as a CSV file would have them."""
        if self.is_text:
            return cast(Sequence[str], cells)
        values = cells.tolist() if isinstance(cells, np.ndarray) else cells
        return [value if type(value) is str else _as_text(value) for value in values]


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, np.ndarray | list | dict):  # a message must never quote an embedding
        raise InputError("a column of ids, roles or scores holds a list or an object")
    return "" if value is None else str(value)


def arrays_sheet(arrays: Arrays, count: int) -> Sheet:
    """The arrays of a file as columns, each of `count` values."""
    header = list(arrays)

    def batches(positions: Sequence[int], size: int) -> Iterator[Batch]:
        columns = [arrays[header[position]]() for position in positions]
        for position, column in zip(positions, columns, strict=True):
            if column.shape != (count,):
                fault = f"has the shape {list(column.shape)}, but there are {count:,} rows"
                raise InputError(f"{header[position]!r} {fault}")
        size = min(size, (1 << 24) // max(column.dtype.itemsize for column in columns) + 1)
        for first in range(0, count, size):
            yield np.arange(first, min(first + size, count)), [column[first : first + size] for column in columns]

    return Sheet(header, "index", batches)


@contextmanager
def parquet_sheet(path: Path) -> Iterator[Sheet]:
    with needs_extra("data"):
        import pyarrow
        from pyarrow import parquet, types

    def cells(column: Any) -> Cells:
        kind = column.type
        # Integers with nulls would otherwise become floats, which round long ids.
        if not (types.is_floating(kind) or types.is_nested(kind) or re.search("binary|extension", str(kind))):
            column = column.cast(pyarrow.string())
        return column.to_numpy(zero_copy_only=False)

    def batches(positions: Sequence[int], size: int) -> Iterator[Batch]:
        names, first = [header[position] for position in positions], 1
        if repeated := [name for name in names if header.count(name) > 1]:
            raise InputError(f"two columns are named {repeated[0]}")
        for batch in file.iter_batches(size, columns=list(dict.fromkeys(names))):
            yield np.arange(first, first := first + len(batch)), [cells(batch[name]) for name in names]

    with path.open("rb") as binary:
        try:
            with parquet.ParquetFile(binary, page_checksum_verification=True) as file:
                header, indexes = file.schema_arrow.names, _pandas_indexes(file.schema_arrow)
                is_reversed = any(isinstance(index, dict) and str(index.get("step"))[0] == "-" for index in indexes)
                stored = [index for index in indexes if index in header]
                yield Sheet(header, "row", batches, index_columns=stored, is_reversed=is_reversed)
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # the system's error, not the file's
                raise
            raise InputError("not a complete Parquet file with text or numbers in the columns to read") from None


def _pandas_indexes(schema: Any) -> list[Any]:
    """The name of each index column, or for a range that pandas didn't store, its start, stop and step."""
    try:
        return list((schema.pandas_metadata or {}).get("index_columns", []))
    except ValueError:
        raise InputError("its pandas metadata is damaged") from None


@contextmanager
def json_sheet(path: Path) -> Iterator[Sheet]:
    """A list of records or of rows, or an object of columns as pandas writes it. The whole file is read into memory."""
    held = _parse(path.read_text(encoding="utf-8-sig"), "it isn't valid JSON. " + _JSON_FORMS, object_hook=_compacted)
    rows = _rows_of_object(held) if isinstance(held, dict) else held
    if not isinstance(rows, list):
        raise InputError(_JSON_FORMS)
    records = [(number, _as_record(row, f"record {number}")) for number, row in enumerate(rows, 1)]
    yield _records_sheet(records, lambda: iter(records), "record")


def _rows_of_object(held: dict[str, Any]) -> list[dict[str, Any]]:
    """The records of an object of columns, or of one that pandas wrote with the orient "columns" or "index"."""
    if all(isinstance(part, dict) for part in held.values()):
        if all(map(str.isdecimal, held)) and not all(key.isdecimal() for part in held.values() for key in part):
            return [{_INDEX: label} | record for label, record in held.items()]
        labels = dict.fromkeys(label for column in held.values() for label in column)
        return [{_INDEX: label} | {name: column.get(label) for name, column in held.items()} for label in labels]
    is_list = [isinstance(column, list | np.ndarray) for column in held.values()]
    if not all(is_list) or {"columns", "data"} <= held.keys() or len(set(map(len, held.values()))) > 1:
        raise InputError(_JSON_FORMS)
    return [dict(zip(held, values, strict=True)) for values in zip(*held.values(), strict=True)]


@contextmanager
def json_lines_sheet(path: Path) -> Iterator[Sheet]:
    def records(**options: Any) -> Iterator[tuple[int, dict[str, Any]]]:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield (
                        number,
                        _as_record(_parse(line, f"line {number} isn't valid JSON", **options), f"line {number}"),
                    )

    # A key may first appear on any line. The pass that finds them all needn't convert the numbers.
    yield _records_sheet(records(parse_float=len), records, "line")


def _records_sheet(
    for_header: Iterable[tuple[int, dict[str, Any]]],
    records: Callable[[], Iterator[tuple[int, dict[str, Any]]]],
    unit: str,
) -> Sheet:
    header = list(dict.fromkeys(key for _, record in for_header for key in record))

    def batches(positions: Sequence[int], size: int) -> Iterator[Batch]:
        names = [header[position] for position in positions]
        rows = ((number, *map(record.get, names)) for number, record in records())
        while batch := list(islice(rows, size)):
            numbers, *columns = zip(*batch, strict=True)
            yield np.array(numbers), list(columns)

    return Sheet(header, unit, batches, index_columns=[_INDEX] if _INDEX in header else [])


def _parse(text: str, fault: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError):
        raise InputError(fault) from None


def _compacted(record: dict[str, Any]) -> dict[str, Any]:
    """Lists of floats become arrays as soon as they are parsed, which takes a quarter of the memory."""
    for key, value in record.items():
        if isinstance(value, list) and set(map(type, value)) == {float}:
            record[key] = np.array(value)
    return record


def _as_record(value: Any, where: str) -> dict[str, Any]:
    """A list of numbers is a row with no other column. A list of records is what DeepFace gives for one image."""
    if isinstance(value, list) and all(isinstance(face, dict) for face in value):
        if len(value) > 1:
            raise InputError(f"{where} lists {len(value)} faces, but it can be only one row: keep the subject's")
        value = value[0] if value else {}
    return value if isinstance(value, dict) else {"": value}
