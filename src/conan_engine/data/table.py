"""The columns that were read from a table, whatever its file. Every cell stays text."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.data.ids import canonical, fault_of_id, visible_form
from conan_engine.errors import InputError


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
        found = set(map(plain_name, header))
        named = (name for name in self.optional if name in self.renamed and name not in self.elsewhere)
        return [own for own in map(self.own_name, (*self.required, *named)) if plain_name(own) not in found]

    def has_required(self, header: Sequence[str]) -> bool:
        """Whether `header` names all of the required columns."""
        return not Layout(self.required, (), self.renamed).missing(header)

    def places(self, header: Sequence[str]) -> dict[str, int]:
        """Where each column is in `header`."""
        if missing := self.missing(header):
            positions = " ".join(f"--column {name}=N" for name in self.required)
            advice = f"--column gives another name; in a file with no header, give positions from 1 with {positions}"
            raise InputError(f"no column is named {' or '.join(missing)} ({advice})")
        found, places = list(map(plain_name, header)), {}
        for name in (*self.required, *self.optional):
            own = plain_name(self.own_name(name))
            if found.count(own) > 1:
                raise InputError(f"two columns are named {self.own_name(name)}")
            if own in found:
                places[name] = found.index(own)
        return places

    def own_name(self, name: str) -> str:
        """The file's name for a column."""
        return self.renamed.get(name, name)


def plain_name(name: str) -> str:
    """The form in which column names are compared."""
    return re.sub(r"[\s_-]+", "", canonical(name).casefold())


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
    lines: Integers  # each row's number in the file, for messages
    unit: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def refuse(self, row: int, fault: str) -> NoReturn:
        raise InputError(f"{self.source}: {self.where(row)}: {fault}")

    def ids(self, name: str, may_be_empty: bool = False) -> list[str]:
        """The column's distinct values, once they are known to be usable as ids."""
        column = self.columns[name]
        for code, value in enumerate(column.values):
            if (value or not may_be_empty) and (fault := fault_of_id(value)):
                self.refuse(column.first_row(code), f"{name} {fault}")
        if not all(value.isascii() for value in column.values):
            seen: dict[str, str] = {}
            for code, value in enumerate(column.values):
                if (twin := seen.setdefault(visible_form(value), value)) != value:
                    fault = f"{name} {value!a} looks like {twin!a}, but is spelled otherwise"
                    self.refuse(column.first_row(code), fault)
        return column.values

    def decode(self, name: str, read: Callable[[str], Any], rule: str, dtype: type = np.int32) -> NDArray[Any]:
        """[rows]: `read` of each cell. Where it raises KeyError or ValueError, the cell breaks `rule`."""
        column = self.columns[name]
        decoded: NDArray[Any] = np.empty(len(column.values), dtype)
        for code, value in enumerate(column.values):
            try:
                decoded[code] = read(value)
            except (KeyError, ValueError):
                shown = "a list" if value.startswith(("[", "{")) else repr(value[:80])  # it could be an embedding
                fault = f"{rule}, not {shown}" if value else "is empty"
                self.refuse(column.first_row(code), f"{name} {fault}")
        return decoded[column.codes]


class TableBuilder:
    """Collects a table batch by batch. A row costs a few integers, however long its cells are."""

    def __init__(self, names: Iterable[str]) -> None:
        self._lines = array("q")
        self._columns = {name: (_Codes(), array("i")) for name in names}

    def add(self, lines: Integers, columns: Iterable[Sequence[str]]) -> None:
        """Some rows: their numbers in the file, and their cells column by column."""
        self._lines.frombytes(lines.astype(np.int64).tobytes())
        for (code_of, codes), cells in zip(self._columns.values(), columns, strict=True):
            codes.frombytes(np.fromiter(map(code_of.__getitem__, cells), np.int32, len(cells)).tobytes())

    def table(self, source: object, unit: str) -> Table:
        columns = {name: Column(known.distinct, np.asarray(codes)) for name, (known, codes) in self._columns.items()}
        return Table(str(source), columns, np.asarray(self._lines), unit)


class _Codes(dict[str, int]):
    """Numbers cells as they first appear. Cells that differ only in outer spaces or normal form get one number."""

    def __init__(self) -> None:
        self.distinct: list[str] = []

    def __missing__(self, cell: str) -> int:
        text = cell.strip()
        code = self[cell] = self.setdefault(canonical(text), len(self.distinct))
        if code == len(self.distinct):
            self.distinct.append(text)
        return code
