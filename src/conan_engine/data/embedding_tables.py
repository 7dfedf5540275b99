"""Embeddings that are kept in a table: in one column of lists, as DeepFace and pgvector do, or in numbered columns."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers, type_fault
from conan_engine.data.row_order import OrderCheck
from conan_engine.data.scratch import stacked
from conan_engine.data.sheets import Cells, Sheet
from conan_engine.data.table import Layout, Table, TableBuilder, plain_name
from conan_engine.data.table_files import naming, open_sheet
from conan_engine.data.text_sheets import is_numbered, position_names
from conan_engine.errors import InputError

_BATCH = 1024
_USUAL_NAMES = ("embedding", "embeddings")
_LEAST_NUMBERED = 3
_NUMBERED = re.compile(r"(\D*?)\[?(\d{1,6})\]?")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_LIST = re.compile(r"\s*[\[{(][\[\s]*(np\.float|[-+]?(\.?\d|nan|inf))", re.IGNORECASE)
_NUMPY_SCALAR = re.compile(r"np\.float\d+\(([^)]*)\)")
_MISSING = ("", "nan", "null", "none", "na", "\\n")


@dataclass(frozen=True)
class _Embeddings:
    positions: list[int]  # one column of lists, or one column for each dimension
    dim: int


def read_embedding_table(path: Path, key: str | None, layout: Layout) -> tuple[NDArray[np.float32], Table | None]:
    """The matrix, and the columns of `layout` if the file has those too. An empty cell gives a row of NaN: no face."""
    label_names = {plain_name(layout.own_name(name)) for name in (*layout.required, *layout.optional)}

    def unlabelled(header: list[str]) -> list[int]:
        return [position for position, name in enumerate(header) if plain_name(name) not in label_names]

    hints = replace(layout, optional=[*layout.optional, key or "embedding"], bare=_names_by_position)
    with naming(path), open_sheet(path, hints, unlabelled) as sheet:
        found = _choose(_find_embeddings(sheet, unlabelled(sheet.header), key), key)
        has_ids = layout.required and layout.has_required(sheet.header)
        places = layout.places(sheet.header) if has_ids else {}
        builder, order = TableBuilder(places), OrderCheck(sheet, found.positions)

        def blocks() -> Iterator[NDArray[np.float64]]:
            for numbers, columns in sheet.batches([*places.values(), *found.positions, *order.positions], _BATCH):
                stop = len(places) + len(found.positions)
                builder.add(numbers, map(sheet.text, columns[: len(places)]))
                order.add(columns[stop:])
                yield _rows(sheet.unit, numbers, columns[len(places) : stop], found.dim)

        if not len(matrix := stacked(blocks())):
            raise InputError("it holds no rows")
        if not has_ids:  # its rows must line up with another file's table
            order.check()
    return matrix, builder.table(path, sheet.unit) if has_ids else None


def _names_by_position(cells: list[str]) -> Sequence[str] | None:
    """The names 1, 2, 3, ... if this first line is no header: it holds a list of numbers, or nothing but numbers."""
    is_row = len(cells) >= _LEAST_NUMBERED and all(map(_NUMBER.fullmatch, cells)) and not is_numbered(cells)
    has_list = any(cell.endswith(("]", "}")) and _list_length(cell) > 1 for cell in cells)
    return position_names(cells) if is_row or has_list else None


def _find_embeddings(sheet: Sheet, positions: list[int], key: str | None) -> dict[str, _Embeddings]:
    """Everything among these columns that could be the embeddings, by name."""
    if any(_list_length(name) > 1 for name in sheet.header):
        raise InputError("it has no header, so its first line must be data: remove the lines above the data")
    lists: dict[str, _Embeddings] = {}
    unseen, wanted = set(positions), [plain_name(key)] if key else _USUAL_NAMES
    # A column may be empty for long, so it is read until it shows a value.
    for _, columns in sheet.batches(positions, _BATCH) if positions else ():
        for position, cells in zip(positions, columns, strict=True):
            if position in unseen and not all(map(_is_missing, cells)):
                unseen.remove(position)
                is_numeric = isinstance(cells, np.ndarray) and cells.dtype != object
                if not is_numeric and (dim := next(filter(None, map(_list_length, cells)), 0)):
                    lists[sheet.header[position]] = _Embeddings([position], dim)
        if not unseen or any(plain_name(name) in wanted for name in lists):
            break
    groups = _numbered_columns(sheet.header, set(positions))
    # In a file with no header, every column is numbered, whatever it holds.
    list_positions = {found.positions[0] for found in lists.values()}
    return {name: found for name, found in groups.items() if list_positions.isdisjoint(found.positions)} | lists


def _numbered_columns(header: Sequence[str], usable: set[int]) -> dict[str, _Embeddings]:
    """The `usable` ones of columns such as e0, e1, e2, ..., by their prefix. They count from 0 or 1, without a gap."""
    groups = defaultdict[str, list[tuple[int, int]]](list)
    for position, name in enumerate(header):
        if parts := _NUMBERED.fullmatch(name):
            groups[parts[1]].append((int(parts[2]), position))
    found = {}
    for prefix, members in groups.items():
        numbers, positions = zip(*sorted(members), strict=True)
        kept = [position for position in positions if position in usable]
        if len(kept) >= _LEAST_NUMBERED and numbers[0] <= 1 and set(np.diff(numbers)) == {1}:
            found[prefix] = _Embeddings(kept, len(kept))
    return found


def _choose(candidates: dict[str, _Embeddings], key: str | None) -> _Embeddings:
    """Those named `key`, or else those with the usual name, or else the only ones."""
    if not candidates:
        raise InputError(
            "no column holds embeddings, either as lists of numbers or in columns that are numbered without a gap; "
            "if this is the table of a matrix, give the matrix's file"
        )
    listed = ", ".join(map(repr, list(candidates)[:10]))
    if key is not None and list(candidates) != [""]:
        named = [found for name, found in candidates.items() if plain_name(name) == plain_name(key)]
        if not named:
            raise InputError(f"no embeddings are named {key!r}: it has {listed}")
        return named[0]
    usual = [found for name, found in candidates.items() if plain_name(name) in _USUAL_NAMES]
    if len(chosen := usual or list(candidates.values())) > 1:
        raise InputError(f"say with --key which column holds the embeddings: it has {listed}")
    return chosen[0]


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) < 8 and cell.strip(" []{}").casefold() in _MISSING
    return not len(cell) if isinstance(cell, list | np.ndarray) else cell is None or cell != cell


def _list_length(cell: Any) -> int:
    """How many numbers a cell lists, or 0 if it is no list of numbers."""
    if isinstance(cell, str) and _LIST.match(cell):
        return len(_split_list(cell))
    if not isinstance(cell, list | np.ndarray):
        return 0
    items = _unwrapped(cell)
    return len(items) if any(isinstance(item, float | int | np.number) for item in items) else 0


def _unwrapped(cell: Any) -> Any:
    """The inner list of a cell of shape [1, D]. Any other list is returned as it is."""
    return cell[0] if len(cell) == 1 and isinstance(cell[0], list | np.ndarray) else cell


def _split_list(text: str) -> list[str]:
    """The items of [1, 2], {1,2} or [1 2], as Python, PostgreSQL and NumPy print them."""
    text = _NUMPY_SCALAR.sub(r"\1", text) if "np." in text else text
    return text.strip("[]{}() \r\n").replace(",", " ").split()


def _as_row(cell: Any) -> NDArray[Any]:
    """[D] from a list or its text, or from a list that holds only such a list."""
    if isinstance(cell, str):
        return np.array(_split_list(cell), np.float64)
    row = _unwrapped(cell)
    row = row if isinstance(row, np.ndarray) and row.dtype != object else np.array(row, np.float64)
    if row.ndim != 1:
        raise ValueError("not flat")
    return row


def _rows(unit: str, numbers: Integers, columns: list[Cells], dim: int) -> NDArray[np.float64]:
    """[len(numbers), dim] from one column of lists, or from `dim` columns of numbers."""
    rows = np.full((len(numbers), dim), np.nan)
    if len(columns) > 1:
        try:
            return np.array(columns, np.float64).T
        except (ValueError, TypeError, OverflowError):
            pass  # empty cells, decimal commas or a fault, for which each line is read by itself
    for row, number, cells in zip(rows, numbers.tolist(), zip(*columns, strict=True), strict=True):
        if len(cells) == 1 and _is_missing(cells[0]):
            continue
        try:
            values = _as_row(cells[0]) if len(cells) == 1 else np.array(list(map(_as_number, cells)))
        except (ValueError, TypeError, OverflowError, LookupError):
            is_cut = isinstance(cells[0], str) and "..." in cells[0]
            fault = "was cut short with '...' when it was saved" if is_cut else "isn't one flat list of numbers"
            raise InputError(f"{unit} {number}: the embedding {fault}") from None
        if values.dtype.kind != "f":
            raise InputError(f"{unit} {number}: the embedding {type_fault(values.dtype)}")
        if len(values) != dim:
            raise InputError(f"{unit} {number}: the embedding has {len(values):,} values, but the first has {dim:,}")
        row[:] = values
    return rows


def _as_number(cell: Any) -> float:
    return np.nan if _is_missing(cell) else float(cell.replace(",", ".") if isinstance(cell, str) else cell)
