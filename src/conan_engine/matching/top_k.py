"""Finds each probe's best gallery templates, by an exact search in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.vectors import unit_vectors, vectors_of

_TILE = 2048
_MAX_KEPT = 1 << 20  # matches held at once


@dataclass(frozen=True, eq=False)
class Matches:
    """Each probe's top k matches, best first. Of equal scores, the earlier template comes first.

    A rank with no match has the score -inf, and the gallery's size as its index. Used by mistake, that index raises an
    error, where -1 would name the last person in the gallery.
    """

    indices: Integers  # [probes, k]: positions in the gallery
    scores: Floats  # [probes, k]: cosines

    @property
    def found(self) -> NDArray[np.bool_]:
        """[probes, k]: which ranks have a match."""
        return self.scores > -np.inf


def top_k(
    probes: Dataset, gallery: Dataset | None, k: int, threshold: float | None = None, tile: int = _TILE
) -> Iterator[tuple[slice, Matches]]:
    """Yields consecutive spans of the probes, each with its matches. Every template is one vector, or none.

    Scores below `threshold` are no match. With no `gallery`, each probe is searched for among the other probes.
    """
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r}")
    check_threshold(threshold)
    searched = probes if gallery is None else gallery
    require_comparable(probes, searched, "probes")
    # Many probes go together, as each span of them reads the whole gallery.
    for span, queries, is_probe_miss in _tiles(probes, max(1, min(2 * tile, _MAX_KEPT // k)), "probes"):
        shape = len(queries), k
        best = Matches(np.full(shape, len(searched), np.int64), np.full(shape, -np.inf, np.float32))
        for part, candidates, is_gallery_miss in _tiles(searched, max(tile, min(k, _MAX_KEPT // 32)), "gallery"):
            scores = queries @ candidates.T
            scores[is_probe_miss] = scores[:, is_gallery_miss] = -np.inf
            if gallery is None:
                own = np.arange(max(span.start, part.start), min(span.stop, part.stop))
                scores[own - span.start, own - part.start] = -np.inf
            _update_top_k(best, scores, part.start)
        yield span, thresholded(best, threshold, len(searched))


def thresholded(best: Matches, threshold: float | None, gallery_size: int) -> Matches:
    """Returns the matches, with no match at each rank whose score is below `threshold`."""
    if threshold is None:
        return best
    is_low = best.scores < np.float32(np.clip(threshold, -2, 2))
    return Matches(np.where(is_low, gallery_size, best.indices), np.where(is_low, np.float32(-np.inf), best.scores))


def check_threshold(threshold: object) -> None:
    """Refuses anything but None or a finite number. No score is below NaN, so that would admit everyone."""
    if threshold is not None and not (isinstance(threshold, Real) and isfinite(threshold)):
        shown = threshold if isinstance(threshold, Real) else type(threshold).__name__
        raise InputError(f"the threshold must be a finite number, not {shown}")


def require_comparable(probes: Dataset, gallery: Dataset, name: str) -> None:
    """Refuses vectors of different checkpoints or widths. `name` is what the message calls the probes."""
    if probes.fingerprint != gallery.fingerprint:
        ours, theirs = ("none" if side.fingerprint is None else side.fingerprint for side in (probes, gallery))
        raise InputError(
            f"the vectors are from different checkpoints: the {name} have the fingerprint {ours}, and the gallery "
            f"{theirs}; aggregate both with one model"
        )
    if len(probes) and len(gallery) and probes.dim != gallery.dim:
        raise InputError(f"the {name}' vectors are {probes.dim} wide, but the gallery's {gallery.dim}")


def has_face(stored: Dataset, name: str) -> NDArray[np.bool_]:
    """Returns [T]: which templates have a vector that can match."""
    return ~np.concatenate([np.empty(0, np.bool_), *(is_miss for _, _, is_miss in _tiles(stored, _TILE, name))])


def _tiles(stored: Dataset, size: int, name: str) -> Iterator[tuple[slice, Floats, NDArray[np.bool_]]]:
    """Yields `size` templates at a time: their slice, their unit vectors, and which of them have no usable face."""
    for first in range(0, len(stored), size):
        span = slice(first, min(first + size, len(stored)))
        part = stored.select(np.r_[span])
        try:
            units, is_miss = unit_vectors(vectors_of(part), part.template_ids)
        except InputError as error:
            raise InputError(f"in the {name}, {error.message}") from None
        yield span, units, is_miss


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
    best.indices[rows] = np.append(best.indices[rows], first + columns)[kept]
    best.scores[rows] = all_scores[kept]
