"""The one reader of tables: text, Parquet and JSON."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np

from conan_engine.data.sheets import Sheet, json_lines_sheet, json_sheet, parquet_sheet
from conan_engine.data.table import Layout, Table, TableBuilder
from conan_engine.data.text_sheets import Numeric, text_sheet
from conan_engine.errors import InputError
from conan_engine.templates import Integers

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
"""Those of a table that is found beside a matrix."""

_OPENERS = {".parquet": parquet_sheet, ".pq": parquet_sheet, ".json": json_sheet}
_OPENERS |= {".jsonl": json_lines_sheet, ".ndjson": json_lines_sheet}
SHEET_SUFFIXES = (".csv", ".tsv", ".txt", *_OPENERS)

_BATCH = 1 << 16
_PANDAS_INDEX = re.compile(r"|Unnamed: \d+|__index_level_0__")
_RESET_INDEX = ("index", "level_0")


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
    """By the file's suffix. Any other than Parquet's and JSON's is text, for which `text_sheet` takes the rest."""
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
    builder, index = TableBuilder(places), _index_column(sheet.header, places) if aligned else None
    labels: list[Integers] = []
    for numbers, columns in sheet.batches([*places.values(), *([] if index is None else [index])], _BATCH):
        builder.add(numbers, map(sheet.text, columns[: len(places)]))
        with suppress(ValueError, TypeError, OverflowError):  # an index of names or dates says nothing of the order
            labels += [np.array(column, np.int64) for column in columns[len(places) :]]
    table = builder.table(path, sheet.unit)
    if index is not None and labels and sum(map(len, labels)) == len(table):
        _require_first_order(table, np.concatenate(labels), sheet.header[index])
    elif aligned and sheet.is_reversed:
        _require_first_order(table, -table.lines, "")
    return table


def _index_column(header: Sequence[str], used: dict[str, int]) -> int | None:
    """Where pandas wrote its index: first in a text file, and last in Parquet."""
    for position, name in enumerate(header):
        is_index = _PANDAS_INDEX.fullmatch(name) or name in _RESET_INDEX
        if is_index and (name or not position) and position not in used.values():
            return position
    return None


def _require_first_order(table: Table, labels: Integers, name: str) -> None:
    """Refuses an index that shows that the table was sorted or shuffled. Filtering and concatenating keep the order."""
    steps = np.diff(labels)
    if (steps >= 0).all():
        return
    is_concatenated = labels[0] in (0, 1) and ((steps == 1) | (labels[1:] == labels[0])).all()
    # A column that is named `index` may also be the user's own, such as a frame's number in its video.
    is_own = name in _RESET_INDEX and not np.array_equal(np.sort(labels), np.arange(len(labels)))
    if not (is_concatenated or is_own):
        table.refuse(
            int(np.argmax(steps < 0)) + 1,
            "the table's index is out of order, so it was sorted or shuffled and may no longer line up with the rows: "
            "sort it by that index, or if the rows were reordered with it, save it without one (index=False)",
        )
