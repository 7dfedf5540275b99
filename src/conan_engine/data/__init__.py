"""Data files: an embedding matrix, and a table that says which template each row belongs to."""

from conan_engine.data.aggregation import Aggregator, aggregate_dataset
from conan_engine.data.dataset import Dataset
from conan_engine.data.loading import load_dataset

__all__ = ["Aggregator", "Dataset", "aggregate_dataset", "load_dataset"]
