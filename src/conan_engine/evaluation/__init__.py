"""Measures verification and identification accuracy, with bootstrap confidence intervals. It needs only NumPy.

A protocol (`all_pairs`, `pair_list`) chooses the pairs of templates to compare, feeds their scores to `roc`, and
returns `metrics.Metrics`; a new protocol is one more such module. `vectors` pools or reads the vectors to score.
`breakdown` shows where the errors are. `mixtures` adds a second person's rows to templates, and `mixed_tracks`
scores a pooling method on those.
"""

from conan_engine.evaluation.all_pairs import AllPairs
from conan_engine.evaluation.metrics import Estimate, Metrics
from conan_engine.evaluation.mixed_tracks import MixedMetrics, MixedTracks
from conan_engine.evaluation.pair_list import PairList
from conan_engine.evaluation.vectors import mean_pooling, media_pooling

__all__ = [
    "AllPairs",
    "Estimate",
    "Metrics",
    "MixedMetrics",
    "MixedTracks",
    "PairList",
    "mean_pooling",
    "media_pooling",
]
