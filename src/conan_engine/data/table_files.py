"""The one reader of tables: text as programs and spreadsheets save it, and Parquet."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from conan_engine.data.table import Batch, Layout, Table
from conan_engine.errors import InputError, needs_extra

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


def _read_text(path: Path, layout: Layout) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        opening = list(islice(file, _HEADER_WITHIN))
        skipped, separator, width, places = _find_columns(opening, layout)
        lines: Iterable[str] = chain(opening[skipped:], file)
        if separator == " ":
            lines = map(str.strip, map(str.expandtabs, lines))
        return Table.collect(path, list(places), _batches(lines, separator, skipped, width, list(places.values())))


def _find_columns(opening: list[str], layout: Layout) -> tuple[int, str, int, dict[str, int]]:
    """How many lines come before the data, the separator, the cells in a line, and each column's place among them."""
    splits = [
        (number, separator, _split(line, separator))
        for number, line in enumerate(opening, 1)
        if line.strip(_SEPARATORS + "\r\n")
        for separator in _SEPARATORS
    ]
    if splits:
        for number, separator, cells in splits[: len(_SEPARATORS)]:
            if names := layout.bare([cell.strip() for cell in cells]):
                wanted = (*layout.required, *layout.optional)
                return number - 1, separator, len(names), {name: names.index(name) for name in wanted if name in names}
    # A title can name a column too, but the header names more of them.
    number, separator, header = max(
        splits,
        key=lambda split: (-len(layout.missing(split[2])), _count_named(layout, split[2]), split[1] != " "),
        default=(0, ",", []),
    )
    return number, separator, len(header), layout.places(header)


def _count_named(layout: Layout, header: list[str]) -> int:
    every = Layout((*layout.required, *layout.optional), (), layout.renamed)
    return len(every.required) - len(every.missing(header))


def _split(line: str, separator: str) -> list[str]:
    line = line.expandtabs().strip() if separator == " " else line
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


def _batches(lines: Iterable[str], separator: str, skipped: int, width: int, places: Sequence[int]) -> Iterator[Batch]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    getters, done = [itemgetter(place) for place in places], skipped
    try:
        while rows := list(islice(reader, _BATCH)):
            numbers: Sequence[int] = range(done + 1, skipped + reader.line_num + 1)
            is_regular = len(numbers) == len(rows) and set(map(len, rows)) == {width}
            if not (is_regular and all(map(str.strip, map(getters[0], rows)))):
                numbers, rows = _regular(rows, done, width)
            yield numbers, [map(getter, rows) for getter in getters]
            done = skipped + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {skipped + reader.line_num}: {error}") from None


def _regular(rows: list[list[str]], line: int, width: int) -> tuple[list[int], list[list[str]]]:
    """The rows after `line` that aren't empty, each of `width` cells or more, and their line numbers."""
    numbers, kept = [], []
    for cells in rows:
        text = " ".join(cells)
        line += 1 + len(_LINE_BREAK.findall(text))
        if "".join(cells[width:]).strip():
            raise InputError(f"line {line} has {len(cells)} cells, but the first has {width}")
        if text.strip():
            numbers.append(line)
            kept.append(cells + [""] * (width - len(cells)))
    return numbers, kept
