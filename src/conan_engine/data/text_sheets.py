"""Text tables, as programs and spreadsheets save them. This finds the header and the separator, and pandas parses."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from conan_engine.data.sheets import Batch, Sheet
from conan_engine.data.table import Layout
from conan_engine.errors import InputError

Numeric = Callable[[list[str]], Iterable[int]]
"""Picks from a header the positions of the columns that may be read as numbers."""

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 50
_BATCH_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class _Form:
    first_line: int  # the header's number, or else that of the first line of data
    separator: str
    header: list[str]
    has_header: bool


@contextmanager
def text_sheet(path: Path, layout: Layout, numeric: Numeric | None = None) -> Iterator[Sheet]:
    """The header is the first line that names the most of `layout`'s columns, and it sets the separator.

    Cells stay text. Only the columns that `numeric` picks come as numbers if they hold nothing else, which is faster.
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        opening = list(islice(file, _HEADER_WITHIN))
        form = _find_form(opening, layout)
        lines, as_numbers = opening[form.first_line - 1 :], set(numeric(form.header) if numeric else ())

        def batches(positions: Sequence[int], size: int) -> Iterator[Batch]:
            size = min(size, _BATCH_CHARACTERS * len(lines) // sum(map(len, lines)) + 1)
            if file.seekable():  # a pipe can be read only once
                file.seek(0)
                list(islice(file, len(opening)))
            for numbers, columns in _parse(_Resumed("".join(lines), file), form, size, as_numbers):
                yield numbers, [columns[position] for position in positions]

        yield Sheet(form.header, "line", batches, is_text=not as_numbers)


def _find_form(opening: list[str], layout: Layout) -> _Form:
    splits = [
        _Form(number, separator, _split(line, separator), has_header=True)
        for number, line in enumerate(opening, 1)
        if line.strip(_SEPARATORS + "\r\n")
        for separator in _SEPARATORS
    ]
    if not splits:
        raise InputError("it is empty")
    firsts = splits[: len(_SEPARATORS)]
    for split in [split for split in firsts if layout.bare(split.header)] or firsts:
        if names := _by_position(split.header, layout) or layout.bare(split.header):
            return _Form(split.first_line, split.separator, list(map(layout.own_name, names)), has_header=False)
    # A title can name a column too, but the header names more of them.
    every = Layout((*layout.required, *layout.optional), (), layout.renamed)

    def shortfall(split: _Form) -> tuple[int, int, bool, bool]:
        header = split.header
        return len(layout.missing(header)), len(every.missing(header)), split.separator == " ", len(header) < 2

    return min(splits, key=shortfall)


def _split(line: str, separator: str) -> list[str]:
    line = line.expandtabs().strip() if separator == " " else line
    with suppress(csv.Error):  # a cell that is too long for a header
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    return []


def is_numbered(cells: list[str]) -> bool:
    """Whether the cells only number the columns, from 0 or 1, as pandas' header does for columns with no names."""
    names = cells[1:] if cells[:1] == [""] else cells  # after an index
    return any(names == list(map(str, range(first, first + len(names)))) for first in (0, 1))


def _by_position(cells: list[str], layout: Layout) -> list[str] | None:
    """The names 1, 2, 3, ..., if the user gave the columns by position and this line has enough cells."""
    given = list(map(layout.own_name, layout.required))
    if given and all(map(str.isdecimal, given)) and len(cells) >= max(2, *map(int, given)) and not is_numbered(cells):
        return position_names(cells)
    return None


def position_names(cells: list[str]) -> list[str]:
    """The names of the columns of a file with no header: 1, 2, 3 and so on."""
    return [str(position) for position in range(1, len(cells) + 1)]


def _parse(file: _Resumed, form: _Form, size: int, as_numbers: set[int]) -> Iterator[Batch]:
    """Every column of the lines that aren't empty. `file` starts at the form's first line."""
    import pandas

    width, line = len(form.header), form.first_line

    def miscounted(number: int, cells: object) -> InputError:
        return InputError(f"line {number} has {cells} cells, but the first has {width}")

    options: dict[str, Any] = {"sep": r"\s+" if form.separator == " " else form.separator, "skipinitialspace": True}
    names = range(width + 1)  # one spare column takes a separator at a line's end
    options |= {"names": names, "dtype": {name: object for name in names if name not in as_numbers}, "na_filter": False}
    try:
        for frame in pandas.read_csv(file, skip_blank_lines=False, chunksize=size, low_memory=False, **options):
            *columns, spare = (column.to_numpy() for _, column in frame.items())
            numbers = np.arange(line, line := line + len(frame))
            is_data = numbers >= form.first_line + form.has_header
            for row in np.flatnonzero((columns[-1] == "") | (spare != "")):
                if spare[row].strip():
                    raise miscounted(numbers[row], width + 1)
                if not any(str(column[row]).strip() for column in columns):
                    is_data[row] = False
                elif form.separator == " " and columns[-1][row] == "":  # the lost cell could be any of them
                    raise miscounted(numbers[row], sum(column[row] != "" for column in columns))
            yield numbers[is_data], columns if is_data.all() else [column[is_data] for column in columns]
    except pandas.errors.ParserError as error:
        if found := re.search(r"fields in line (\d+), saw (\d+)", str(error)):
            raise miscounted(int(found[1]) + form.first_line - 1, found[2]) from None
        raise InputError("a quote is never closed, so the lines after it would be lost") from None


class _Resumed(io.TextIOBase):
    """`opening`, which was read from `file` already, and then the rest of it."""

    def __init__(self, opening: str, file: TextIO) -> None:
        self._opening, self._file = io.StringIO(opening, newline=""), file

    def read(self, size: int | None = -1, /) -> str:
        text = self._opening.read(size) or self._file.read(-1 if size is None else size)
        if "\0" in text:  # pandas before 3.1 ends a cell there, which would make two ids equal
            raise InputError("it holds a NUL character")
        return text
