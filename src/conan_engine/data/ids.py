"""Ids of templates, subjects and media. They are text, and two that differ only in Unicode normal form are one id."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[Any]
"""An array of text: see `id_array`."""

canonical = partial(unicodedata.normalize, "NFC")
"""Returns the form in which ids are compared. They are shown as they were first spelled."""

ESCAPED_COLUMN = "escaped_ids"
"""A table whose ids went through `spreadsheet_safe` has "yes" in this column."""

_MAX_LENGTH = 1000
_INVISIBLE = re.compile("[\\xad\\u200b\\u200e\\u200f\\u202a-\\u202e\\u2060\\ufeff]")
# Where the list separator is a semicolon or a tab, a spreadsheet starts a cell there, even inside quotes.
_CELL_START, _NEEDS_APOSTROPHE = r"(^|[;\t\r\n])", r"""(?='|[ "]*[=+\-@])"""
_TO_ESCAPE, _ESCAPED = (re.compile(_CELL_START + mark + _NEEDS_APOSTROPHE) for mark in ("", "'"))
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")


def as_text(cell: Any) -> str:
    """Returns a value as a CSV file would have it: 240.0 is 240, and None and NaN are empty."""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, float):
        return "" if cell != cell else str(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def id_array(ids: Sequence[str]) -> Ids:
    """Returns fixed-width NumPy text, or an array of Python strings where one long id would waste much memory."""
    padded_size = max(map(len, ids), default=0) * len(ids)
    is_uneven = padded_size > 4 * sum(map(len, ids)) + (1 << 20)
    return np.array(ids, object if is_uneven else np.str_)


def index_of(ids: Ids) -> dict[str, int]:
    """Returns each id's index, by its canonical form."""
    return {canonical(name): index for index, name in enumerate(ids.tolist())}


def first_spellings(ids: Iterable[str]) -> list[str]:
    """Returns the same ids, each in the first of its spellings."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(canonical(name), name) for name in ids]


def visible_form(name: str) -> str:
    """Returns the same text for two ids that differ only in invisible marks or kinds of space."""
    return _INVISIBLE.sub("", canonical(name)).replace("\xa0", " ")


def spreadsheet_safe(name: str) -> str:
    """Returns an id with an apostrophe wherever a spreadsheet would start to run it as a formula.

    An apostrophe that is there already gets another, so that the added ones can always be taken off again.
    """
    return _TO_ESCAPE.sub(r"\1'", name)


def unescaped(cell: str) -> str:
    """Undoes `spreadsheet_safe`. An apostrophe that it can't have added stays."""
    return _ESCAPED.sub(r"\1", cell)


def fault_of_id(name: str) -> str | None:
    """Returns why this text can't be an id, or None if it can."""
    if not name:
        return "is empty"
    # A vectors file holds ids as NumPy text, which is as wide as its longest value and drops trailing NULs.
    if len(name) > _MAX_LENGTH:
        return f"is longer than {_MAX_LENGTH} characters"
    if "\0" in name:
        return "holds a NUL character"
    if "+" in name and _ROUNDED_NUMBER.fullmatch(name):
        return f"is {name}, a long number that was rounded and may now equal another: save the column as text"
    return None
