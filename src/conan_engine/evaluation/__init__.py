"""How well vectors tell people apart. NumPy only."""

from conan_engine.evaluation.all_pairs import AllPairs
from conan_engine.evaluation.baselines import mean_pooling, media_pooling
from conan_engine.evaluation.metrics import FARS, FPIRS, RANKS, Figure, Metrics
from conan_engine.evaluation.pair_list import PairList

__all__ = ["FARS", "FPIRS", "RANKS", "AllPairs", "Figure", "Metrics", "PairList", "mean_pooling", "media_pooling"]
