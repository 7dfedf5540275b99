"""Tables, whatever file they come from. Every cell stays text."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import InputError
from conan_engine.templates import Integers

Batch = tuple[Iterable[int], Sequence[Iterable[str]]]
"""Some rows: their line numbers, and their cells column by column."""

_LONGEST_CELL = 1000
_INVISIBLE = re.compile("[\\xad\\u200b\\u200e\\u200f\\u202a-\\u202e\\u2060\\ufeff]")
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")


@dataclass(frozen=True)
class Layout:
    """The columns to read. `renamed` has the file's own name for some. `bare` knows a first line that is no header:
    it gives the names of that line's cells, or None. Columns in `elsewhere` may be in another file instead."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    bare: Callable[[list[str]], Sequence[str] | None] = lambda cells: None
    elsewhere: Sequence[str] = ()

    def missing(self, header: Sequence[str]) -> list[str]:
        """The file's names for the columns that it must have, and lacks. A column that the user named is one."""
        found = set(map(_spelled, header))
        named = (name for name in self.optional if name in self.renamed and name not in self.elsewhere)
        return [own for own in map(self._own, (*self.required, *named)) if _spelled(own) not in found]

    def places(self, header: Sequence[str]) -> dict[str, int]:
        """Where each column is in `header`."""
        if missing := self.missing(header):
            raise InputError(f"no column is named {' or '.join(missing)} (--column gives another name)")
        found, places = list(map(_spelled, header)), {}
        for name in (*self.required, *self.optional):
            own = _spelled(self._own(name))
            if found.count(own) > 1:
                raise InputError(f"two columns are named {self._own(name)}")
            if own in found:
                places[name] = found.index(own)
        return places

    def _own(self, name: str) -> str:
        return self.renamed.get(name, name)


def _spelled(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


@dataclass(frozen=True, eq=False)
class Column:
    """Row i holds `values[codes[i]]`. The values are distinct, in order of first appearance."""

    values: list[str]
    codes: NDArray[np.int32]

    def __getitem__(self, row: int) -> str:
        return self.values[int(self.codes[row])]

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


@dataclass(frozen=True, eq=False)
class Table:
    source: str
    columns: dict[str, Column]
    lines: Integers  # each row's place in the file, for messages
    unit: str = "line"

    @classmethod
    def collect(cls, source: object, names: Sequence[str], batches: Iterable[Batch], unit: str = "line") -> Table:
        # A row costs a few integers however long its cells are, and no Python code runs per row.
        lines = array("q")
        growing = [(defaultdict[str, int](count().__next__), array("i")) for _ in names]
        for numbers, columns in batches:
            lines.extend(numbers)
            for (seen, codes), cells in zip(growing, columns, strict=True):
                codes.extend(map(seen.__getitem__, map(str.strip, cells)))
        made = (Column(list(seen), np.asarray(codes, np.int32)) for seen, codes in growing)
        return cls(str(source), dict(zip(names, made, strict=True)), np.asarray(lines, np.int64), unit)

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def refuse(self, row: int, fault: str) -> NoReturn:
        raise InputError(f"{self.source}: {self.where(row)}: {fault}")

    def ids(self, name: str, may_be_empty: bool = False) -> NDArray[np.str_]:
        """The column's distinct values, once they are known to be usable as ids."""
        column = self.columns[name]
        for code, value in enumerate(column.values):
            if (value or not may_be_empty) and (fault := _fault_of_id(value)):
                self.refuse(column.first_row(code), f"{name} {fault}")
        if not all(value.isascii() for value in column.values):
            looks: dict[str, str] = {}
            for code, value in enumerate(column.values):
                if (twin := looks.setdefault(_look(value), value)) != value:
                    fault = f"{name} {value!a} looks like {twin!a}, but is spelled otherwise"
                    self.refuse(column.first_row(code), fault)
        return np.array(column.values, np.str_)

    def decode(self, name: str, read: Callable[[str], Any], rule: str, dtype: type = np.int32) -> NDArray[Any]:
        """[rows]: `read` of each cell. Where it raises KeyError or ValueError, the cell breaks `rule`."""
        column = self.columns[name]
        decoded: NDArray[Any] = np.empty(len(column.values), dtype)
        for code, value in enumerate(column.values):
            try:
                decoded[code] = read(value)
            except (KeyError, ValueError):
                fault = f"{rule}, not {value[:80]!r}" if value else "is empty"
                self.refuse(column.first_row(code), f"{name} {fault}")
        return decoded[column.codes]


def _look(value: str) -> str:
    """The same for two texts that differ only in invisible marks, kinds of space, or how accents are encoded."""
    return _INVISIBLE.sub("", unicodedata.normalize("NFC", value)).replace("\xa0", " ")


def _fault_of_id(value: str) -> str | None:
    if not value:
        return "is empty"
    # NumPy text is as wide as its longest value, and drops trailing NULs, which would make two ids equal.
    if len(value) > _LONGEST_CELL:
        return f"is longer than {_LONGEST_CELL} characters"
    if "\0" in value:
        return "holds a NUL character"
    if "+" in value and _ROUNDED_NUMBER.fullmatch(value):
        return f"is {value}, a long number that was rounded and may now equal another: save the column as text"
    return None
