"""The reader of text tables. It finds the header and the separator, and pandas parses the rest."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conan_engine.data.table import Cells, ColumnSpec, TableReader
from conan_engine.errors import InputError

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 50
_BATCH_CHARACTERS = 1 << 24


class _Dialect(NamedTuple):
    first_line: int  # the header's number, or else that of the first line of data
    separator: str
    header: list[str]
    has_header: bool = True


class _TextFile(io.TextIOWrapper):
    def read(self, size: int | None = -1, /) -> str:
        text = super().read(size)
        if "\0" in text:  # pandas before 3.1 ends a cell there, which would make two ids equal
            raise InputError("it holds a NUL character")
        return text


@contextmanager
def open_text(path: Path, spec: ColumnSpec) -> Iterator[TableReader]:
    """Opens a table whose header is the first line that names the most of `spec`'s columns."""
    binary = path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())  # a pipe can't be rewound
    with _TextFile(binary, encoding="utf-8-sig", newline="") as file:
        opening = list(islice(file, _HEADER_WITHIN))
        dialect = _find_dialect(opening, spec)
        lines = opening[dialect.first_line - 1 :]
        max_lines = _BATCH_CHARACTERS * len(lines) // sum(map(len, lines)) + 1

        def batches(positions: Sequence[int], size: int) -> Iterator[Cells]:
            quoted_empty = _quoted_empty_lines(file) if len(dialect.header) == 1 else set()
            file.seek(0)
            list(islice(file, dialect.first_line - 1))  # skips any title
            return _parse(file, dialect, spec, min(size, max_lines), quoted_empty)

        yield TableReader(dialect.header, "line", batches)


def is_numbered(cells: list[str]) -> bool:
    """Returns whether the cells only count from 0 or 1, as pandas' header does for columns with no names."""
    names = cells[1:] if cells[:1] == [""] else cells  # after an index
    return any(names == list(map(str, range(first, first + len(names)))) for first in (0, 1))


def position_names(cells: list[str]) -> list[str]:
    """Returns the names of the columns of a file with no header: 1, 2, 3 and so on."""
    return [str(position) for position in range(1, len(cells) + 1)]


def _find_dialect(opening: list[str], spec: ColumnSpec) -> _Dialect:
    """Tries each of the opening lines as the header, with each separator."""
    candidates = [
        _Dialect(number, separator, _split(line, separator))
        for number, line in enumerate(opening, 1)
        if line.strip(_SEPARATORS + "\r\n")
        for separator in _SEPARATORS
    ]
    if not candidates:
        raise InputError("it is empty")
    if list(map(spec.own_name, spec.required)) == ["1"] and all(len(one.header) == 1 for one in candidates):
        return candidates[0]._replace(header=["1"], has_header=False)  # a single column, given by its position
    of_first_line = candidates[: len(_SEPARATORS)]
    for candidate in [one for one in of_first_line if spec.headerless(one.header)] or of_first_line:
        if names := _by_position(candidate.header, spec) or spec.headerless(candidate.header):
            return candidate._replace(header=list(map(spec.own_name, names)), has_header=False)

    def badness(candidate: _Dialect) -> tuple[int, int, bool, bool]:
        header = candidate.header
        unnamed = list(spec.matches(header).values()).count([])  # the real header has more names than a title
        return len(spec.missing(header)), unnamed, candidate.separator == " ", len(header) < 2

    return min(candidates, key=badness)


def _split(line: str, separator: str) -> list[str]:
    line = line.expandtabs().strip() if separator == " " else line
    with suppress(csv.Error):  # a cell that is too long for a header
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    return []


def _by_position(cells: list[str], spec: ColumnSpec) -> list[str] | None:
    """Returns the names 1, 2, 3, ... if the user gave the columns by position and this line has enough cells."""
    given = list(map(spec.own_name, spec.required))
    if not given or not all(map(str.isdecimal, given)) or is_numbered(cells):
        return None
    return position_names(cells) if len(cells) >= max(2, *map(int, given)) else None


def _quoted_empty_lines(file: _TextFile) -> set[int]:
    """Returns the numbers of the lines that hold one empty cell in quotes, which pandas can't tell from blank ones."""
    file.seek(0)
    return {number for number, line in enumerate(file, 1) if line.strip() == '""'}


def _parse(file: _TextFile, dialect: _Dialect, spec: ColumnSpec, size: int, kept: set[int]) -> Iterator[Cells]:
    """Yields every column of the lines that aren't empty, or are `kept`. `file` must be at the dialect's first line."""
    import pandas

    def wrong_width(number: int, cells: object) -> InputError:
        return InputError(f"line {number} has {cells} cells, but the first has {width}")

    width, line = len(dialect.header), dialect.first_line
    names = range(width + 1)  # one spare column takes a separator at a line's end
    as_text = chain([width], *spec.matches(dialect.header).values()) if spec.parse_numbers else names
    separator = r"\s+" if dialect.separator == " " else dialect.separator
    options = {"skipinitialspace": True, "skip_blank_lines": False, "na_filter": False, "low_memory": False}
    try:
        dtypes = dict.fromkeys(as_text, object)
        for frame in pandas.read_csv(file, sep=separator, names=names, dtype=dtypes, chunksize=size, **options):
            *columns, spare = (column.to_numpy() for _, column in frame.items())
            numbers = np.arange(line, line + len(frame))
            line += len(frame)
            is_data = numbers >= dialect.first_line + dialect.has_header
            for row in np.flatnonzero((columns[-1] == "") | (spare != "")):
                if spare[row].strip():
                    raise wrong_width(numbers[row], width + 1)
                if not any(str(column[row]).strip() for column in columns):
                    is_data[row] &= numbers[row] in kept
                elif dialect.separator == " " and columns[-1][row] == "":  # the lost cell could be any of them
                    raise wrong_width(numbers[row], sum(column[row] != "" for column in columns))
            if not is_data.all():
                columns = [column[is_data] for column in columns]
            yield numbers[is_data], dict(enumerate(columns))
    except pandas.errors.ParserError as error:
        if found := re.search(r"fields in line (\d+), saw (\d+)", str(error)):  # pandas' error has no fields
            raise wrong_width(int(found[1]) + dialect.first_line - 1, found[2]) from None
        raise InputError("a quote is never closed, so the lines after it would be lost") from None
