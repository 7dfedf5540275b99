"""The protocol that scores every probe against every gallery template."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.bootstrap import NOBODY, Bootstrap
from conan_engine.evaluation.metrics import FARS, FPIRS, RANKS, Figure, Metrics
from conan_engine.evaluation.roc import Roc, Scores
from conan_engine.evaluation.vectors import directions

_CMC_RANKS = 100
_NEVER = np.iinfo(np.int64).max


class AllPairs:
    """Checks at once that the dataset has something to measure. Scores are made a tile at a time.

    Where the dataset has several galleries, as IJB has, they are searched as one and also each by itself. `only` names
    the templates of such a gallery.
    """

    def __init__(self, dataset: Dataset, tile: int = 2048, only: frozenset[str] | None = None) -> None:
        self._ids, self._people, self._tile = dataset.template_ids, dataset.people, tile
        self.probes, self.gallery = dataset.with_role("probe"), dataset.with_role("gallery")
        if only is not None:
            self.gallery = self.gallery[[name in only for name in self._ids[self.gallery].tolist()]]
        mates = np.bincount(self._people[self.gallery], minlength=len(dataset))[self._people[self.probes]]
        self._has_mate = mates > 0
        self.mated_probes = int(self._has_mate.sum())
        self.mated_pairs = int(mates.sum())
        self.non_mated_pairs = len(self.probes) * len(self.gallery) - self.mated_pairs
        if not self.mated_pairs:
            raise InputError("no subject has both a probe and a gallery template, so there is no match to measure")
        if not self.non_mated_pairs:
            raise InputError("all templates are of one subject, so there is no false match to measure")
        self._galleries: dict[str, AllPairs] = {}
        self._lists = list(dataset.galleries) if only is None else []
        for name in self._lists:
            with suppress(InputError):  # a list of distractors is no gallery by itself
                self._galleries[name] = AllPairs(dataset, tile, dataset.galleries[name])
        if len(self._galleries) < 2:
            self._galleries = {}

    @property
    def counts(self) -> dict[str, int]:
        searches = {"probes": len(self.probes), "mated_probes": self.mated_probes, "gallery": len(self.gallery)}
        return searches | {"mated_pairs": self.mated_pairs, "non_mated_pairs": self.non_mated_pairs}

    @property
    def notes(self) -> list[str]:
        notes = []
        if self._has_mate.all():
            notes.append("Every probe has a mate, so FPIR is from searches with the probe's own subject left out.")
        if self._lists:
            notes.append(f"The main figures search the galleries {' and '.join(self._lists)} as one.")
        return notes

    def score(
        self,
        vectors: NDArray[Any],
        fars: Sequence[float] = FARS,
        *,
        ranks: Sequence[int] = RANKS,
        fpirs: Sequence[float] = FPIRS,
        draws: int = 0,
        seed: int = 0,
    ) -> Metrics:
        """`vectors` [T, any width] are in the dataset's order. `draws` is the size of the bootstrap.

        A probe's rank is 1 and the number of other subjects' templates that score at least as high as its best mate.
        """
        units, is_miss = directions(vectors, self._ids)
        bootstrap, people = Bootstrap(int(self._people.max()) + 1, draws, seed), self._people[self.probes]
        mated, owners = [], []
        best_mate, best_other = np.full((2, len(self.probes)), -np.inf, np.float32)
        for span, _, scores, is_mated in self._tiles(units, is_miss):
            mated.append(scores[is_mated])
            owners.append(np.repeat(people[span], is_mated.sum(1)))
            best_mate[span] = np.maximum(best_mate[span], scores.max(1, where=is_mated, initial=-np.inf))

        roc, place = Roc(np.concatenate(mated), np.concatenate(owners), bootstrap), np.ones(len(people), np.int64)
        for span, others, scores, is_mated in self._tiles(units, is_miss):
            roc.add(scores[~is_mated], partial(_people_at, people[span], others, is_mated))
            scores[is_mated] = -np.inf
            best_other[span] = np.maximum(best_other[span], scores.max(1))
            place[span] += (scores >= best_mate[span, None]).sum(1)
        place[np.isinf(best_mate)] = _NEVER

        has_mate = self._has_mate
        strangers = has_mate if has_mate.all() else ~has_mate
        searches = Roc(np.where(place == 1, best_mate, -np.inf)[has_mate], people[has_mate], bootstrap)
        searches.add(best_other[strangers], lambda at: np.stack([people[strangers][at], np.full(len(at), NOBODY)]))
        found = np.sort(place[has_mate])
        options: dict[str, Any] = {"ranks": ranks, "fpirs": fpirs, "draws": draws, "seed": seed}
        return Metrics(
            roc.figures(fars),
            roc.curve(),
            int(is_miss.sum()),
            _rank_figures(place[has_mate], people[has_mate], ranks, bootstrap),
            {fpir: figure.complement() for fpir, figure in searches.figures(fpirs).items()},
            np.searchsorted(found, np.arange(1, min(len(self.gallery), _CMC_RANKS) + 1), "right") / len(found),
            {name: gallery.score(vectors, fars, **options) for name, gallery in self._galleries.items()},
        )

    def _tiles(
        self, units: NDArray[np.float32], is_miss: NDArray[np.bool_]
    ) -> Iterator[tuple[slice, Integers, Scores, NDArray[np.bool_]]]:
        """A span of the probes, the people of a part of the gallery, their scores, and which pairs are mated."""
        for first in range(0, len(self.probes), self._tile):
            span = slice(first, first + self._tile)
            probes = self.probes[span]
            # Rounded from float64, so that equal vectors tie wherever they lie in the product.
            left = units[probes].astype(np.float64)
            for gallery in np.split(self.gallery, range(self._tile, len(self.gallery), self._tile)):
                scores = (left @ units[gallery].astype(np.float64).T).astype(np.float32)
                scores[is_miss[probes]] = scores[:, is_miss[gallery]] = -np.inf
                yield span, self._people[gallery], scores, self._people[probes, None] == self._people[gallery]


def _people_at(probes: Integers, gallery: Integers, is_mated: NDArray[np.bool_], places: Integers) -> Integers:
    rows, columns = np.divmod(np.flatnonzero(~is_mated)[places], len(gallery))
    return np.stack([probes[rows], gallery[columns]])


def _rank_figures(place: Integers, people: Integers, ranks: Sequence[int], bootstrap: Bootstrap) -> dict[int, Figure]:
    """A draw keeps the gallery as it is: another gallery would be another task."""
    is_found = (place[:, None] <= np.asarray(ranks)).astype(np.float64)
    with np.errstate(invalid="ignore"):
        draws = np.reshape([times[people] @ is_found / times[people].sum() for times in bootstrap], (-1, len(ranks)))
    return {k: Figure(float(share), drawn) for k, share, drawn in zip(ranks, is_found.mean(0), draws.T, strict=True)}
