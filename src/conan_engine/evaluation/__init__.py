"""How well vectors tell people apart. NumPy only."""

from conan_engine.evaluation.all_pairs import AllPairs
from conan_engine.evaluation.baselines import mean_pooling
from conan_engine.evaluation.metrics import FARS, Metrics

__all__ = ["FARS", "AllPairs", "Metrics", "mean_pooling"]
