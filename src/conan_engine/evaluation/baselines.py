"""The methods that need no training. A template with no rows, or with rows that cancel, gives zeros."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from conan_engine.data import Dataset
from conan_kernels.status import MIN_NORM


def mean_pooling(dataset: Dataset) -> NDArray[np.float32]:
    """[T, D]: the direction of each template's mean row, the paper's GAP."""
    return _pooled(dataset, lambda chunk: np.ones(len(chunk.row_indices)))


def media_pooling(dataset: Dataset) -> NDArray[np.float32]:
    """[T, D]: IJB's convention, the mean per medium and then over media, so that a video counts as one photo does.

    Where the dataset has detector scores, each row is first multiplied by its own.
    """
    return _pooled(dataset, media_shares)


def media_shares(dataset: Dataset) -> NDArray[np.float64]:
    """[sum(lengths)]: what `media_pooling` multiplies each row by, in the order of `places`."""
    places = dataset.row_indices
    scores = np.ones(len(places)) if dataset.scores is None else dataset.scores[places].astype(np.float64)
    if dataset.media is None:
        return scores
    _, medium_of, sizes = np.unique(dataset.media[places], return_inverse=True, return_counts=True)
    return scores / sizes[medium_of]


def _pooled(dataset: Dataset, shares: Callable[[Dataset], NDArray[np.float64]]) -> NDArray[np.float32]:
    vectors = np.empty((len(dataset), dataset.dim), np.float32)
    for span, chunk in dataset.chunks():
        parts = (np.split(whole, chunk.offsets[1:-1]) for whole in (shares(chunk), chunk.rows()))
        with np.errstate(invalid="ignore"):
            sums = np.stack([np.einsum("n,nd->d", share, rows) for share, rows in zip(*parts, strict=True)])
            vectors[span] = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), MIN_NORM)
        vectors[span][~np.isfinite(sums).all(1)] = np.inf  # scoring refuses this, where all NaN would pass as a miss
    return vectors
