"""Shows where the errors are: the results by track length, and the highest non-mated scores."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.evaluation.metrics import Estimate, FalseAccept
from conan_engine.evaluation.roc import Bootstrap
from conan_engine.evaluation.vectors import Mask

_GROUP_STARTS = (2, 5, 10, 20, 50, 100, 200, 500)
_MIN_GROUP = 10
_WORST = 10
_CANDIDATES = 1000


class LengthGroups:
    """Groups probes by their number of rows, with at least ten in a group. `counts` has each group's label and size."""

    def __init__(self, lengths: Integers) -> None:
        starts = [int(lengths.min())]
        for start in _GROUP_STARTS:
            if min(((lengths >= starts[-1]) & (lengths < start)).sum(), (lengths >= start).sum()) >= _MIN_GROUP:
                starts.append(start)
        self._starts = starts
        labels = [f"{first}" if stop == first + 1 else f"{first}-{stop - 1}" for first, stop in pairwise(starts)]
        self.counts = dict(zip([*labels, f"{starts[-1]}+"], self._members(lengths).sum(0).tolist(), strict=True))

    def shares(self, is_hit: Mask, lengths: Integers, subjects: Integers, bootstrap: Bootstrap) -> dict[str, Estimate]:
        """Returns the share of hits in each group. The arguments describe the probe of each pair or search."""
        return dict(zip(self.counts, bootstrap.shares(is_hit[:, None], subjects, self._members(lengths)), strict=True))

    def _members(self, lengths: Integers) -> Mask:
        """Returns [probes, groups]: which group each probe is in."""
        members: Mask = np.digitize(lengths, self._starts[1:])[:, None] == np.arange(len(self._starts))
        return members


def highest(scores: Floats) -> Integers:
    """Returns the indices of the scores among which `worst_false_accepts` chooses, in no order."""
    return np.argpartition(-scores, min(_CANDIDATES, len(scores)) - 1)[:_CANDIDATES]


def worst_false_accepts(scores: Floats, pairs: NDArray[np.integer], subjects: NDArray[np.integer]) -> list[FalseAccept]:
    """Returns the highest-scoring of the non-mated `pairs` [2, n], and only one for any two `subjects` [T]."""
    worst: dict[frozenset[int], FalseAccept] = {}
    for index in sorted(highest(scores).tolist(), key=lambda index: (-scores[index], index)):
        if scores[index] > -np.inf:
            pair = pairs[:, index].tolist()
            worst.setdefault(frozenset(subjects[pair].tolist()), FalseAccept(float(scores[index]), pair[0], pair[1]))
    return list(worst.values())[:_WORST]
