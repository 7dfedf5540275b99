"""The ROC curve of any protocol's scores, with a subject-level bootstrap. A score of -inf is never accepted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.decimals import SCORE_DECIMALS, THRESHOLD_DECIMALS
from conan_engine.evaluation.metrics import ENOUGH_ERRORS, Estimate, Rates

NO_SUBJECT = -1
"""Stands for the second subject of a score that has only one. It occurs once in every resample."""

_EXACT_PAIRS = 4000
_MAX_SAMPLES = 16
_CURVE_POINTS = 400
_SCORE_ERROR = 1e-6  # another program's float32 cosine may be this far from ours
# The last of these accepts no cosine.
_ROUND_THRESHOLDS = np.arange(-(10**THRESHOLD_DECIMALS), 10**THRESHOLD_DECIMALS + 2) / 10**THRESHOLD_DECIMALS


@dataclass(frozen=True)
class Bootstrap:
    """Resamples subjects with replacement. One subject's pairs are correlated, so resampling pairs would mislead."""

    subjects: int
    resamples: int
    seed: int

    def __iter__(self) -> Iterator[Rates]:
        """Yields for each resample how often it holds each subject, and last NO_SUBJECT: [subjects + 1]."""
        rng = np.random.default_rng(self.seed)
        for _ in range(self.resamples):
            drawn = rng.integers(self.subjects, size=self.subjects)
            yield np.append(np.bincount(drawn, minlength=self.subjects), 1.0)

    def shares(
        self, is_hit: NDArray[np.bool_], subjects: Integers, among: NDArray[np.bool_] | bool = True
    ) -> list[Estimate]:
        """Returns the share of hits in each column of `is_hit` [n, K], counting the entries that `among` marks."""
        present, codes = np.unique(subjects, return_inverse=True)
        hits, totals = (
            np.stack([np.bincount(codes[column], minlength=len(present)) for column in marked.T], dtype=float)
            for marked in np.broadcast_arrays(is_hit & among, among)
        )
        with np.errstate(invalid="ignore"):
            rates = [hits @ weights[present] / (totals @ weights[present]) for weights in self]
        replicates = np.reshape(rates, (-1, len(hits))).T
        return list(map(Estimate, (hits.sum(1) / totals.sum(1)).tolist(), replicates))


