"""Data files: embeddings, and which template each row belongs to."""

from conan_engine.data.aggregation import Aggregator, aggregate_dataset
from conan_engine.data.dataset import Dataset
from conan_engine.data.loading import load_dataset
from conan_engine.data.reading import Reading

__all__ = ["Aggregator", "Dataset", "Reading", "aggregate_dataset", "load_dataset"]
