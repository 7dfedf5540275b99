"""Notices a table that pandas sorted or shuffled, by the index that it saved with it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np

from conan_engine.arguments import Integers
from conan_engine.data.sheets import Cells, Sheet
from conan_engine.errors import InputError

_UNNAMED = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_RESET = ("index", "level_0")


class OrderCheck:
    """For a table whose lines must be in the order of another file's rows. Feed it the columns at `positions`."""

    def __init__(self, sheet: Sheet, used: Collection[int]) -> None:
        # In text, an index comes before the other columns. Saving a table again adds another.
        leading = takewhile(lambda name: _UNNAMED.fullmatch(name) or name in _RESET, sheet.header)
        found = {*range(len(list(leading))), *map(sheet.header.index, sheet.index_columns)}
        self._sheet, self.positions = sheet, sorted(found.difference(used))
        self._labels: dict[int, list[Integers]] = {position: [] for position in self.positions}

    def add(self, columns: Sequence[Cells]) -> None:
        for position, cells in zip(self.positions, columns, strict=True):
            try:
                self._labels[position].append(np.array(cells, np.int64))
            except (KeyError, ValueError, TypeError, OverflowError):  # names or dates say nothing of the order
                self._labels.pop(position, None)

    def check(self) -> None:
        remedy = "save it with index=False"
        is_out_of_order = self._sheet.is_reversed
        for position, parts in self._labels.items():
            name = self._sheet.header[position]
            is_named = not (_UNNAMED.fullmatch(name) or name.startswith("__index"))
            if parts and _is_shuffled(np.concatenate(parts), is_named):
                is_out_of_order = True
                remedy = f"drop the column {name!r}" if name and name not in self._sheet.index_columns else remedy
        if is_out_of_order:
            raise InputError(
                "its index is out of order, as after sorting or shuffling, so its lines may not match the other file's "
                f"rows. If only this file was reordered, sort it by that index. If they do match, {remedy}"
            )


def _is_shuffled(labels: Integers, is_named: bool) -> bool:
    """Filtering a table keeps its index rising, and concatenating whole tables makes it start again."""
    steps = np.diff(labels)
    if (steps >= 0).all() or (labels[0] in (0, 1) and ((steps == 1) | (labels[1:] == labels[0])).all()):
        return False
    # A named column with repeats is the user's own, such as each frame's number in its video.
    return not is_named or len(np.unique(labels)) == len(labels)
