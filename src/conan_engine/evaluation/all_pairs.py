"""The protocol that scores every probe against every gallery template."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.breakdown import LengthGroups, worst_false_accepts
from conan_engine.evaluation.metrics import FARS, FPIRS, RANKS, Metrics, rate_label
from conan_engine.evaluation.roc import Bootstrap, Roc, search_roc
from conan_engine.evaluation.vectors import Mask, cosines, unit_vectors

_CMC_RANKS = 100
_LENGTHS_FAR = 1e-2
_NEVER_FOUND = np.iinfo(np.int64).max


class AllPairs:
    """Verification and identification over all probe-gallery pairs, which are scored a tile at a time.

    Several galleries, such as IJB's, are searched as one and also one by one. `only` has the ids of such a gallery.
    """

    def __init__(self, dataset: Dataset, tile: int = 2048, only: frozenset[str] | None = None) -> None:
        self._tile = tile
        self._ids, self._subjects = dataset.template_ids, dataset.people
        self._probes, self._gallery = dataset.with_role("probe"), dataset.with_role("gallery")
        if only is not None:
            self._gallery = self._gallery[[name in only for name in self._ids[self._gallery].tolist()]]
        enrolled = np.bincount(self._subjects[self._gallery], minlength=len(dataset))
        mates = enrolled[self._subjects[self._probes]]
        self._has_mate = mates > 0
        self.counts = {
            "probes": len(mates),
            "mated_probes": int(self._has_mate.sum()),
            "gallery": len(self._gallery),
            "mated_pairs": int(mates.sum()),
            "non_mated_pairs": int((len(self._gallery) - mates).sum()),
        }
        if not self.counts["mated_pairs"]:
            raise InputError("no subject has both a probe and a gallery template, so there is no match to measure")
        if not self.counts["non_mated_pairs"]:
            raise InputError("all templates are of one subject, so there is no false match to measure")
        self._lengths = dataset.lengths[self._probes]
        self._groups = LengthGroups(self._lengths[self._has_mate])
        self._shows_lengths = only is None and len(self._groups.counts) > 1
        self.notes = []
        if self._has_mate.all():
            self.notes.append("Every probe has a mate, so FPIR is from searches with the probe's own subject left out.")
        galleries = {}
        if dataset.galleries and only is None:
            self.notes.append(f"The main figures search the galleries {' and '.join(dataset.galleries)} as one.")
            for name, ids in dataset.galleries.items():
                with suppress(InputError):  # a list of distractors is no gallery by itself
                    galleries[name] = AllPairs(dataset, tile, ids)
        self._galleries: dict[str, AllPairs] = galleries if len(galleries) > 1 else {}

    def score(self, vectors: NDArray[Any], fars: Sequence[float] = FARS, *, draws: int = 0, seed: int = 0) -> Metrics:
        """Returns the metrics of `vectors` [T, any width], in the dataset's order, with `draws` bootstrap resamples.

        A probe's rank is 1 plus the number of other subjects' templates that score at least as high as its best mate.
        """
        units, is_miss = unit_vectors(vectors, self._ids)
        bootstrap = Bootstrap(int(self._subjects.max()) + 1, draws, seed)
        subjects = self._subjects[self._probes]
        # The first pass finds the mated scores, against which the second counts the non-mated ones.
        found_scores, found_probes = [], []
        best_mate, best_other = np.full((2, len(subjects)), -np.inf, np.float32)
        for span, _, scores, is_mated in self._tiles(units, is_miss):
            found_scores.append(scores[is_mated])
            found_probes.append(span.start + is_mated.nonzero()[0])
            best_mate[span] = np.maximum(best_mate[span], scores.max(1, where=is_mated, initial=-np.inf))
        mated_scores, mated_probes = np.concatenate(found_scores), np.concatenate(found_probes)
        roc = Roc(mated_scores, subjects[mated_probes], bootstrap)
        ranks, nearest_other = np.ones(len(subjects), np.int64), np.zeros(len(subjects), np.int64)
        for span, gallery, scores, is_mated in self._tiles(units, is_miss):
            roc.add(scores[~is_mated], partial(subjects_at, subjects[span], self._subjects[gallery], is_mated))
            scores[is_mated] = -np.inf
            columns = scores.argmax(1)
            best = scores[np.arange(len(scores)), columns]
            nearest_other[span] = np.where(best > best_other[span], gallery[columns], nearest_other[span])
            best_other[span] = np.maximum(best_other[span], best)
            ranks[span] += (scores >= best_mate[span, None]).sum(1)
        ranks[np.isinf(best_mate)] = _NEVER_FOUND

        # Open-set identification is a ROC too, in which FPIR is the FAR and FNIR is 1 - TAR.
        mated = self._has_mate
        non_mated = mated if mated.all() else ~mated
        hits = np.where(ranks == 1, best_mate, -np.inf)
        searches = search_roc(hits[mated], subjects[mated], best_other[non_mated], subjects[non_mated], bootstrap)
        cmc_ranks = np.arange(1, min(len(self._gallery), _CMC_RANKS) + 1)
        tar, by_length = roc.tar_at(fars), {}
        if self._shows_lengths:
            outcomes = {"rank-1": (ranks[mated] == 1, np.flatnonzero(mated))}
            if _LENGTHS_FAR in tar and (threshold := tar[_LENGTHS_FAR].threshold) is not None:
                outcomes = {f"TAR@{rate_label(_LENGTHS_FAR)}": (mated_scores >= threshold, mated_probes), **outcomes}
            for label, (is_hit, probes) in outcomes.items():
                by_length[label] = self._groups.shares(is_hit, self._lengths[probes], subjects[probes], bootstrap)
        curve_fpirs, tpirs = searches.curve()
        return Metrics(
            tar,
            roc.curve(),
            int(is_miss.sum()),
            # Only probes are resampled, as another gallery would be another task.
            dict(zip(RANKS, bootstrap.shares(ranks[mated, None] <= RANKS, subjects[mated]), strict=True)),
            {fpir: tpir.complement() for fpir, tpir in searches.tar_at(FPIRS).items()},
            np.searchsorted(np.sort(ranks[mated]), cmc_ranks, "right") / mated.sum(),
            {name: one.score(vectors, fars, draws=draws, seed=seed) for name, one in self._galleries.items()},
            len(self._gallery),
            open_set=np.stack([curve_fpirs, 1 - tpirs]),
            by_length=by_length,
            length_counts=self._groups.counts,
            false_accepts=worst_false_accepts(best_other, np.stack([self._probes, nearest_other]), self._subjects),
        )

    def _tiles(self, units: Floats, is_miss: Mask) -> Iterator[tuple[slice, Integers, Floats, Mask]]:
        """Yields each tile's span of probes, its gallery templates, its scores, and which pairs are mated."""
        for first in range(0, len(self._probes), self._tile):
            span = slice(first, first + self._tile)
            probes = self._probes[span]
            for gallery in np.split(self._gallery, range(self._tile, len(self._gallery), self._tile)):
                scores = cosines(units, is_miss, probes, gallery)
                yield span, gallery, scores, self._subjects[probes, None] == self._subjects[gallery]


def subjects_at(probes: Integers, gallery: Integers, is_mated: Mask, indices: Integers) -> Integers:
    """Returns the two subjects [2, n] of a tile's non-mated pairs at these n indices."""
    rows, columns = np.divmod(np.flatnonzero(~is_mated)[indices], len(gallery))
    return np.stack([probes[rows], gallery[columns]])
