"""Text tables, as programs and spreadsheets save them. Every cell stays text."""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import InputError
from conan_engine.templates import Integers

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_LONGEST_CELL = 1000


@dataclass(frozen=True, eq=False)
class Column:
    """Row i holds `values[codes[i]]`. The values are distinct, in order of first appearance."""

    values: NDArray[np.str_]
    codes: Integers

    def __getitem__(self, row: int) -> str:
        return str(self.values[self.codes[row]])


@dataclass(frozen=True, eq=False)
class Table:
    columns: dict[str, Column]
    lines: Integers  # each row's line in the file, for messages


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The named columns. The header is the first line that names the required ones, and it sets the separator."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header_line, separator, header = _find_header(file, required)
            wanted = [name for name in (*required, *optional) if name in header]
            if repeated := [name for name in wanted if header.count(name) > 1]:
                raise InputError(f"two columns are named {repeated[0]}")
            records = _records(file, separator, header_line, len(header))
            return _collect(records, {name: header.index(name) for name in wanted})
    except UnicodeDecodeError:
        raise InputError("it isn't UTF-8 text: save it as CSV in UTF-8") from None


def _find_header(file: Iterator[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Its line number, the separator and the column names, spelled as `template_id` is."""
    missing = list(required)
    for number, line in enumerate(islice(file, _HEADER_WITHIN), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            names = [re.sub(r"[\s_-]+", "_", cell.strip().casefold()) for cell in cells]
            missing = min(missing, [name for name in required if name not in names], key=len)
            if not missing:
                return number, separator, names
    raise InputError(f"no column is named {' or '.join(missing)}: the header must name {', '.join(required)}")


def _records(file: Iterator[str], separator: str, header_line: int, width: int) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells, without the empty lines."""
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            line = header_line + reader.line_num
            if len(cells) > width and "".join(cells[width:]).strip():
                raise InputError(f"line {line} has {len(cells)} cells, but the header has {width}")
            if "".join(cells).strip():
                yield line, cells + [""] * (width - len(cells))
    except csv.Error as error:
        raise InputError(f"line {header_line + reader.line_num}: {error}") from None


def _collect(records: Iterator[tuple[int, list[str]]], places: dict[str, int]) -> Table:
    # A row costs a few integers, however long its ids are.
    lines = array("q")
    growing = [(place, dict[str, int](), array("q")) for place in places.values()]
    for line, cells in records:
        lines.append(line)
        for place, seen, codes in growing:
            codes.append(seen.setdefault(cells[place].strip(), len(seen)))
    columns = {}
    for name, (_, seen, codes) in zip(places, growing, strict=True):
        for value, code in seen.items():
            # NumPy text is as wide as its longest value, and drops trailing NULs, which would make two ids equal.
            if len(value) > _LONGEST_CELL or "\0" in value:
                fault = "holds a NUL character" if "\0" in value else f"is longer than {_LONGEST_CELL} characters"
                raise InputError(f"line {lines[codes.index(code)]}: {name} {fault}")
        columns[name] = Column(np.array(list(seen), np.str_), np.asarray(codes, np.int64))
    return Table(columns, np.asarray(lines, np.int64))