class Roc:
    """An exact ROC curve. It rises only at a mated score, so non-mated scores are counted and not stored."""

    def __init__(self, mated: Floats, subjects: Integers, bootstrap: Bootstrap) -> None:
        """`subjects` has the subject of each mated score."""
        order = np.argsort(-mated)
        self._bootstrap = bootstrap
        self._subjects = subjects[order]
        self._thresholds = mated[order][: np.isfinite(mated).sum()]
        # The thresholds to report: round numbers that keep clear of the non-mated scores, or else a mated score.
        exact = self._thresholds.astype(np.float64)
        rounded = np.append(
            np.floor((exact - _SCORE_ERROR) * 10**SCORE_DECIMALS) / 10**SCORE_DECIMALS, _ROUND_THRESHOLDS
        )
        shorter = np.floor(exact * 1e9) / 1e9
        self._candidates = np.append(np.where(shorter.astype(np.float32) == exact, shorter, exact), rounded)
        self._counted_from = np.append(self._thresholds, (rounded - _SCORE_ERROR).astype(np.float32))
        self._false_accepts = np.zeros(len(self._candidates), np.int64)
        self._non_mated = 0
        self._samples: list[_Sample] = []

    def add(self, non_mated: Floats, subjects_at: Callable[[Integers], Integers]) -> None:
        """Counts a block of non-mated scores. `subjects_at` maps n indices into it to those pairs' subjects [2, n]."""
        if self._bootstrap.resamples:
            order = np.argsort(non_mated)
            ascending = non_mated[order]
            ranks, counts = _strata(len(order))
            kept = order[-1 - ranks.astype(np.int64)]
            self._samples.append(_Sample(non_mated[kept], subjects_at(kept), counts))
            if len(self._samples) > _MAX_SAMPLES:
                self._samples = [_merge(self._samples)]
        else:
            ascending = np.sort(non_mated)
        self._false_accepts += len(ascending) - np.searchsorted(ascending, self._counted_from, "left")
        self._non_mated += len(ascending)

    def tar_at(self, fars: Sequence[float]) -> dict[float, Estimate]:
        """Returns for each FAR the highest TAR that stays within it, with the lowest threshold that does."""
        rates = np.asarray(fars, np.float64)
        estimates = {}
        for far, tar, replicates in zip(fars, self._tars(rates), self._replicates(rates).T, strict=True):
            if far >= 1 / self._non_mated:
                threshold = self._candidates.min(where=self._false_accepts / self._non_mated <= far, initial=np.inf)
                is_rough = far < ENOUGH_ERRORS / self._non_mated
                estimates[far] = Estimate(float(tar), replicates, is_rough, float(threshold))
            else:
                estimates[far] = Estimate(None, np.full_like(replicates, np.nan))
        return estimates

    def curve(self) -> Rates:
        """Returns [2, points]: FARs from the lowest that can be measured up to 1, and the TARs there."""
        fars = np.geomspace(1 / self._non_mated, 1, _CURVE_POINTS)
        return np.stack([fars, self._tars(fars)])

    def _tars(self, fars: Rates) -> Rates:
        reached = self._false_accepts[: len(self._thresholds)] / self._non_mated
        return np.searchsorted(reached, fars, "right") / len(self._subjects)

    def _replicates(self, fars: Rates) -> Rates:
        """Returns the TARs [resamples, fars]. Each resample weights the pairs, and sets its own thresholds."""
        tars = np.full((self._bootstrap.resamples, len(fars)), np.nan)
        if not len(tars):
            return tars
        scores, (first, second), counts = _merge(self._samples)
        above = np.searchsorted(-scores, -self._thresholds, "right")
        for index, weights in enumerate(self._bootstrap):
            false_accepts = np.cumsum(counts * weights[first] * weights[second])
            true_accepts = np.append(0, np.cumsum(weights[self._subjects]))
            if false_accepts[-1] and true_accepts[-1]:
                allowed = np.searchsorted(false_accepts / false_accepts[-1], fars, "right")
                tars[index] = true_accepts[np.searchsorted(above, allowed, "right")] / true_accepts[-1]
        return tars


def search_roc(
    hits: Floats, subjects: Integers, strangers: Floats, of_strangers: Integers, bootstrap: Bootstrap
) -> Roc:
    """Returns the ROC of open-set searches, whose FAR is the FPIR: the best score of each search, and its subject."""
    roc = Roc(hits, subjects, bootstrap)
    searchers = np.stack([of_strangers, np.full_like(of_strangers, NO_SUBJECT)])
    roc.add(strangers, lambda indices: searchers[:, indices])
    return roc


class _Sample(NamedTuple):
    """A stratified sample of non-mated pairs for the bootstrap, from the highest score down.

    It has all of the highest 4,000. Below them, each pair stands for a 4,000th of the pairs above it. So billions of
    pairs become fewer than 60,000, and a resample's FAR has a relative error of about 2 % at most.
    """

    scores: Floats
    subjects: Integers  # [2, pairs]
    counts: Rates  # how many pairs each stands for


def _strata(pairs: int) -> tuple[Rates, Rates]:
    """Cuts this many pairs, in descending order, into strata. Returns each one's middle rank and its size."""
    steps = int(np.log(max(pairs / _EXACT_PAIRS, 1)) / np.log1p(1 / _EXACT_PAIRS)) + 2
    growing = np.rint(_EXACT_PAIRS * (1 + 1 / _EXACT_PAIRS) ** np.arange(steps))
    ends = np.unique(np.minimum(np.concatenate([np.arange(_EXACT_PAIRS), growing]), pairs))
    return (ends[:-1] + ends[1:]) / 2, np.diff(ends)


def _merge(samples: list[_Sample]) -> _Sample:
    scores, subjects, counts = (np.concatenate(parts, axis=-1) for parts in zip(*samples, strict=True))
    order = np.argsort(-scores, kind="stable")
    ranks, merged_counts = _strata(int(counts.sum()))
    kept = order[np.searchsorted(np.cumsum(counts[order]), ranks)]
    return _Sample(scores[kept], subjects[:, kept], merged_counts)
