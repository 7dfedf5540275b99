"""Error rates from scores, whatever protocol made the pairs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conan_engine.templates import Integers

FARS = (1e-1, 1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Metrics:
    """Shares from 0 to 1."""

    tar_at_far: dict[float, float | None]
    rank_1: float


@dataclass(frozen=True, eq=False)
class Roc:
    """The exact curve. It only rises at a mated pair's score, so non-mated scores are counted and never kept."""

    false_accepts: Integers  # for each mated pair, the non-mated pairs that score at least as high
    non_mated: int

    @classmethod
    def from_scores(cls, mated: NDArray[np.float32], non_mated: Iterable[NDArray[np.float32]]) -> Roc:
        """`non_mated` comes in flat blocks of any size."""
        thresholds = np.sort(mated)
        false_accepts, total = np.zeros(len(mated), np.int64), 0
        for block in non_mated:
            false_accepts += len(block) - np.searchsorted(np.sort(block), thresholds, "left")
            total += len(block)
        return cls(false_accepts, total)

    def tar(self, far: float) -> float | None:
        """The highest true accept rate of a threshold whose false accept rate is at most `far`.

        None where there are too few non-mated pairs to measure such a rate.
        """
        if 1 / self.non_mated > far:
            return None
        return float(np.mean(self.false_accepts / self.non_mated <= far))
