"""The one reader of tables: text as programs and spreadsheets save it, and Parquet."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from conan_engine.data.table import Batch, Layout, Table
from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from _csv import Reader

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 50
_BATCH = 256  # few enough lists at a time that the garbage collector seldom runs
_LINE_BREAK = re.compile(r"\r\n?|\n")


def read_table(path: Path, layout: Layout) -> Table:
    """In a text file, the header is the first line that names the required columns, and it sets the separator."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    try:
        return _read_parquet(path, layout) if path.suffix.lower() in (".parquet", ".pq") else _read_text(path, layout)
    except UnicodeDecodeError:
        raise InputError(f"{path}: it isn't UTF-8 text: save it as CSV in UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_parquet(path: Path, layout: Layout) -> Table:
    with needs_extra("data"):
        import pyarrow
        from pyarrow import parquet

    def batches(names: list[str]) -> Iterator[Batch]:
        first = 1
        for batch in file.iter_batches(columns=list(set(names))):
            columns = [batch[name].cast(pyarrow.string()).fill_null("").to_pylist() for name in names]
            yield range(first, first + len(batch)), columns
            first += len(batch)

    try:
        with path.open("rb") as binary, parquet.ParquetFile(binary) as file:
            header = file.schema_arrow.names
            places = layout.places(header)
            return Table.collect(path, list(places), batches([header[place] for place in places.values()]), "row")
    except pyarrow.ArrowException:
        raise InputError("not a complete Parquet file with text or numbers in the columns to read") from None


@dataclass(frozen=True)
class _Form:
    skipped: int  # lines before the data
    separator: str
    width: int  # cells in a line
    places: dict[str, int]  # of each column among them
    has_header: bool


def _read_text(path: Path, layout: Layout) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        opening = list(islice(file, _HEADER_WITHIN))
        form = _find_form(opening, layout)
        return Table.collect(path, list(form.places), _batches(chain(opening[form.skipped :], file), form))


def _find_form(opening: list[str], layout: Layout) -> _Form:
    splits = [
        (number, separator, next(_reader([line[: csv.field_size_limit()]], separator), []))
        for number, line in enumerate(opening, 1)
        if line.strip(_SEPARATORS + "\r\n")
        for separator in _SEPARATORS
    ]
    wanted = (*layout.required, *layout.optional)
    for number, separator, cells in splits[: len(_SEPARATORS)]:
        if names := layout.bare([cell.strip() for cell in cells]):
            places = {name: names.index(name) for name in wanted if name in names}
            return _Form(number - 1, separator, len(names), places, has_header=False)
    # A title can name a column too, but the header names more of them.
    every = Layout(wanted, (), layout.renamed)
    number, separator, header = min(
        splits,
        key=lambda split: (len(layout.missing(split[2])), len(every.missing(split[2])), split[1] == " "),
        default=(0, ",", []),
    )
    return _Form(number, separator, len(header), layout.places(header), has_header=True)


def _reader(lines: Iterable[str], separator: str) -> Reader:
    if separator == " ":
        lines = map(str.strip, map(str.expandtabs, lines))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _batches(lines: Iterable[str], form: _Form) -> Iterator[Batch]:
    reader = _reader(chain(lines, ["\n"]), form.separator)  # only an open quote keeps this line from ending the rows
    getters, done = [itemgetter(place) for place in form.places.values()], form.skipped
    try:
        while rows := list(islice(reader, _BATCH)):
            last = rows[-1]
            numbers: Sequence[int] = range(done + 1, form.skipped + reader.line_num + 1)
            is_regular = len(numbers) == len(rows) and set(map(len, rows)) == {form.width}
            if not (is_regular and all(map(str.strip, map(getters[0], rows)))):
                numbers, rows = _regular(rows, done, form)
            yield numbers, [map(getter, rows) for getter in getters]
            done = form.skipped + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {form.skipped + reader.line_num}: {error}") from None
    if last:
        raise InputError("a quote is never closed, so the lines after it would be lost")


def _regular(rows: list[list[str]], line: int, form: _Form) -> tuple[list[int], list[list[str]]]:
    """The rows after `line` that aren't empty, each of the full width or more, and their line numbers."""
    numbers, kept = [], []
    # Spreadsheets drop empty cells at a line's end. Elsewhere, a short line has lost one that could be any.
    least = 0 if form.has_header and form.separator != " " else form.width
    for cells in rows:
        text = " ".join(cells)
        line += 1 + len(_LINE_BREAK.findall(text))
        if not text.strip():
            continue
        if len(cells) < least or "".join(cells[form.width :]).strip():
            raise InputError(f"line {line} has {len(cells)} cells, but the first has {form.width}")
        numbers.append(line)
        kept.append(cells + [""] * (form.width - len(cells)))
    return numbers, kept
