"""The templates of a file, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.data.table import Column
from conan_engine.errors import InputError
from conan_engine.templates import ROLES, Integers
from conan_kernels.status import MIN_MAGNITUDE

_CHUNK_VALUES = 1 << 24
_NO_SUBJECT = {"-", "-1", "?", "#n/a", "n/a", "na", "nan", "none", "null", "unknown"}


@dataclass(frozen=True, eq=False)
class Dataset:
    """T templates, in order of first appearance. Rows stay in `matrix`, usually on disk, until they are read."""

    matrix: NDArray[np.floating[Any]]  # [rows, D]
    places: Integers  # [sum(lengths)]: the rows of template 0 in `matrix`, then those of template 1, ...
    lengths: Integers  # [T]; 0 where the extractor found no face
    template_ids: NDArray[np.str_]  # [T]
    roles: NDArray[np.int32]  # [T]
    subject_ids: NDArray[np.str_] | None = None  # [T]
    media: Integers | None = None  # [rows]: each row's photo or video, as a number that no other template has
    scores: NDArray[np.float32] | None = None  # [rows]: the detector's confidence
    images: Column | None = None  # [rows]: image paths
    fingerprint: int | None = None  # where the rows are vectors that a checkpoint made

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def dim(self) -> int:
        return int(self.matrix.shape[1])

    @cached_property
    def offsets(self) -> Integers:
        """[T + 1]: where each template starts in `places`."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @cached_property
    def owners(self) -> Integers:
        """[sum(lengths)]: the template of each of `places`."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def people(self) -> Integers:
        """[T]: each template's subject, numbered from 0."""
        if self.subject_ids is None:
            raise InputError("the data has no subject_id column, which training and evaluation need")
        return np.unique(self.subject_ids, return_inverse=True)[1]

    def shared_people(self, other: Dataset) -> int:
        """How many subject ids are in both."""
        if self.subject_ids is None or other.subject_ids is None:
            return 0
        return len(np.intersect1d(self.subject_ids, other.subject_ids))

    def subject_doubts(self) -> list[str]:
        """Sentences on subject ids that may not mean what they say. At most one of each kind."""
        doubts, spellings = {}, dict[str, str]()
        for name in [] if self.subject_ids is None else np.unique(self.subject_ids).tolist():
            plain = name.casefold().removesuffix(".0")
            if plain in _NO_SUBJECT:
                doubts["unknown"] = f"All templates of the subject {name!r} count as one person's."
            if (twin := spellings.setdefault(plain.lstrip("0") if plain.isdecimal() else plain, name)) != name:
                doubts["twins"] = f"The subjects {twin!r} and {name!r} count as two people."
        return list(doubts.values())

    def with_role(self, role: str) -> Integers:
        """The indices of the "probe" or "gallery" templates."""
        return np.flatnonzero(self.roles == ROLES.index(role))

    def select(self, indices: Integers) -> Dataset:
        """The templates at `indices`, over the same matrix."""
        lengths = self.lengths[indices]
        shifts = self.offsets[indices] - (np.cumsum(lengths) - lengths)
        places = self.places[np.arange(lengths.sum()) + np.repeat(shifts, lengths)]
        subject_ids = None if self.subject_ids is None else self.subject_ids[indices]
        ids, roles = self.template_ids[indices], self.roles[indices]
        return replace(self, places=places, lengths=lengths, template_ids=ids, roles=roles, subject_ids=subject_ids)

    def with_faces(self) -> Dataset:
        """Without the rows that mark a missing face: one that is all NaN, and those of a template that is all zero.

        Every template stays, some with no rows.
        """
        kept = []
        for _, chunk in self.chunks():
            is_face = np.ones(len(chunk.places), np.bool_)
            has_signal = np.abs(self.matrix[chunk.places, 0]) > MIN_MAGNITUDE  # the first value settles most rows
            doubtful = np.flatnonzero(~has_signal)
            rows = self.matrix[chunk.places[doubtful]]
            is_face[doubtful] = ~np.isnan(rows).all(1)
            has_signal[doubtful] = is_face[doubtful] & ~(np.abs(rows) <= MIN_MAGNITUDE).all(1)
            kept.append(is_face & np.isin(chunk.owners, chunk.owners[has_signal]))
        keep = np.concatenate(kept)
        return replace(self, places=self.places[keep], lengths=np.bincount(self.owners[keep], minlength=len(self)))

    def without_empty(self) -> Dataset:
        return self if self.lengths.all() else self.select(np.flatnonzero(self.lengths))

    def rows(self) -> NDArray[np.floating[Any]]:
        """Reads the rows, packed: [sum(lengths), D], in the file's own type."""
        return np.asarray(self.matrix[self.places])

    def chunks(self, max_values: int = _CHUNK_VALUES) -> Iterator[tuple[slice, Dataset]]:
        """Consecutive runs of templates with at most `max_values` numbers each. A larger template comes alone."""
        first = 0
        while first < len(self):
            fitting = int(np.searchsorted(self.offsets, self.offsets[first] + max_values // self.dim, "right")) - 1
            stop = max(fitting, first + 1)
            yield slice(first, stop), self.select(np.arange(first, stop))
            first = stop
