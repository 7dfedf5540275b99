"""The protocol that scores the pairs in a list."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES, Integers
from conan_engine.data import Dataset
from conan_engine.data.ids import canonical, index_of
from conan_engine.data.table import Layout
from conan_engine.data.table_files import read_table
from conan_engine.errors import InputError
from conan_engine.evaluation.bootstrap import Bootstrap
from conan_engine.evaluation.metrics import FARS, Metrics
from conan_engine.evaluation.roc import Roc, Scores
from conan_engine.evaluation.vectors import directions
from conan_engine.files import PathLike

_SIDES = ("template_1", "template_2")
_LABELS = {"1": True, "0": False, "1.0": True, "0.0": False, "-1": False, "true": True, "false": False}
_BLOCK = 1 << 20
_CACHED_VALUES = 1 << 16  # the vectors of so few pairs at a time stay in a core's cache
_MOST_THREADS = 8


class PairList:
    """`pairs` [2, P] has indices into the dataset. Where it has no subjects, mated pairs join templates into people."""

    def __init__(self, dataset: Dataset, pairs: NDArray[np.integer], is_mated: NDArray[np.bool_]) -> None:
        self._ids, self._mated, self._non_mated = dataset.template_ids, pairs[:, is_mated], pairs[:, ~is_mated]
        self.mated_pairs, self.non_mated_pairs = self._mated.shape[1], self._non_mated.shape[1]
        if not (self.mated_pairs and self.non_mated_pairs):
            raise InputError(f"the list has no {'non-mated' if self.mated_pairs else 'mated'} pair to measure")
        self._is_on_side = np.zeros((2, len(dataset)), np.bool_)
        self._is_on_side[0, pairs[0]] = self._is_on_side[1, pairs[1]] = True
        self._is_used = self._is_on_side.any(0)
        people = dataset.people if dataset.has_subjects else _joined(len(dataset), self._mated)
        self._people = np.zeros(len(dataset), np.int32)
        self._people[self._is_used] = np.unique(people[self._is_used], return_inverse=True)[1]
        self.notes = []
        if at_odds := np.count_nonzero((self._people[pairs[0]] == self._people[pairs[1]]) != is_mated):
            basis = "the subjects" if dataset.has_subjects else "the mated pairs"
            self.notes.append(f"The labels of {at_odds:,} pairs contradict {basis}. The labels were used.")

    @classmethod
    def read(cls, path: PathLike, dataset: Dataset, columns: Mapping[str, str] | None = None) -> PairList:
        """A table of template_1, template_2 and label (1 if mated), with a header or without. Subjects can stand in
        for the label. `columns` has the file's own names."""
        places = index_of(dataset.template_ids)
        table = read_table(Path(path), Layout(_SIDES, ["label"], columns or {}, partial(_bare_columns, places)))
        pairs = np.stack(
            [table.decode(side, lambda name: places[canonical(name)], "must be in the data") for side in _SIDES]
        )
        if "label" in table.columns:
            is_mated = table.decode("label", lambda cell: _LABELS[cell.casefold()], "must be 1 or 0", np.bool_)
        elif not dataset.has_subjects:
            fault = "no column is named label, and the data has no subjects to give it"
            raise InputError(f"{path}: {fault} (--column label=N gives its name or position)")
        else:
            is_mated = dataset.people[pairs[0]] == dataset.people[pairs[1]]
        del table
        return cls(dataset, pairs, is_mated)

    def with_roles(self, dataset: Dataset) -> Dataset:
        """Gives roles to data that has none: the list's first column is the gallery, and all others are probes."""
        if (is_on_both := self._is_on_side.all(0)).any():
            name = str(self._ids[is_on_both.argmax()])
            raise InputError(
                f"the data has no roles, and the pair list can't give them, as {name!r} is in both of its columns: "
                "add a role column, or give all templates one role with --role"
            )
        self.notes.append("The data has no roles, so the pair list's first column was taken as the gallery.")
        roles = np.where(self._is_on_side[0], ROLES.index("gallery"), ROLES.index("probe"))
        return replace(dataset, roles=roles.astype(np.int32))

    @property
    def counts(self) -> dict[str, int]:
        return {"mated_pairs": self.mated_pairs, "non_mated_pairs": self.non_mated_pairs}

    def score(self, vectors: NDArray[Any], fars: Sequence[float] = FARS, *, draws: int = 0, seed: int = 0) -> Metrics:
        """`vectors` [T, any width] are in the dataset's order. `draws` is the size of the bootstrap."""
        units, is_miss = directions(vectors, self._ids)
        bootstrap = Bootstrap(int(self._people.max()) + 1, draws, seed)
        roc = Roc(_scores(units, is_miss, self._mated), self._people[self._mated[0]].astype(np.int64), bootstrap)
        blocks = np.split(self._non_mated, range(_BLOCK, self.non_mated_pairs, _BLOCK), axis=1)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            for block, scores in zip(blocks, pool.map(partial(_scores, units, is_miss), blocks), strict=True):
                roc.add(scores, partial(self._people_at, block))
        finally:
            pool.shutdown(cancel_futures=True)
        return Metrics(roc.figures(fars), roc.curve(), int(is_miss[self._is_used].sum()))

    def _people_at(self, pairs: NDArray[np.integer], places: Integers) -> Integers:
        return np.asarray(self._people[pairs[:, places]], np.int64)


def _bare_columns(known: Mapping[str, int], cells: list[str]) -> Sequence[str] | None:
    if len(cells) == 3 and cells[2].casefold() in _LABELS:
        return (*_SIDES, "label")
    return _SIDES if len(cells) == 2 and any(canonical(cell) in known for cell in cells) else None


def _scores(units: NDArray[np.float32], is_miss: NDArray[np.bool_], pairs: NDArray[np.integer]) -> Scores:
    left, right = pairs.astype(np.intp, order="C")
    scores, step = np.empty(len(left), np.float32), max(1, _CACHED_VALUES // units.shape[1])
    for first in range(0, len(left), step):
        span = slice(first, first + step)
        np.vecdot(units.take(left[span], 0), units.take(right[span], 0), out=scores[span])
    scores[is_miss[left] | is_miss[right]] = -np.inf
    return scores


def _joined(count: int, pairs: NDArray[np.integer]) -> Integers:
    """[count]: for each template, the lowest one that a chain of pairs leads to."""
    roots = np.arange(count)
    while (roots[pairs[0]] != roots[pairs[1]]).any():
        ends = roots[pairs]
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots
