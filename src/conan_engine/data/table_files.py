"""The one reader of tables: text, Parquet and JSON."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from conan_engine.data.row_order import OrderCheck
from conan_engine.data.sheets import Sheet, json_lines_sheet, json_sheet, parquet_sheet
from conan_engine.data.table import Layout, Table, TableBuilder
from conan_engine.data.text_sheets import Numeric, text_sheet
from conan_engine.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
"""Those of a table that is found beside a matrix."""

_OPENERS = {".parquet": parquet_sheet, ".pq": parquet_sheet, ".json": json_sheet}
_OPENERS |= {".jsonl": json_lines_sheet, ".ndjson": json_lines_sheet}
SHEET_SUFFIXES = (".csv", ".tsv", ".txt", *_OPENERS)

_BATCH = 1 << 16


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before the message of any fault that the block finds in it."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path}: it isn't UTF-8 text: save it in UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None


def open_sheet(path: Path, layout: Layout, numeric: Numeric | None = None) -> AbstractContextManager[Sheet]:
    """Opens Parquet or JSON by its suffix, and any other file as text. Only text needs `layout` and `numeric`."""
    if not path.exists():
        raise InputError("no such file")
    opener = _OPENERS.get(path.suffix.lower())
    return opener(path) if opener else text_sheet(path, layout, numeric)


def read_table(path: Path, layout: Layout, *, aligned: bool = False) -> Table:
    """`aligned` is for a table whose lines must be in the order of a matrix's rows."""
    with naming(path), open_sheet(path, layout) as sheet:
        return collect(path, sheet, layout, aligned=aligned)


def collect(path: Path, sheet: Sheet, layout: Layout, *, aligned: bool = False) -> Table:
    """The columns of `layout`, from an open file."""
    places = layout.places(sheet.header)
    builder, order = TableBuilder(places), OrderCheck(sheet, places.values()) if aligned else None
    for numbers, columns in sheet.batches([*places.values(), *(order.positions if order else ())], _BATCH):
        builder.add(numbers, map(sheet.text, columns[: len(places)]))
        if order:
            order.add(columns[len(places) :])
    if order:
        order.check()
    return builder.table(path, sheet.unit)
