"""Drawing people again. One person's pairs are alike, so drawing pairs would give intervals that are too narrow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.evaluation.metrics import Shares

NOBODY = -1
"""The second person of something that has only one. It is drawn once in every draw."""

_EXACT = 4000


@dataclass(frozen=True)
class Bootstrap:
    people: int
    draws: int
    seed: int

    def __iter__(self) -> Iterator[Shares]:
        """For each draw, [people + 1]: how often each person was drawn, and last NOBODY."""
        rng = np.random.default_rng(self.seed)
        for _ in range(self.draws):
            yield np.append(np.bincount(rng.integers(self.people, size=self.people), minlength=self.people), 1.0)


@dataclass(frozen=True, eq=False)
class Sample:
    """Non-mated pairs, from the highest score down, each standing for `counts` pairs of nearly its score.

    The highest 4,000 are all there. Below them, a pair stands for a 4,000th of the pairs above it. So billions of pairs
    become under 60,000, and a draw's false accept rate is off by about 2 % of itself at most.
    """

    scores: NDArray[np.float32]
    people: Integers  # [2, pairs]
    counts: Shares

    @staticmethod
    def picks(count: int) -> tuple[Shares, Shares]:
        """Of `count` pairs in descending order: the places of those to keep, and how many each stands for."""
        steps = int(np.log(max(count / _EXACT, 1)) / np.log1p(1 / _EXACT)) + 2
        ends = np.concatenate([np.arange(_EXACT), np.rint(_EXACT * (1 + 1 / _EXACT) ** np.arange(steps))])
        ends = np.unique(np.minimum(ends, count))
        return (ends[:-1] + ends[1:]) / 2, np.diff(ends)

    @classmethod
    def merge(cls, samples: list[Sample]) -> Sample:
        scores, people, counts = (np.concatenate(parts, axis=-1) for parts in zip(*map(_parts, samples), strict=True))
        order = np.argsort(-scores, kind="stable")
        ends = np.cumsum(counts[order])
        places, counts = cls.picks(int(counts.sum()))
        kept = order[np.searchsorted(ends, places)]
        return cls(scores[kept], people[:, kept], counts)


def _parts(sample: Sample) -> tuple[NDArray[np.float32], Integers, Shares]:
    return sample.scores, sample.people, sample.counts
