"""Aggregates a whole dataset with an `Engine` or a `Client`, in bounded memory, and saves the vectors."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from conan_engine.arguments import ROLES, Floats, Role
from conan_engine.data.dataset import Dataset
from conan_engine.data.extractor import require_extractor
from conan_engine.data.scratch import row_spans
from conan_engine.errors import Cause, InputError, ModelChangedError, Setting, TemplateError, restarts
from conan_engine.result import Result

_NO_FACE = (Cause.NO_ROWS, Cause.VANISHING, Cause.CANCELLED)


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
    out: Floats | None = None,
) -> tuple[Floats, Floats, int]:
    """Returns the vectors [T, D], the weights [rows] in the file's row order, and the fingerprint of them all.

    `progress` is told how many templates are done so far. If a server changes its model meanwhile, work starts again.
    `by_media` pools a gallery template per medium, and then across its media. A row that marks a missing face
    gets the weight 0. With `keep_misses`, a template with no usable face gets zeros and isn't refused.
    `check_extractor=False` accepts rows of another extractor than the model's. `out` takes the vectors.
    """
    if dataset.fingerprint is not None:
        raise InputError("the data holds vectors that are aggregated already, not an extractor's rows")
    if by_media and dataset.media is None:
        raise InputError("pooling per medium needs a media_id column")
    if not keep_misses and not dataset.lengths.all():
        raise TemplateError(dataset.first_id(dataset.lengths == 0), Cause.NO_ROWS)
    model = expected_rows(aggregator)
    if check_extractor:
        _require_extractor(dataset, model)

    def check_answering_model(fingerprint: int) -> None:  # another server or version may have taken the work
        if check_extractor and (answering := expected_rows(aggregator, fingerprint)) != model:
            _require_extractor(dataset, answering)

    vectors = np.empty((len(dataset), dataset.dim), np.float32) if out is None else out
    weights = np.zeros(len(dataset.matrix), np.float32)
    is_double_width = bool(model and dataset.dim == 2 * model.dim)
    for attempt in restarts():
        pooling = _Pooling(aggregator, keep_misses, by_media, is_double_width, check_answering_model)
        pool = pooling.by_media if by_media else pooling.flat
        with attempt:
            for span, chunk in dataset.chunks():
                vectors[span], weights[chunk.row_indices] = pool(_read_faces(chunk, keep_misses))
                if progress:
                    progress(span.stop)
            break
    if pooling.fingerprint is None:
        raise InputError("no template has a usable face")
    return vectors, weights, pooling.fingerprint


def expected_rows(aggregator: Any, fingerprint: int | None = None) -> Any:
    """Returns what a model says of the rows that it takes: an engine's config, or a client's limits as they are now."""
    if hasattr(aggregator, "refresh_limits"):
        return aggregator.refresh_limits(fingerprint)
    return getattr(aggregator, "config", None) or getattr(aggregator, "limits", None)


def _require_extractor(dataset: Dataset, model: Any) -> None:
    if model and model.dim == dataset.dim:  # another dimension has a refusal of its own
        require_extractor(dataset, model)


def write_vectors(path: Path, dataset: Dataset, vectors: Floats, weights: Floats, fingerprint: int) -> None:
    """Writes a vectors file. Ids become fixed-width text a block at a time, as one long id widens them all."""
    facts = {"extractor_hash": dataset.extractor_hash, "non_mated_tails": dataset.non_mated_tails}
    optional: dict[str, Any] = {name: value for name, value in facts.items() if value}
    with path.open("wb") as file:
        np.savez(file, vectors=vectors, fingerprint=np.int64(fingerprint), weights=weights, **optional)
    texts = {"template_id": dataset.template_ids, "role": np.array(ROLES)[dataset.roles]}
    if dataset.subject_ids is not None:
        texts["subject_id"] = dataset.subject_ids
    with zipfile.ZipFile(path, "a") as archive:
        for name, ids in texts.items():
            width = max(1, *map(len, ids.tolist()))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": f"<U{width}", "fortran_order": False, "shape": ids.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for span in row_spans(len(ids), width):
                    member.write(ids[span].astype(f"<U{width}").tobytes())


def _read_faces(chunk: Dataset, keep_misses: bool) -> Dataset:
    """Reads a chunk into a matrix of its own, and returns its faces. Only `keep_misses` allows a template with none."""
    rows = chunk.rows()
    media = None if chunk.media is None else chunk.media[chunk.row_indices]
    faces = replace(chunk, matrix=rows, row_indices=np.arange(len(rows)), media=media).with_faces()
    if not (keep_misses or faces.lengths.all()):
        fault = "those that show no face were left out"
        raise TemplateError(faces.first_id(faces.lengths == 0), Cause.NO_ROWS, fault, Setting("keep_misses", True))
    return faces


@dataclass
class _Pooling:
    """One attempt at a dataset. Its methods return a chunk's vectors [T, D], and a weight per matrix row."""

    aggregator: Aggregator
    keep_misses: bool
    pools_media: bool
    is_double_width: bool  # whether the rows are twice as wide as the model's
    on_first_answer: Callable[[int], None]  # is given its fingerprint
    fingerprint: int | None = None  # of the vectors so far

    def flat(self, chunk: Dataset) -> tuple[Floats, Floats]:
        """Pools all the rows of each template at once."""
        vectors = np.zeros((len(chunk), chunk.dim), np.float32)
        weights = np.zeros(len(chunk.matrix), np.float32)
        part = chunk.without_empty()
        if not len(part):
            return vectors, weights
        strict = not self.keep_misses
        try:
            result = self.aggregator.aggregate(part.rows(), role=part.roles, lengths=part.lengths, strict=strict)
            for error in result.errors.values():
                if error.cause not in _NO_FACE:
                    raise error
        except TemplateError as error:
            raise self._explained(error, str(part.template_ids[int(error.template)])) from None
        if len(result.errors) < len(part):
            if self.fingerprint is None:
                self.on_first_answer(result.fingerprint)
            elif self.fingerprint != result.fingerprint:
                raise ModelChangedError
            self.fingerprint = result.fingerprint
        vectors[chunk.lengths > 0] = result.vectors
        weights[part.row_indices] = result.weights.packed
        return vectors, weights

    def by_media(self, chunk: Dataset) -> tuple[Floats, Floats]:
        """Pools each gallery medium, and then the media. A row's weight is the product of its two weights."""
        assert chunk.media is not None
        is_gallery = chunk.roles == ROLES.index("gallery")
        medium_ids = np.where(is_gallery[chunk.template_of_row], chunk.media[chunk.row_indices], 0)
        keys = np.column_stack([chunk.template_of_row, medium_ids])
        found, medium_of_row, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        owners, order = found[:, 0], np.argsort(medium_of_row, kind="stable")
        media = Dataset(chunk.matrix, chunk.row_indices[order], sizes, chunk.template_ids[owners], chunk.roles[owners])
        inner, weights = self.flat(media)

        # The model expects rows on the extractor's scale, so a medium's unit vector gets its rows' mean norm.
        row_norms = np.linalg.norm(media.rows().astype(np.float32), axis=1)
        norms = np.bincount(media.template_of_row, row_norms, len(media)) / sizes
        again = np.flatnonzero(is_gallery[owners] & inner.any(1))
        counts = np.bincount(owners[again], minlength=len(chunk))
        galleries = replace(chunk, matrix=inner * norms[:, None], row_indices=again, lengths=counts)
        vectors, outer = self.flat(galleries)
        is_probe = ~is_gallery[owners]
        vectors[owners[is_probe]] = inner[is_probe]
        outer[is_probe] = 1
        weights[media.row_indices] *= outer[media.template_of_row]
        return vectors, weights

    def _explained(self, error: TemplateError, template_id: str) -> TemplateError:
        """Returns a refusal under the template's id, with the likely reason for a wrong dimension or row norm."""
        if error.cause == Cause.DIMENSION and self.is_double_width:
            detail = f"{error.detail}; a row may be a face's embedding and then its mirror image's"
            return TemplateError(template_id, error.cause, detail, Setting("Reading.flip"))
        if error.cause == Cause.ROW_NORM and self.pools_media:
            detail = f"{error.detail}. With media pooling each medium is checked alone, and one may be unusual"
            return TemplateError(template_id, error.cause, detail, *error.settings)
        return error.named(template_id)
