"""The templates of a data file, whatever its format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES, Integers
from conan_engine.data.arrays import Matrix
from conan_engine.data.ids import Ids, canonical
from conan_engine.data.table import Column
from conan_engine.errors import InputError, MissingSubjectError, Setting
from conan_engine.tails import NonMatedTails
from conan_engine.templates import chunk_bounds, zero_rows
from conan_kernels.status import MIN_MAGNITUDE

NO_ROLE = -1
PLACEHOLDERS = {"-", "-1", "?", "#n/a", "n/a", "na", "nan", "none", "null", "unknown"}

_CHUNK_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class Dataset:
    """T templates, in order of first appearance. Rows stay in `matrix`, usually on disk, until they are read."""

    matrix: Matrix  # [rows, D]
    row_indices: Integers  # [sum(lengths)]: the rows of template 0 in `matrix`, then those of template 1, ...
    lengths: Integers  # [T]; 0 where the extractor found no face
    template_ids: Ids  # [T]
    roles: NDArray[np.int32]  # [T]; all NO_ROLE where the file has none and none were needed
    subject_ids: Ids | None = None  # [T]; "" where a template's subject is unknown
    media: Integers | None = None  # [rows]: a number for each photo or video; no two templates of a file share one
    scores: NDArray[np.float32] | None = None  # [rows]: the detector's confidence
    images: Column | None = None  # [rows]: image paths
    fingerprint: int | None = None  # the checkpoint's, if the rows are its finished vectors
    galleries: Mapping[str, frozenset[str]] = field(default_factory=dict)  # if there are several: their template ids
    extractor_hash: str | None = None  # in lower case; it identifies the extractor that made the rows
    has_unhashed_rows: bool = False  # whether that column has empty cells, whose rows may be any extractor's
    non_mated_tails: NonMatedTails | None = None  # the checkpoint's, if a vectors file records them

    @classmethod
    def grouped(cls, matrix: Matrix, templates: NDArray[np.integer], ids: Ids, *labels: Any, **more: Any) -> Self:
        """Returns the dataset in which row i belongs to `ids[templates[i]]`. The other arguments are its fields."""
        lengths = np.bincount(templates, minlength=len(ids))
        return cls(matrix, np.argsort(templates, kind="stable"), lengths, ids, *labels, **more)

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
        return np.unique(self.require_subjects(), return_inverse=True)[1]

    def require_subjects(self) -> Ids:
        """Returns `subject_ids`, after refusing data in which any is unknown."""
        if self.subject_ids is None:
            raise MissingSubjectError(
                "there is no subject_id column, which evaluation and labelled training need",
                Setting("Reading.columns"),
            )
        if not self.has_subjects:
            name = self.first_id(self.subject_ids == "")
            raise MissingSubjectError(f"template {name!r} has no subject, which evaluation and labelled training need")
        return self.subject_ids

    def first_id(self, mask: NDArray[np.bool_]) -> str:
        """Returns the id of the first template for which `mask` [T] is true."""
        return str(self.template_ids[mask.argmax()])

    def subjects(self) -> list[str]:
        """Returns the distinct known subject ids, sorted."""
        return [] if self.subject_ids is None else sorted(set(self.subject_ids.tolist()) - {""})

    def shared_subjects(self, other: Self) -> int:
        """Returns how many subject ids are in both datasets."""
        return len(set(map(canonical, self.subjects())).intersection(map(canonical, other.subjects())))

    def subject_warnings(self) -> list[str]:
        """Returns up to two warnings: of a subject id that looks like a placeholder, and of two that look alike."""
        warnings, spellings = {}, dict[str, str]()
        for name in self.subjects():
            plain = name.casefold().removesuffix(".0")
            if plain in PLACEHOLDERS:
                warnings["placeholder"] = f"All templates of the subject {name!r} count as one person's."
            if (other := spellings.setdefault(plain.lstrip("0") if plain.isdecimal() else plain, name)) != name:
                warnings["alike"] = f"The subjects {other!r} and {name!r} count as two people."
        return list(warnings.values())

    def with_role(self, role: str) -> Integers:
        """Returns the indices of the "probe" or "gallery" templates."""
        if not self.has_roles:
            fault = "the data has no roles, so its probes can't be told from its gallery: add a role column, or lists"
            raise InputError(
                fault, Setting("Reading.columns"), Setting("Reading.gallery_lists"), Setting("Reading.probe_lists")
            )
        return np.flatnonzero(self.roles == ROLES.index(role))

    def select(self, indices: Integers) -> Self:
        """Returns the templates at `indices`, over the same matrix."""
        lengths = self.lengths[indices]
        shifts = self.offsets[indices] - (np.cumsum(lengths) - lengths)
        return replace(
            self,
            row_indices=self.row_indices[np.arange(lengths.sum()) + np.repeat(shifts, lengths)],
            lengths=lengths,
            template_ids=self.template_ids[indices],
            roles=self.roles[indices],
            subject_ids=None if self.subject_ids is None else self.subject_ids[indices],
        )

    def rows_of(self, index: int) -> Integers:
        """Returns the indices in `matrix` of one template's rows."""
        return self.row_indices[self.offsets[index] : self.offsets[index + 1]]

    def with_rows(self, indices: Integers, rows: Sequence[Integers]) -> Self:
        """Returns the templates at `indices`, each with its entry of `rows` in place of its own row indices."""
        lengths = np.array([len(one) for one in rows])
        return replace(self.select(indices), row_indices=np.concatenate(rows), lengths=lengths)

    def media_of(self, rows: Integers) -> Integers:
        """Returns the medium of each of these matrix rows. Without media ids, every row is a photo of its own."""
        return rows if self.media is None else self.media[rows]

    def with_faces(self) -> Self:
        """Returns the dataset without the rows that mark a missing face: those that are all NaN or all zero.

        A template with no magnitude above 1e-6 loses all its rows. Every template stays, some with no rows.
        """
        keep = np.concatenate([_face_mask(chunk) for _, chunk in self.chunks()])
        if keep.all():
            return self
        lengths = np.bincount(self.template_of_row[keep], minlength=len(self))
        return replace(self, row_indices=self.row_indices[keep], lengths=lengths)

    def sample_rows(self, most: int = 4096) -> NDArray[np.float64]:
        """Returns up to `most` evenly spaced rows, leaving out those that are zero or not finite."""
        rows = self.matrix[self.row_indices[:: len(self.row_indices) // most + 1]]
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32)
        return np.asarray(rows[np.isfinite(rows).all(1) & ~zero_rows(rows)], np.float64)

    def without_empty(self) -> Self:
        """Returns the templates that have rows."""
        return self if self.lengths.all() else self.select(np.flatnonzero(self.lengths))

    def rows(self) -> NDArray[np.floating[Any]]:
        """Reads the rows, packed: [sum(lengths), D], in the file's own type. They may be a read-only view."""
        if not len(self.row_indices) or (np.diff(self.row_indices) != 1).any():
            return np.asarray(self.matrix[self.row_indices])
        rows = np.asarray(self.matrix[self.row_indices[0] : self.row_indices[-1] + 1])
        rows.flags.writeable = rows.flags.owndata
        return rows

    def chunks(self, max_values: int = _CHUNK_VALUES) -> Iterator[tuple[slice, Self]]:
        """Yields consecutive runs of templates with at most `max_values` numbers. A larger template comes alone."""
        for first, stop in chunk_bounds(self.offsets, max_values // self.dim):
            yield slice(first, stop), self.select(np.arange(first, stop))


def _face_mask(chunk: Dataset) -> NDArray[np.bool_]:
    """Returns [sum(lengths)]: which rows `with_faces` keeps."""
    rows = chunk.rows()
    is_face = np.ones(len(rows), np.bool_)
    has_signal = np.abs(rows[:, 0]) > MIN_MAGNITUDE
    undecided = np.flatnonzero(~has_signal)  # the first value settles most rows
    if not len(undecided):
        return is_face
    rows = rows[undecided]
    is_face[undecided] = ~(np.isnan(rows).all(1) | zero_rows(rows))
    has_signal[undecided] = is_face[undecided] & ~(np.abs(rows) <= MIN_MAGNITUDE).all(1)
    return is_face & np.isin(chunk.template_of_row, chunk.template_of_row[has_signal])
