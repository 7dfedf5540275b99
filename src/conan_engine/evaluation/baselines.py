"""What CoNAN is compared with."""

import numpy as np
from numpy.typing import NDArray

from conan_engine.data import Dataset
from conan_kernels.status import MIN_NORM


def mean_pooling(dataset: Dataset) -> NDArray[np.float32]:
    """[T, D]: the direction of each template's mean row, the paper's GAP. Rows that cancel give zeros."""
    vectors = np.empty((len(dataset), dataset.dim), np.float32)
    for span, chunk in dataset.chunks():
        sums = np.stack([rows.sum(0, np.float64) for rows in np.split(chunk.rows(), chunk.offsets[1:-1])])
        vectors[span] = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), MIN_NORM)
    return vectors
