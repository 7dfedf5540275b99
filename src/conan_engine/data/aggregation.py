"""A whole file through an Engine or a Client, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from conan_engine.data.dataset import Dataset
from conan_engine.errors import TemplateError, UnavailableError
from conan_engine.result import Result
from conan_engine.templates import Role

_ATTEMPTS = 3


class Aggregator(Protocol):
    def aggregate(self, templates: Any, *, role: Role, lengths: Any = None) -> Result: ...


def aggregate_dataset(
    aggregator: Aggregator, dataset: Dataset, progress: Callable[[int], object] | None = None
) -> tuple[NDArray[np.float32], NDArray[np.float32], int]:
    """Vectors [T, D], weights [rows] in the file's row order, and the one fingerprint that they all have.

    `progress` is told how many templates are done so far. If a server changes its model meanwhile, work starts again.
    """
    vectors = np.empty((len(dataset), dataset.dim), np.float32)
    weights = np.zeros(len(dataset.matrix), np.float32)
    for _ in range(_ATTEMPTS):
        fingerprints = set()
        for span, chunk in dataset.chunks():
            with named_by_id(chunk):
                result = aggregator.aggregate(chunk.rows(), role=chunk.roles, lengths=chunk.lengths)
            fingerprints.add(result.fingerprint)
            if len(fingerprints) > 1:
                break
            vectors[span], weights[chunk.places] = result.vectors, result.weights.packed
            if progress:
                progress(span.stop)
        else:
            return vectors, weights, fingerprints.pop()
    raise UnavailableError(f"the server changed its model during each of {_ATTEMPTS} attempts")


@contextmanager
def named_by_id(dataset: Dataset) -> Iterator[None]:
    """Renames a template that the block refuses, from its index in `dataset` to its id."""
    try:
        yield
    except TemplateError as error:
        raise error.named(str(dataset.template_ids[int(error.template)])) from None
