"""How high a model scores pairs of different people, from which `match` sets its default threshold.

The scores' spread depends on the extractor and on the training run, so no fixed threshold suits every checkpoint.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

TAIL_FAR = 0.01
"""The share of non-mated pairs that lie in a tail."""
MIN_SUBJECTS = 100
"""The fewest subjects for which `train` measures the tails. With fewer, new people can score far higher."""

_FPIR = 0.001  # the share of strangers that a default threshold aims to admit
_TRACKS_FPIR = 0.0001  # lower, as the blurred tracks of another camera can be more alike than the training tracks
_MIN_GALLERY_SIZE = 1000  # the people of one small gallery can be more alike than training subjects are


class NonMatedTails(NamedTuple):
    """Two exponential tails of atanh(cosine): for probes against gallery templates, and for probes against probes.

    A tail begins at its `start`, and its `scale` is the mean excess over that.
    """

    start: float
    scale: float
    track_start: float
    track_scale: float

    @classmethod
    def parse(cls, values: Iterable[Any]) -> Self:
        """Returns the tails that four numbers describe. Raises `ValueError` for anything else."""
        try:
            tails = cls(*map(float, values))
            if all(map(math.isfinite, tails)) and min(tails.scale, tails.track_scale) >= 0:
                return tails
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError("non_mated_tails must be four finite numbers, of which the second and fourth aren't negative")

    def for_poor_gallery(self) -> Self:
        """Returns the tails for a gallery whose photos are as poor as a track's frames.

        Their threshold is at least that of either tail, at every size of gallery.
        """
        # A threshold is a line in log(1 / FAR). This one starts at the higher of the two, and has the steeper slope.
        scale, log_ratio = max(self.scale, self.track_scale), math.log(TAIL_FAR / _FPIR * _MIN_GALLERY_SIZE)
        start = max(
            self.start + (self.scale - scale) * log_ratio, self.track_start + (self.track_scale - scale) * log_ratio
        )
        return self._replace(start=start, scale=scale)

    def threshold(self, gallery_size: int, tracks: bool) -> float:
        """Returns the default threshold for a gallery of this size, or of 1,000 templates if it is smaller."""
        start, scale = (self.track_start, self.track_scale) if tracks else (self.start, self.scale)
        far = (_TRACKS_FPIR if tracks else _FPIR) / max(gallery_size, _MIN_GALLERY_SIZE)
        return round(math.tanh(start + scale * math.log(TAIL_FAR / far)), 3)
