"""A whole file through an Engine or a Client, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES, Role
from conan_engine.data.dataset import Dataset
from conan_engine.errors import Cause, InputError, TemplateError, UnavailableError
from conan_engine.result import Result
from conan_engine.row_sketch import RowSketch

_ATTEMPTS = 3
_NO_FACE = (Cause.NO_ROWS, Cause.VANISHING, Cause.CANCELLED)

_Floats = NDArray[np.float32]


class Aggregator(Protocol):
    """An `Engine` or a `Client`."""

    def aggregate(self, templates: Any, *, role: Role, lengths: Any = None, strict: bool = True) -> Result: ...


def aggregate_dataset(
    aggregator: Aggregator,
    dataset: Dataset,
    progress: Callable[[int], object] | None = None,
    *,
    by_media: bool = False,
    keep_misses: bool = False,
    check_extractor: bool = True,
    out: _Floats | None = None,
) -> tuple[_Floats, _Floats, int]:
    """Vectors [T, D], weights [rows] in the file's row order, and the one fingerprint that they all have.

    `progress` is told how many templates are done so far. If a server changes its model meanwhile, work starts again.
    `by_media` pools a gallery template per medium, and then across its media. A row that marks a missing face
    gets the weight 0. With `keep_misses`, a template with no usable face gets zeros and isn't refused.
    `check_extractor=False` accepts rows that are plainly unlike the training rows. `out` takes the vectors.
    """
    if dataset.fingerprint is not None:
        raise InputError("the data holds vectors that are aggregated already, not an extractor's rows")
    if by_media and dataset.media is None:
        raise InputError("pooling per medium needs a media_id column")
    if not keep_misses and not dataset.lengths.all():
        raise TemplateError(str(dataset.template_ids[dataset.lengths.argmin()]), Cause.NO_ROWS)
    model = getattr(aggregator, "config", None) or getattr(aggregator, "limits", None)
    if check_extractor and model and model.dim == dataset.dim:
        require_extractor(dataset, model.row_sketch)
    vectors = np.empty((len(dataset), dataset.dim), np.float32) if out is None else out
    weights = np.zeros(len(dataset.matrix), np.float32)
    for _ in range(_ATTEMPTS):
        run = _Run(aggregator, keep_misses)
        for span, chunk in dataset.chunks():
            faces = _faces_of(chunk.in_memory(), keep_misses)
            vectors[span], weights[chunk.row_indices[faces.row_indices]] = (
                run.by_media(faces) if by_media else run.flat(faces)
            )
            if len(run.fingerprints) > 1:
                break
            if progress:
                progress(span.stop)
        else:
            if not run.fingerprints:
                raise InputError("no template has a usable face")
            return vectors, weights, run.fingerprints.pop()
    raise UnavailableError(f"the server changed its model during each of {_ATTEMPTS} attempts")


def require_extractor(dataset: Dataset, row_sketch: str | None, name: str = "the rows") -> None:
    """Refuses a dataset that is plainly from another extractor than the rows of which `row_sketch` was made."""
    if row_sketch is None:
        return
    sketch = RowSketch.decode(row_sketch, dataset.dim)
    for role in np.unique(dataset.roles).tolist():  # a gallery may have been enrolled with an earlier extractor
        part = dataset.select(np.flatnonzero(dataset.roles == role))
        people = len(part.subjects()) or (len(part) if role == ROLES.index("gallery") else 0)
        if sketch.rules_out(part.sample_rows(), people):
            which = f", at least those of the {ROLES[role]} templates" if len(part) < len(dataset) else ""
            raise InputError(
                f"{name} are plainly from another extractor than the model's training rows{which}, so the vectors "
                "would be meaningless: use that extractor, or train on this one's rows "
                "(--no-check-extractor skips this check)"
            )


def _faces_of(chunk: Dataset, keep_misses: bool) -> Dataset:
    faces = chunk.with_faces()
    if not (keep_misses or faces.lengths.all()):
        blank = chunk.select(np.flatnonzero(faces.lengths == 0)[:1])
        cause = Cause.MAGNITUDE if np.isnan(blank.rows()).any() else Cause.VANISHING
        raise TemplateError(str(blank.template_ids[0]), cause, "no row shows a face (--keep-misses gives it zeros)")
    return faces


class _Run:
    """Each method gives a chunk's vectors [T, D], and its weights in the order of its `places`."""

    def __init__(self, aggregator: Aggregator, keep_misses: bool) -> None:
        self._aggregator, self._keep_misses = aggregator, keep_misses
        self.fingerprints: set[int] = set()

    def flat(self, chunk: Dataset) -> tuple[_Floats, _Floats]:
        vectors, weights = np.zeros((len(chunk), chunk.dim), np.float32), np.zeros(len(chunk.row_indices), np.float32)
        if len(indices := np.flatnonzero(chunk.lengths)):
            part = chunk.without_empty()
            with named_by_id(part):
                strict = not self._keep_misses
                result = self._aggregator.aggregate(part.rows(), role=part.roles, lengths=part.lengths, strict=strict)
                for error in result.errors.values():
                    if error.cause not in _NO_FACE:
                        raise error
            if len(result.errors) < len(part):
                self.fingerprints.add(result.fingerprint)
            vectors[indices], weights = result.vectors, result.weights.packed
        return vectors, weights

    def by_media(self, chunk: Dataset) -> tuple[_Floats, _Floats]:
        """A row's weight is its weight in its medium, times that medium's weight."""
        assert chunk.media is not None
        is_gallery = chunk.roles == ROLES.index("gallery")
        keys = np.column_stack(
            [chunk.template_of_row, np.where(is_gallery[chunk.template_of_row], chunk.media[chunk.row_indices], 0)]
        )
        found, medium_of, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        owners, order = found[:, 0], np.argsort(medium_of, kind="stable")
        media = Dataset(chunk.matrix, chunk.row_indices[order], sizes, chunk.template_ids[owners], chunk.roles[owners])
        try:
            inner, inner_weights = self.flat(media)
        except TemplateError as error:
            if error.cause != Cause.ROW_NORM:
                raise
            hint = f"{error.detail}. With media pooling each medium is checked alone, and one may be unusual"
            raise TemplateError(error.template, error.cause, hint) from None

        # The model expects rows on the extractor's scale, so a medium's unit vector gets its rows' mean norm.
        norms = (
            np.bincount(media.template_of_row, np.linalg.norm(media.rows().astype(np.float32), axis=1), len(media))
            / sizes
        )
        again = np.flatnonzero(is_gallery[owners] & inner.any(1))
        counts = np.bincount(owners[again], minlength=len(chunk))
        vectors, outer = self.flat(replace(chunk, matrix=inner * norms[:, None], row_indices=again, lengths=counts))
        vectors[owners[~is_gallery[owners]]] = inner[~is_gallery[owners]]
        shares, weights = np.ones(len(media), np.float32), np.empty_like(inner_weights)
        shares[again] = outer
        weights[order] = inner_weights * shares[media.template_of_row]
        return vectors, weights


@contextmanager
def named_by_id(dataset: Dataset) -> Iterator[None]:
    """Renames a template that the block refuses, from its index in `dataset` to its id."""
    try:
        yield
    except TemplateError as error:
        named = error.named(str(dataset.template_ids[int(error.template)]))
        if error.cause == Cause.DIMENSION and error.detail == f"{dataset.dim}, not {dataset.dim / 2:g}":
            hint = "if a row is a face's embedding and then its mirror image's, give --flip mean, sum or first"
            named = TemplateError(named.template, named.cause, f"{error.detail}; {hint}")
        raise named from None
