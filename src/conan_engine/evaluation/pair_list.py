"""The protocol that scores the pairs in a list."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES, Floats, Integers
from conan_engine.data import Dataset
from conan_engine.data.ids import canonical, index_of
from conan_engine.data.table import ColumnSpec
from conan_engine.data.table_files import read_table
from conan_engine.errors import InputError, Setting
from conan_engine.evaluation.breakdown import highest, worst_false_accepts
from conan_engine.evaluation.metrics import FARS, Metrics
from conan_engine.evaluation.roc import Bootstrap, Roc
from conan_engine.evaluation.vectors import Mask, unit_vectors
from conan_engine.files import PathLike
from conan_kernels.cores import usable_cores

_SIDES = ("template_1", "template_2")
_LABELS = {"1": True, "0": False, "1.0": True, "0.0": False, "-1": False, "true": True, "false": False}
_BLOCK = 1 << 20
_CACHED_VALUES = 1 << 16  # the vectors of so few pairs at a time stay in a core's cache
_MAX_THREADS = 8


class PairList:
    """Verification over listed pairs. `pairs` [2, P] has indices of the dataset's templates.

    If the dataset has no subjects, the bootstrap takes the connected components of the mated pairs as its subjects.
    """

    def __init__(self, dataset: Dataset, pairs: NDArray[np.integer], is_mated: Mask) -> None:
        self._ids = dataset.template_ids
        self._mated, self._non_mated = pairs[:, is_mated], pairs[:, ~is_mated]
        self.counts = {"mated_pairs": self._mated.shape[1], "non_mated_pairs": self._non_mated.shape[1]}
        if not all(self.counts.values()):
            raise InputError(f"the list has no {'non-mated' if self._mated.size else 'mated'} pair to measure")
        self._is_on_side = np.zeros((2, len(dataset)), np.bool_)
        self._is_on_side[0, pairs[0]] = self._is_on_side[1, pairs[1]] = True
        self._is_used = self._is_on_side.any(0)
        subjects = dataset.people if dataset.has_subjects else _components(len(dataset), self._mated)
        self._subjects = np.zeros(len(dataset), np.int32)
        self._subjects[self._is_used] = np.unique(subjects[self._is_used], return_inverse=True)[1]
        self.notes = []
        is_same_subject = self._subjects[pairs[0]] == self._subjects[pairs[1]]
        if conflicts := np.count_nonzero(is_same_subject != is_mated):
            basis = "the subjects" if dataset.has_subjects else "the mated pairs"
            self.notes.append(f"The labels of {conflicts:,} pairs contradict {basis}. The labels were used.")

    @classmethod
    def read(cls, path: PathLike, dataset: Dataset, columns: Mapping[str, str] | None = None) -> Self:
        """Reads a table of template_1, template_2 and label (1 if mated). `columns` has the file's own names.

        The header is optional, and so is the label if the dataset has subjects.
        """
        indices = index_of(dataset.template_ids)
        spec = ColumnSpec(_SIDES, ["label"], columns or {}, partial(_headerless_columns, indices))
        table = read_table(Path(path), spec)
        pairs = np.stack(
            [table.decode(side, lambda name: indices[canonical(name)], "must be in the data") for side in _SIDES]
        )
        if "label" in table.columns:
            is_mated = table.decode("label", lambda cell: _LABELS[cell.casefold()], "must be 1 or 0", np.bool_)
        elif not dataset.has_subjects:
            problem = f"{path}: no column is named label, and the data has no subjects to give it"
            raise InputError(problem, Setting("Reading.columns", {"label": "N"}))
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
                "add a role column, or give all templates one role",
                Setting("Reading.role"),
            )
        self.notes.append("The data has no roles, so the pair list's first column was taken as the gallery.")
        roles = np.where(self._is_on_side[0], ROLES.index("gallery"), ROLES.index("probe"))
        return replace(dataset, roles=roles.astype(np.int32))

    def score(self, vectors: NDArray[Any], fars: Sequence[float] = FARS, *, draws: int = 0, seed: int = 0) -> Metrics:
        """Returns the metrics of `vectors` [T, any width], in the dataset's order, with `draws` bootstrap resamples."""
        units, is_miss = unit_vectors(vectors, self._ids)
        bootstrap = Bootstrap(int(self._subjects.max()) + 1, draws, seed)
        score = partial(_scores, units, is_miss)
        roc = Roc(score(self._mated), self._subjects[self._mated[0]].astype(np.int64), bootstrap)
        blocks = np.split(self._non_mated, range(_BLOCK, self._non_mated.shape[1], _BLOCK), axis=1)
        top_scores, top_pairs = [], []
        pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
        try:
            for block, scores in zip(blocks, pool.map(score, blocks), strict=True):
                roc.add(scores, partial(self._subjects_at, block))
                top = highest(scores)
                top_scores.append(scores[top])
                top_pairs.append(block[:, top])
        finally:
            pool.shutdown(cancel_futures=True)
        worst = worst_false_accepts(np.concatenate(top_scores), np.hstack(top_pairs), self._subjects)
        return Metrics(roc.tar_at(fars), roc.curve(), int(is_miss[self._is_used].sum()), false_accepts=worst)

    def _subjects_at(self, pairs: NDArray[np.integer], indices: Integers) -> Integers:
        return np.asarray(self._subjects[pairs[:, indices]], np.int64)


def _headerless_columns(known: Mapping[str, int], cells: list[str]) -> Sequence[str] | None:
    """Returns the column names if the first line, `cells`, is a pair and not a header."""
    if len(cells) == 3 and cells[2].casefold() in _LABELS:
        return (*_SIDES, "label")
    return _SIDES if len(cells) == 2 and any(canonical(cell) in known for cell in cells) else None


def _scores(units: Floats, is_miss: Mask, pairs: NDArray[np.integer]) -> Floats:
    left, right = pairs.astype(np.intp, order="C")
    scores = np.empty(len(left), np.float32)
    step = max(1, _CACHED_VALUES // units.shape[1])
    for first in range(0, len(left), step):
        span = slice(first, first + step)
        np.vecdot(units.take(left[span], 0), units.take(right[span], 0), out=scores[span])
    scores[is_miss[left] | is_miss[right]] = -np.inf
    return scores


def _components(count: int, pairs: NDArray[np.integer]) -> Integers:
    """Labels each of `count` templates with the lowest index in its connected component."""
    roots = np.arange(count)
    while (roots[pairs[0]] != roots[pairs[1]]).any():
        ends = roots[pairs]
        np.minimum.at(roots, ends.max(0), ends.min(0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots
