"""Gets one vector per template, by pooling without a model or from a file, and prepares vectors for scoring."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.data.ids import Ids, canonical, index_of
from conan_engine.data.scratch import row_spans
from conan_engine.errors import InputError, Setting
from conan_kernels.status import MIN_NORM

Mask = NDArray[np.bool_]
Aggregate = Callable[[Dataset], NDArray[Any]]
"""Any pooling method: it returns the vectors [T, any width] of a dataset's templates."""


def mean_pooling(dataset: Dataset) -> Floats:
    """Returns each template's normalised mean row, [T, D]: the paper's GAP. Rows that cancel, or none, give 0."""
    return _pool(dataset, lambda chunk: np.ones(len(chunk.row_indices)))


def media_pooling(dataset: Dataset) -> Floats:
    """Pools as IJB does: the mean within each medium and then over the media, so a video counts as one photo."""
    return _pool(dataset, media_weights)


def media_weights(dataset: Dataset) -> NDArray[np.float64]:
    """Returns each row's weight in `media_pooling`: its detector score, or 1, divided by the size of its medium."""
    rows = dataset.row_indices
    scores = np.ones(len(rows)) if dataset.scores is None else dataset.scores[rows].astype(np.float64)
    if dataset.media is None:
        return scores
    keys = dataset.media[rows] * len(dataset) + dataset.template_of_row  # mixed tracks share their media
    _, medium_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return scores / sizes[medium_of_row]


def _pool(dataset: Dataset, weights_of: Callable[[Dataset], NDArray[np.float64]]) -> Floats:
    vectors = np.empty((len(dataset), dataset.dim), np.float32)
    for span, chunk in dataset.chunks():
        starts = chunk.offsets[1:-1]
        templates = zip(np.split(weights_of(chunk), starts), np.split(chunk.rows(), starts), strict=True)
        with np.errstate(invalid="ignore"):
            sums = np.stack([np.einsum("n,nd->d", weights, rows) for weights, rows in templates])
            vectors[span] = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), MIN_NORM)
        vectors[span][~np.isfinite(sums).all(1)] = np.inf  # scoring refuses this, but would take all NaN for a miss
    return vectors


def unit_vectors(vectors: NDArray[Any], ids: Ids) -> tuple[Floats, Mask]:
    """Returns the unit vectors [T, D], and which templates [T] are misses: all zero or all NaN. Those get zeros."""
    if vectors.ndim != 2 or len(vectors) != len(ids):
        raise InputError(f"{len(ids):,} templates need as many vectors, not an array of shape {list(vectors.shape)}")
    units = np.empty(vectors.shape, np.float32)
    is_miss = np.empty(len(vectors), np.bool_)
    for span in row_spans(*vectors.shape):
        block = vectors[span]
        norms = np.sqrt(np.einsum("nd,nd->n", block, block, dtype=np.float64))
        is_miss[span] = ~(norms > 0)
        for row in np.flatnonzero(~np.isfinite(norms)):
            if not np.isnan(block[row]).all():
                raise InputError(f"the vector of template {str(ids[span][row])!r} holds NaN or infinity")
        np.divide(block, np.where(is_miss[span], 1, norms)[:, None], out=units[span])
    units[is_miss] = 0
    return units, is_miss


def cosines(units: Floats, is_miss: Mask, left: Integers, right: Integers) -> Floats:
    """Returns the scores [left, right] of the templates at these indices. Those of a miss are -inf."""
    # Rounded from float64, so that equal vectors tie wherever they lie in the product.
    scores = (units[left].astype(np.float64) @ units[right].astype(np.float64).T).astype(np.float32)
    scores[is_miss[left]] = scores[:, is_miss[right]] = -np.inf
    return scores


def require_vectors(stored: Dataset, source: object, *settings: Setting) -> None:
    """Refuses a file in which a template has several rows."""
    if stored.lengths.max() > 1:
        name, count = str(stored.template_ids[stored.lengths.argmax()]), stored.lengths.max()
        raise InputError(f"{source}: template {name!r} has {count:,} rows, not one vector", *settings)


def vectors_of(stored: Dataset) -> NDArray[Any]:
    """Returns the vectors [T, D] of templates that have one row each. A template with no row gets zeros."""
    if stored.lengths.all():
        return stored.rows()
    vectors = np.zeros((len(stored), stored.dim), stored.matrix.dtype)
    vectors[stored.lengths > 0] = stored.rows()
    return vectors


def vectors_for(dataset: Dataset, stored: Dataset, source: object) -> NDArray[Any]:
    """Returns the vectors in `stored`, joined by id to the templates of `dataset`. A missing one gets zeros."""
    require_vectors(stored, source)
    indices = index_of(dataset.template_ids)
    ids = list(map(canonical, stored.template_ids.tolist()))
    if (unknown := next((name for name in ids if name not in indices), None)) is not None:
        raise InputError(f"{source}: template {unknown!r} isn't in the data")
    vectors = np.zeros((len(dataset), stored.dim), stored.matrix.dtype)
    vectors[[indices[name] for name in ids]] = vectors_of(stored)
    return vectors
