"""Finds each probe's best gallery templates, by an exact search in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.vectors import require_vectors, unit_vectors, vectors_of

_TILE = 2048
_MAX_KEPT = 1 << 20  # matches held at once


@dataclass(frozen=True, eq=False)
class Matches:
    """The top k matches of some consecutive probes, best first. Of equal scores, the earlier template comes first.

    A rank with no match has the score -inf, as a template with no usable face matches nothing.
    """

    probes: slice
    gallery: Integers  # [probes, k]: indices of templates
    scores: Floats  # [probes, k]: cosines


def match(probes: Dataset, gallery: Dataset, k: int, tile: int = _TILE) -> Iterator[Matches]:
    """Searches two datasets of one vector per template. They are checked now, and searched as the result is read."""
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
    for span, queries, is_probe_miss in _tiles(probes, max(1, min(2 * tile, _MAX_KEPT // k))):
        shape = len(queries), k
        best = Matches(span, np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32))
        for part, candidates, is_gallery_miss in _tiles(gallery, max(tile, min(k, _MAX_KEPT // 32))):
            scores = queries @ candidates.T
            scores[is_probe_miss] = scores[:, is_gallery_miss] = -np.inf
            _update_top_k(best, scores, part.start)
        yield best


def _tiles(stored: Dataset, size: int) -> Iterator[tuple[slice, Floats, NDArray[np.bool_]]]:
    """Yields `size` templates at a time: their slice, their unit vectors, and which of them have no usable face."""
    for first in range(0, len(stored), size):
        span = slice(first, min(first + size, len(stored)))
        part = stored.select(np.r_[span])
        yield span, *unit_vectors(vectors_of(part), part.template_ids)


def _update_top_k(best: Matches, scores: Floats, first: int) -> None:
    """Merges into `best` the scores against the gallery templates from `first` on."""
    k = best.scores.shape[1]
    # After the first tiles few scores beat a probe's kth best, so most probes need no more than this maximum.
    rows = np.flatnonzero(scores.max(1) > best.scores[:, -1])
    scores = scores[rows]
    is_better = scores > best.scores[rows, -1:]
    over_k = np.flatnonzero(np.count_nonzero(is_better, axis=1) > k)
    if len(over_k):
        is_better[over_k] &= scores[over_k] >= np.partition(scores[over_k], -k)[:, -k, None]
    new_rows, columns = np.divmod(np.flatnonzero(is_better), scores.shape[1])
    all_rows = np.append(np.repeat(np.arange(len(rows)), k), new_rows)
    all_scores = np.append(best.scores[rows], scores[new_rows, columns])
    order = np.lexsort((-all_scores, all_rows))  # stable, so a tie goes to the earlier template
    starts = np.searchsorted(all_rows[order], np.arange(len(rows)))
    kept = order[starts[:, None] + np.arange(k)]
    best.gallery[rows] = np.append(best.gallery[rows], first + columns)[kept]
    best.scores[rows] = all_scores[kept]
