"""The protocol that scores every probe against every gallery template."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.metrics import FARS, Metrics, Roc


class AllPairs:
    """Checks at once that the dataset has something to measure. Scores are made a tile at a time."""

    def __init__(self, dataset: Dataset, tile: int = 2048) -> None:
        self._people, self._tile = dataset.people, tile
        self.probes, self.gallery = dataset.with_role("probe"), dataset.with_role("gallery")
        mates = np.bincount(self._people[self.gallery], minlength=len(dataset))[self._people[self.probes]]
        self.mated_probes = int(np.count_nonzero(mates))
        self.mated_pairs = int(mates.sum())
        self.non_mated_pairs = len(self.probes) * len(self.gallery) - self.mated_pairs
        if not self.mated_pairs:
            raise InputError("no subject has both a probe and a gallery template, so there is no match to measure")
        if not self.non_mated_pairs:
            raise InputError("all templates are of one subject, so there is no false match to measure")

    def score(self, vectors: NDArray[np.float32], fars: Sequence[float] = FARS) -> Metrics:
        """`vectors` [T, D] are of unit length, in the dataset's order.

        Rank-1 is over the probes whose subject is in the gallery. A tie with another subject is a miss.
        """
        if not np.isfinite(vectors).all():
            raise InputError("the vectors hold NaN or infinity")
        mated = []
        best_mate, best_other = np.full((2, len(self.probes)), -np.inf, np.float32)
        for span, scores, is_mated in self._tiles(vectors):
            mated.append(scores[is_mated])
            for best, among in ((best_mate, is_mated), (best_other, ~is_mated)):
                best[span] = np.maximum(best[span], scores.max(1, where=among, initial=-np.inf))
        non_mated = (scores[~is_mated] for _, scores, is_mated in self._tiles(vectors))
        roc = Roc.from_scores(np.concatenate(mated), non_mated)
        return Metrics({far: roc.tar(far) for far in fars}, int((best_mate > best_other).sum()) / self.mated_probes)

    def _tiles(self, vectors: NDArray[np.float32]) -> Iterator[tuple[slice, NDArray[np.float32], NDArray[np.bool_]]]:
        """A span of the probes, their scores against a part of the gallery, and which of those pairs are mated."""
        for first in range(0, len(self.probes), self._tile):
            span = slice(first, first + self._tile)
            probes = self.probes[span]
            # Rounded from float64, so that equal vectors tie wherever they lie in the product.
            left = vectors[probes].astype(np.float64)
            for gallery in np.split(self.gallery, range(self._tile, len(self.gallery), self._tile)):
                scores = (left @ vectors[gallery].astype(np.float64).T).astype(np.float32)
                yield span, scores, self._people[probes, None] == self._people[gallery]
