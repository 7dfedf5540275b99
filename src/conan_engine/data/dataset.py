"""The templates of a file, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES, Integers
from conan_engine.data.file_array import Stored
from conan_engine.data.ids import Ids, canonical
from conan_engine.data.table import Column
from conan_engine.errors import InputError
from conan_engine.templates import chunk_bounds, zero_rows
from conan_kernels.status import MIN_MAGNITUDE

NO_ROLE = -1

_CHUNK_VALUES = 1 << 24
_NO_SUBJECT = {"-", "-1", "?", "#n/a", "n/a", "na", "nan", "none", "null", "unknown"}


@dataclass(frozen=True, eq=False)
class Dataset:
    """T templates, in order of first appearance. Rows stay in `matrix`, usually on disk, until they are read."""

    matrix: Stored  # [rows, D]
    row_indices: Integers  # [sum(lengths)]: the rows of template 0 in `matrix`, then those of template 1, ...
    lengths: Integers  # [T]; 0 where the extractor found no face
    template_ids: Ids  # [T]
    roles: NDArray[np.int32]  # [T]; all NO_ROLE where the file has none and none were needed
    subject_ids: Ids | None = None  # [T]; "" where a template's subject is unknown
    media: Integers | None = None  # [rows]: each row's photo or video, as a number that no other template has
    scores: NDArray[np.float32] | None = None  # [rows]: the detector's confidence
    images: Column | None = None  # [rows]: image paths
    fingerprint: int | None = None  # where the rows are vectors that a checkpoint made
    # Where there are several galleries: each one's template ids, by its name.
    galleries: Mapping[str, frozenset[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def dim(self) -> int:
        return int(self.matrix.shape[1])

    @property
    def has_roles(self) -> bool:
        return NO_ROLE not in self.roles

    @property
    def has_subjects(self) -> bool:
        """Whether every template's subject is known."""
        return self.subject_ids is not None and not (self.subject_ids == "").any()

    @cached_property
    def offsets(self) -> Integers:
        """[T + 1]: where each template starts in `row_indices`."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @cached_property
    def template_of_row(self) -> Integers:
        """[sum(lengths)]: the template of each of `row_indices`."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def people(self) -> Integers:
        """[T]: each template's subject, numbered from 0."""
        if self.subject_ids is None:
            raise InputError("the data has no subject_id column, which training and evaluation need")
        if not self.has_subjects:
            name = str(self.template_ids[np.argmax(self.subject_ids == "")])
            raise InputError(f"template {name!r} has no subject, which training and evaluation need")
        return np.unique(self.subject_ids, return_inverse=True)[1]

    def subjects(self) -> list[str]:
        """The known subject ids, each once, in order."""
        return [] if self.subject_ids is None else sorted(set(self.subject_ids.tolist()) - {""})

    def shared_people(self, other: Dataset) -> int:
        """How many subject ids are in both."""
        return len(set(map(canonical, self.subjects())).intersection(map(canonical, other.subjects())))

    def subject_doubts(self) -> list[str]:
        """Sentences on subject ids that may not mean what they say. At most one of each kind."""
        doubts, spellings = {}, dict[str, str]()
        for name in self.subjects():
            plain = name.casefold().removesuffix(".0")
            if plain in _NO_SUBJECT:
                doubts["unknown"] = f"All templates of the subject {name!r} count as one person's."
            if (twin := spellings.setdefault(plain.lstrip("0") if plain.isdecimal() else plain, name)) != name:
                doubts["twins"] = f"The subjects {twin!r} and {name!r} count as two people."
        return list(doubts.values())

    def with_role(self, role: str) -> Integers:
        """The indices of the "probe" or "gallery" templates."""
        if not self.has_roles:
            advice = "add a role column (see --column), or give --gallery-list and --probe-list"
            raise InputError(f"the data has no roles, so its probes can't be told from its gallery: {advice}")
        return np.flatnonzero(self.roles == ROLES.index(role))

    def select(self, indices: Integers) -> Dataset:
        """The templates at `indices`, over the same matrix."""
        lengths = self.lengths[indices]
        shifts = self.offsets[indices] - (np.cumsum(lengths) - lengths)
        row_indices = self.row_indices[np.arange(lengths.sum()) + np.repeat(shifts, lengths)]
        subject_ids = None if self.subject_ids is None else self.subject_ids[indices]
        ids, roles = self.template_ids[indices], self.roles[indices]
        return replace(
            self, row_indices=row_indices, lengths=lengths, template_ids=ids, roles=roles, subject_ids=subject_ids
        )

    def with_faces(self) -> Dataset:
        """Without the rows that mark a missing face: those that are all NaN or all zero.

        A template with no magnitude above 1e-6 loses all its rows. Every template stays, some with no rows.
        """
        keep = np.concatenate([_faces(chunk) for _, chunk in self.chunks()])
        if keep.all():
            return self
        return replace(
            self,
            row_indices=self.row_indices[keep],
            lengths=np.bincount(self.template_of_row[keep], minlength=len(self)),
        )

    def in_memory(self) -> Dataset:
        """The same templates over a matrix that holds only their rows, packed."""
        media = None if self.media is None else self.media[self.row_indices]
        return Dataset(
            self.rows(), np.arange(len(self.row_indices)), self.lengths, self.template_ids, self.roles, None, media
        )

    def sample_rows(self, most: int = 4096) -> NDArray[np.float64]:
        """Rows from all over the data, for a check of the whole. Zero and non-finite rows are left out."""
        rows = self.matrix[self.row_indices[:: len(self.row_indices) // most + 1]]
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32)
        return np.asarray(rows[np.isfinite(rows).all(1) & ~zero_rows(rows)], np.float64)

    def without_empty(self) -> Dataset:
        return self if self.lengths.all() else self.select(np.flatnonzero(self.lengths))

    def rows(self) -> NDArray[np.floating[Any]]:
        """Reads the rows, packed: [sum(lengths), D], in the file's own type. They may be a read-only view."""
        row_indices = self.row_indices
        if not len(row_indices) or (np.diff(row_indices) != 1).any():
            return np.asarray(self.matrix[row_indices])
        rows = np.asarray(self.matrix[row_indices[0] : row_indices[-1] + 1])
        rows.flags.writeable = rows.flags.owndata
        return rows

    def chunks(self, max_values: int = _CHUNK_VALUES) -> Iterator[tuple[slice, Dataset]]:
        """Consecutive runs of templates with at most `max_values` numbers each. A larger template comes alone."""
        for first, stop in chunk_bounds(self.offsets, max_values // self.dim):
            yield slice(first, stop), self.select(np.arange(first, stop))


def _faces(chunk: Dataset) -> NDArray[np.bool_]:
    """[sum(lengths)]: which rows `with_faces` keeps."""
    rows = chunk.rows()
    is_face, has_signal = np.ones(len(rows), np.bool_), np.abs(rows[:, 0]) > MIN_MAGNITUDE
    doubtful = np.flatnonzero(~has_signal)  # the first value settles most rows
    if not len(doubtful):
        return is_face
    rows = rows[doubtful]
    is_face[doubtful] = ~(np.isnan(rows).all(1) | zero_rows(rows))
    has_signal[doubtful] = is_face[doubtful] & ~(np.abs(rows) <= MIN_MAGNITUDE).all(1)
    return is_face & np.isin(chunk.template_of_row, chunk.template_of_row[has_signal])
