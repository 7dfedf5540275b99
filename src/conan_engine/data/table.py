"""The types that all tables share: the columns to look for, an open file, and the columns that were read."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.data.ids import canonical, fault_of_id, visible_form
from conan_engine.errors import InputError, Setting

Cells = tuple[Integers, dict[int, Any]]
"""Some rows: their numbers in the file, and a sequence or an array of cells for each column's position."""


@dataclass(frozen=True)
class TableReader:
    """An open table. `batches(positions, size)` reads those columns from the start, up to `size` rows at a time."""

    header: list[str]
    unit: str  # what messages call a row, such as "line"
    batches: Callable[[Sequence[int], int], Iterator[Cells]]
    index_columns: Sequence[str] = ()  # those that the file marks as pandas' index
    is_reversed: bool = False  # whether pandas noted an index that counts down, instead of storing it


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to look for in a table. An optional column becomes required if the user renames it."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)  # the file's own name for a column
    # Recognises a text file with no header: returns the column names for the first line's cells, or None.
    headerless: Callable[[list[str]], Sequence[str] | None] = lambda cells: None
    elsewhere: Sequence[str] = ()  # columns that another file may hold, and which thus stay optional
    parse_numbers: bool = False  # whether a text file's other columns are parsed as numbers, which is faster

    def own_name(self, name: str) -> str:
        """Returns the file's name for a column."""
        return self.renamed.get(name, name)

    def matches(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Returns the positions in `header` that bear each column's name."""
        plain_header = list(map(plain_name, header))
        wanted = {name: plain_name(self.own_name(name)) for name in (*self.required, *self.optional)}
        return {name: [i for i, found in enumerate(plain_header) if found == own] for name, own in wanted.items()}

    def missing(self, header: Sequence[str]) -> list[str]:
        """Returns the columns that `header` must have, and lacks."""
        needed = {*self.required, *self.renamed}.difference(self.elsewhere)
        return [name for name, found in self.matches(header).items() if name in needed and not found]

    def positions(self, header: Sequence[str]) -> dict[str, int]:
        """Returns the position of each column that `header` has. It refuses a missing or repeated one."""
        if missing := self.missing(header):
            fault = f"no column is named {' or '.join(map(self.own_name, missing))}"
            advice = "give the file's name for it or, in a file with no header, its position from 1"
            raise InputError(f"{fault}: {advice}", Setting("Reading.columns", dict.fromkeys(missing, "NAME")))
        matches = self.matches(header)
        for name, found in matches.items():
            if len(found) > 1:
                raise InputError(f"two columns are named {self.own_name(name)}")
        return {name: found[0] for name, found in matches.items() if found}


HASH_ONLY = ColumnSpec((), ["extractor_hash"])
"""What is read from a file of embeddings whose labels are in another file."""


def plain_name(name: str) -> str:
    """Returns the form in which column names are compared."""
    return re.sub(r"[\s_-]+", "", canonical(name).casefold())


@dataclass(frozen=True, eq=False)
class Column:
    """A dictionary-encoded column of text: row i holds `values[codes[i]]`."""

    values: list[str]  # distinct, in order of first appearance
    codes: NDArray[np.int32]

    @classmethod
    def of(cls, cells: Iterable[str]) -> Self:
        """Encodes the cells."""
        code_of: dict[str, int] = {}
        codes = [code_of.setdefault(cell, len(code_of)) for cell in cells]
        return cls(list(code_of), np.array(codes, np.int32))

    def __getitem__(self, row: int) -> str:
        return self.values[int(self.codes[row])]

    def first_rows(self) -> Integers:
        """Returns the first row that holds each value."""
        return np.unique(self.codes, return_index=True)[1]


@dataclass(frozen=True, eq=False)
class Table:
    """The columns that were read from a file. Every cell is text."""

    source: str
    columns: dict[str, Column]
    numbers: Integers  # each row's number in the file, for messages
    unit: str

    def __len__(self) -> int:
        return len(self.numbers)

    def without(self, names: Collection[str]) -> Self:
        """Returns the table without these columns."""
        return replace(self, columns={name: one for name, one in self.columns.items() if name not in names})

    def where(self, row: int) -> str:
        """Returns what a message calls a row, such as "line 3"."""
        return f"{self.unit} {self.numbers[row]}"

    def ids(self, name: str, may_be_empty: bool = False) -> list[str]:
        """Returns a column's distinct values, after checking that each is usable as an id."""
        values = self.columns[name].values
        for code, value in enumerate(values):
            if (value or not may_be_empty) and (fault := fault_of_id(value)):
                self._refuse(name, code, fault)
        if not all(map(str.isascii, values)):
            seen: dict[str, str] = {}
            for code, value in enumerate(values):
                if (other := seen.setdefault(visible_form(value), value)) != value:
                    self._refuse(name, code, f"{value!a} looks like {other!a}, but is spelled otherwise")
        return values

    def decode(self, name: str, parse: Callable[[str], Any], rule: str, dtype: type = np.int32) -> NDArray[Any]:
        """Returns [rows]: `parse` of each cell. If that raises KeyError or ValueError, the cell breaks `rule`."""
        column = self.columns[name]
        decoded: NDArray[Any] = np.empty(len(column.values), dtype)
        for code, value in enumerate(column.values):
            try:
                decoded[code] = parse(value)
            except (KeyError, ValueError):
                shown = "a list" if value.startswith(("[", "{")) else repr(value[:80])  # it could be an embedding
                self._refuse(name, code, f"{rule}, not {shown}" if value else "is empty")
        return decoded[column.codes]

    def _refuse(self, name: str, code: int, fault: str) -> NoReturn:
        raise InputError(f"{self.source}: {self.where(self.columns[name].first_rows()[code])}: {name} {fault}")
