"""Each probe's best gallery templates, by an exact search in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.vectors import directions, require_vectors, vectors_of

_TILE = 2048
_MOST_KEPT = 1 << 20


@dataclass(frozen=True, eq=False)
class Matches:
    """For a run of probes, best first. Of equal scores, the earlier gallery template comes first.

    A place that nothing fills has the score -inf: a template with no usable face matches nothing.
    """

    probes: slice
    gallery: Integers  # [probes, k]: indices of templates
    scores: NDArray[np.float32]  # [probes, k]: cosines


def match(probes: Dataset, gallery: Dataset, k: int, tile: int = _TILE) -> Iterator[Matches]:
    """Both hold one vector per template. They are checked at once, and searched as the result is read."""
    if k < 1:
        raise InputError(f"k must be at least 1, not {k}")
    for name, stored in (("the probes", probes), ("the gallery", gallery)):
        if not len(stored):
            raise InputError(f"there is no template in {name}")
        require_vectors(stored, name)
    if probes.fingerprint != gallery.fingerprint:
        ours, theirs = ("none" if side.fingerprint is None else side.fingerprint for side in (probes, gallery))
        raise InputError(
            f"the vectors are from different checkpoints: the probes have the fingerprint {ours}, and the gallery "
            f"{theirs}; aggregate both with one model"
        )
    if probes.dim != gallery.dim:
        raise InputError(f"the probes' vectors are {probes.dim} wide, but the gallery's {gallery.dim}")
    return _search(probes, gallery, min(k, len(gallery)), tile)


def _search(probes: Dataset, gallery: Dataset, k: int, tile: int) -> Iterator[Matches]:
    # Many probes go together, as each run of them reads the whole gallery.
    for span, left, lacks_left in _tiles(probes, max(1, min(2 * tile, _MOST_KEPT // k))):
        best = Matches(span, np.zeros((len(left), k), np.int64), np.full((len(left), k), -np.inf, np.float32))
        for part, right, lacks_right in _tiles(gallery, max(tile, min(k, _MOST_KEPT // 32))):
            scores = left @ right.T
            scores[lacks_left] = scores[:, lacks_right] = -np.inf
            _admit(best, scores, part.start)
        yield best


def _tiles(stored: Dataset, size: int) -> Iterator[tuple[slice, NDArray[np.float32], NDArray[np.bool_]]]:
    for first in range(0, len(stored), size):
        span = slice(first, min(first + size, len(stored)))
        part = stored.select(np.arange(span.start, span.stop))
        yield span, *directions(vectors_of(part), part.template_ids)


def _admit(best: Matches, scores: NDArray[np.float32], first: int) -> None:
    """Updates `best` with the scores against the gallery templates from `first` on."""
    k = best.scores.shape[1]
    # After the first tiles few scores beat a probe's kth best, so most probes need no more than this maximum.
    rows = np.flatnonzero(scores.max(1) > best.scores[:, -1])
    scores = scores[rows]
    enters = scores > best.scores[rows, -1:]
    if len(crowded := np.flatnonzero(np.count_nonzero(enters, axis=1) > k)):
        enters[crowded] &= scores[crowded] >= np.partition(scores[crowded], -k)[:, -k, None]
    owners, columns = np.divmod(np.flatnonzero(enters), scores.shape[1])
    all_owners = np.concatenate([np.repeat(np.arange(len(rows)), k), owners])
    all_scores = np.concatenate([best.scores[rows].ravel(), scores[owners, columns]])
    order = np.lexsort((-all_scores, all_owners))  # stable, so a tie goes to the earlier template
    kept = order[np.searchsorted(all_owners[order], np.arange(len(rows)))[:, None] + np.arange(k)]
    best.gallery[rows] = np.concatenate([best.gallery[rows].ravel(), first + columns])[kept]
    best.scores[rows] = all_scores[kept]
