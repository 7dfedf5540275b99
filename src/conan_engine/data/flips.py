"""Rows that hold a face's embedding and then its mirror image's, as insightface's IJB script saves them."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.data.dataset import Dataset
from conan_engine.data.scratch import blocks_of, stacked
from conan_engine.errors import InputError

_PLAINLY_ALIKE = 0.5
_STANDARD_ERRORS = 3


def unflipped(path: Path, dataset: Dataset, flip: str) -> Dataset:
    """The dataset with each row's halves joined by "sum" or "mean", or with only the "first"."""
    half, odd = divmod(dataset.dim, 2)
    if odd:
        raise InputError(f"{path}: its rows are {dataset.dim} wide, so they aren't two halves for --flip")
    if not _halves_are_alike(dataset.sample_rows()):
        fault = "the two halves of its rows aren't alike, so they aren't a face and its mirror image"
        raise InputError(f"{path}: {fault}: leave out --flip")

    def joined(rows: NDArray[Any]) -> NDArray[Any]:
        if flip == "first":
            return rows[:, :half]
        total: NDArray[Any] = np.add(rows[:, :half], rows[:, half:], dtype=np.float32)
        return total if flip == "sum" else total / 2

    return replace(dataset, matrix=stacked(map(joined, blocks_of(dataset.matrix))))


def _halves_are_alike(rows: NDArray[np.float64]) -> bool:
    """Whether each column rises and falls with its twin in the other half. Too few rows can't show that it doesn't.

    In plain rows, such correlations are as often negative as positive, however strong they are.
    """
    if len(rows) < 3:
        return True
    left, right = np.split(rows - rows.mean(0), 2, axis=1)
    spreads = np.linalg.norm(left, axis=0) * np.linalg.norm(right, axis=0)
    if not spreads.any():
        return True
    correlations = (left * right).sum(0)[spreads > 0] / spreads[spreads > 0]
    chance = _STANDARD_ERRORS * correlations.std() / len(correlations) ** 0.5
    return bool(correlations.mean() > min(chance, _PLAINLY_ALIKE))
