"""Accept rates from scores, whatever protocol made the pairs. A score of -inf is never accepted."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.evaluation.bootstrap import Bootstrap, Sample
from conan_engine.evaluation.metrics import ENOUGH_ERRORS, Figure, Shares

Scores = NDArray[np.float32]

_SAMPLES_HELD = 16
_CURVE_POINTS = 400


class Roc:
    """The exact curve. It only rises at a mated pair's score, so non-mated scores are counted and never kept."""

    def __init__(self, mated: Scores, people: Integers, bootstrap: Bootstrap) -> None:
        """`people` has the person of each mated score."""
        order = np.argsort(-mated)
        self._mated, self._people, self._bootstrap = mated[order], people[order], bootstrap
        self._acceptable = int(np.isfinite(mated).sum())
        self._false_accepts = np.zeros(self._acceptable, np.int64)  # the non-mated pairs that score at least as high
        self._non_mated = 0
        self._samples: list[Sample] = []

    def add(self, non_mated: Scores, people_at: Callable[[Integers], Integers]) -> None:
        """A flat block of any size. `people_at` gives the two people [2, n] of the pairs at n places in it."""
        if self._bootstrap.draws:
            order = np.argsort(non_mated)
            ascending = non_mated[order]
            places, counts = Sample.picks(len(order))
            kept = order[-1 - places.astype(np.int64)]
            self._samples.append(Sample(non_mated[kept], people_at(kept), counts))
            if len(self._samples) > _SAMPLES_HELD:
                self._samples = [Sample.merge(self._samples)]
        else:
            ascending = np.sort(non_mated)
        self._false_accepts += len(ascending) - np.searchsorted(ascending, self._mated[: self._acceptable], "left")
        self._non_mated += len(ascending)

    def figures(self, fars: Sequence[float]) -> dict[float, Figure]:
        """At each rate, the highest true accept rate of a threshold whose false accept rate is at most that."""
        rates = np.asarray(fars, np.float64)
        return {
            far: Figure(float(tar), draws, ENOUGH_ERRORS / self._non_mated > far)
            if 1 / self._non_mated <= far
            else Figure(None, np.full_like(draws, np.nan))
            for far, tar, draws in zip(fars, self._tars(rates), self._draws(rates).T, strict=True)
        }

    def curve(self) -> Shares:
        """[2, points]: false accept rates from the least that can be measured to 1, and the true accept rates."""
        fars = np.geomspace(1 / self._non_mated, 1, _CURVE_POINTS)
        return np.stack([fars, self._tars(fars)])

    def _tars(self, fars: Shares) -> Shares:
        return np.searchsorted(self._false_accepts / self._non_mated, fars, "right") / len(self._mated)

    def _draws(self, fars: Shares) -> Shares:
        """[draws, fars]. Each draw sets its own thresholds, and counts a pair as often as its people were drawn."""
        tars = np.full((self._bootstrap.draws, len(fars)), np.nan)
        if not len(tars):
            return tars
        sample = Sample.merge(self._samples)
        above = np.searchsorted(-sample.scores, -self._mated[: self._acceptable], "right")
        for draw, times in enumerate(self._bootstrap):
            false_accepts = np.cumsum(sample.counts * times[sample.people[0]] * times[sample.people[1]])
            true_accepts = np.append(0, np.cumsum(times[self._people]))
            if false_accepts[-1] and true_accepts[-1]:
                allowed = np.searchsorted(false_accepts / false_accepts[-1], fars, "right")
                tars[draw] = true_accepts[np.searchsorted(above, allowed, "right")] / true_accepts[-1]
        return tars
