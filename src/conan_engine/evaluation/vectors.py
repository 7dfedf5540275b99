"""One vector per template, whoever made them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.data import Dataset
from conan_engine.data.ids import Ids, canonical, index_of
from conan_engine.data.scratch import blocks_of
from conan_engine.errors import InputError


def directions(vectors: NDArray[Any], ids: Ids) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Unit vectors [T, D], and which templates [T] are misses: those of all zeros or all NaN, which give zeros."""
    if vectors.ndim != 2 or len(vectors) != len(ids):
        raise InputError(f"{len(ids):,} templates need as many vectors, not an array of shape {list(vectors.shape)}")
    units, is_miss, first = np.empty(vectors.shape, np.float32), np.empty(len(vectors), np.bool_), 0
    for block in blocks_of(vectors):
        span = slice(first, first := first + len(block))
        norms = np.sqrt(np.einsum("nd,nd->n", block, block, dtype=np.float64))
        is_miss[span] = ~(norms > 0)
        for row in np.flatnonzero(~np.isfinite(norms)):
            if not np.isnan(block[row]).all():
                raise InputError(f"the vector of template {str(ids[span][row])!r} holds NaN or infinity")
        np.divide(block, np.where(is_miss[span], 1, norms)[:, None], out=units[span])
    units[is_miss] = 0
    return units, is_miss


def require_vectors(stored: Dataset, source: object, advice: str = "") -> None:
    """Refuses a file in which a template has several rows."""
    if stored.lengths.max() > 1:
        name, count = str(stored.template_ids[stored.lengths.argmax()]), stored.lengths.max()
        raise InputError(f"{source}: template {name!r} has {count:,} rows, not one vector{advice}")


def vectors_of(stored: Dataset) -> NDArray[Any]:
    """[T, D] from templates of one row each. One with no row gives zeros."""
    if stored.lengths.all():
        return stored.rows()
    vectors = np.zeros((len(stored), stored.dim), stored.matrix.dtype)
    vectors[stored.lengths > 0] = stored.rows()
    return vectors


def vectors_for(dataset: Dataset, stored: Dataset, source: object) -> NDArray[Any]:
    """[T, D]: the vectors in `stored`, joined to the templates of `dataset` by id. One that it lacks gives zeros."""
    require_vectors(stored, source)
    places = index_of(dataset.template_ids)
    ids = list(map(canonical, stored.template_ids.tolist()))
    if (unknown := next((name for name in ids if name not in places), None)) is not None:
        raise InputError(f"{source}: template {unknown!r} isn't in the data")
    vectors = np.zeros((len(dataset), stored.dim), stored.matrix.dtype)
    vectors[[places[name] for name in ids]] = vectors_of(stored)
    return vectors
