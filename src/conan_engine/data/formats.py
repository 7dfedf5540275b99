"""The file formats by suffix, and the readers of Parquet and JSON.

An array format's reader takes a path, and returns `Arrays`. A table format's reader is a context manager that takes a
path and a `ColumnSpec`, and yields a `TableReader`.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from conan_engine.data.arrays import open_npy, open_npz, open_safetensors, open_torch
from conan_engine.data.table import Cells, ColumnSpec, TableReader
from conan_engine.data.text import open_text
from conan_engine.errors import InputError, needs_extra

_Records = Iterable[tuple[int, dict[str, Any]]]
"""JSON records, each after its number in the file."""

_INDEX = "__index_level_0__"
_JSON_FORMS = "JSON must be a list of records or an object of equally long columns, unless its name ends in .jsonl"


@contextmanager
def open_parquet(path: Path, spec: ColumnSpec) -> Iterator[TableReader]:
    """Opens a Parquet file, and verifies its page checksums if it has any."""
    with needs_extra("data"):
        import pyarrow
        from pyarrow import parquet, types

    def cells(column: Any) -> Any:
        kind = column.type
        # Integers with nulls would otherwise become floats, which round long ids.
        if not (types.is_floating(kind) or types.is_nested(kind) or re.search("binary|extension", str(kind))):
            column = column.cast(pyarrow.string())
        return column.to_numpy(zero_copy_only=False)

    def batches(positions: Sequence[int], size: int) -> Iterator[Cells]:
        names = {position: header[position] for position in positions}
        if repeated := [name for name in names.values() if header.count(name) > 1]:
            raise InputError(f"two columns are named {repeated[0]}")
        first = 1
        for batch in file.iter_batches(size, columns=list(names.values())):
            columns = {position: cells(batch[name]) for position, name in names.items()}
            yield first + np.arange(len(batch)), columns
            first += len(batch)

    with path.open("rb") as binary:
        try:
            with parquet.ParquetFile(binary, page_checksum_verification=True) as file:
                header = file.schema_arrow.names
                # pandas notes each index: a column's name, or for a range its start, stop and step.
                indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
                is_reversed = any(isinstance(index, dict) and str(index.get("step"))[0] == "-" for index in indexes)
                yield TableReader(header, "row", batches, [index for index in indexes if index in header], is_reversed)
        except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError, json.JSONDecodeError) as error:
            if getattr(error, "errno", None):  # the system's error, not the file's
                raise
            raise InputError("not a complete Parquet file with text or numbers in the columns to read") from None


@contextmanager
def open_json(path: Path, spec: ColumnSpec) -> Iterator[TableReader]:
    """Reads into memory a list of records or of rows, or an object of columns as pandas writes it."""
    content = _parse(path.read_text("utf-8-sig"), f"it isn't valid JSON. {_JSON_FORMS}", object_hook=_compacted)
    rows = _rows_of_object(content) if isinstance(content, dict) else content
    if not isinstance(rows, list):
        raise InputError(_JSON_FORMS)
    records = [(number, _as_record(row, f"record {number}")) for number, row in enumerate(rows, 1)]
    yield _records_reader(records, lambda: records, "record")


@contextmanager
def open_json_lines(path: Path, spec: ColumnSpec) -> Iterator[TableReader]:
    """Opens a file with one JSON record on each line."""

    def records(**options: Any) -> _Records:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    value = _parse(line, f"line {number} isn't valid JSON", **options)
                    yield number, _as_record(value, f"line {number}")

    # A key may first appear on any line. The pass that finds them all needn't convert the numbers.
    yield _records_reader(records(parse_float=len), records, "line")


ARRAY_FORMATS = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".pt": open_torch,
    ".pth": open_torch,
    ".safetensors": open_safetensors,
}
TABLE_FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], open_text),
    **dict.fromkeys([".parquet", ".pq"], open_parquet),
    **dict.fromkeys([".jsonl", ".ndjson"], open_json_lines),
    ".json": open_json,
}


def _records_reader(for_header: _Records, records: Callable[[], _Records], unit: str) -> TableReader:
    header = list(dict.fromkeys(key for _, record in for_header for key in record))

    def batches(positions: Sequence[int], size: int) -> Iterator[Cells]:
        names = [header[position] for position in positions]
        rows = ((number, *map(record.get, names)) for number, record in records())
        while batch := list(islice(rows, size)):
            numbers, *columns = zip(*batch, strict=True)
            yield np.array(numbers), dict(zip(positions, columns, strict=True))

    return TableReader(header, unit, batches, [_INDEX] if _INDEX in header else [])


def _rows_of_object(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the records of an object of columns, or of one that pandas wrote with the orient "columns" or "index"."""
    parts = content.values()
    if all(isinstance(part, dict) for part in parts):
        labels = dict.fromkeys(label for part in parts for label in part)
        if all(map(str.isdecimal, content)) and not all(map(str.isdecimal, labels)):
            return [{_INDEX: label} | record for label, record in content.items()]
        return [{_INDEX: label} | {name: column.get(label) for name, column in content.items()} for label in labels]
    are_lists = all(isinstance(part, list | np.ndarray) for part in parts)
    if not are_lists or {"columns", "data"} <= content.keys() or len(set(map(len, parts))) > 1:
        raise InputError(_JSON_FORMS)
    return [dict(zip(content, values, strict=True)) for values in zip(*parts, strict=True)]


def _parse(text: str, fault: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError):
        raise InputError(fault) from None


def _compacted(record: dict[str, Any]) -> dict[str, Any]:
    """Turns a record's lists of floats into arrays as soon as it is parsed, which takes a quarter of the memory."""
    for key, value in record.items():
        if isinstance(value, list) and set(map(type, value)) == {float}:
            record[key] = np.array(value)
    return record


def _as_record(value: Any, where: str) -> dict[str, Any]:
    """Returns a record, from itself, from a bare row of numbers, or from DeepFace's list of an image's faces."""
    if isinstance(value, list) and all(isinstance(face, dict) for face in value):
        if len(value) > 1:
            raise InputError(f"{where} lists {len(value)} faces, but it can be only one row: keep the subject's")
        value = value[0] if value else {}
    return value if isinstance(value, dict) else {"": value}
