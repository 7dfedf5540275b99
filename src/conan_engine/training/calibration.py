"""Chooses the MLP's layers that must stay in float32 for a reduced precision to keep its error bound.

How much a rounded activation moves a vector depends on the extractor, so it is measured, with the `int8` engine. The
error of `fp16` has the same causes, at about a fifteenth of the size, so that choice serves both.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from conan_engine.arguments import Floats
from conan_engine.backends.cpu import CpuBackend
from conan_engine.checkpoint import Checkpoint
from conan_engine.data import Dataset
from conan_engine.engine import Engine

BATCHES = 8
LIMIT, UNLABELLED_LIMIT = 0.008, 0.006
"""The largest error that 99 % of the samples may have.

Both are below the bound of 0.01, as new subjects have larger errors, and unlabelled samples have no gallery photos.
"""


def with_float32_layers(checkpoint: Checkpoint, samples: Sequence[Dataset], limit: float = LIMIT) -> Checkpoint:
    """Returns the checkpoint with as many `float32_layers` as `samples` need, the smallest layers first."""
    widths = checkpoint.config.widths
    by_size = sorted(range(len(widths) - 1), key=lambda layer: widths[layer] * widths[layer + 1])
    exact = engine_vectors(checkpoint, "fp32", samples)
    for count in range(len(by_size) + 1):
        checkpoint = replace(checkpoint, config=replace(checkpoint.config, float32_layers=tuple(by_size[:count])))
        errors = np.linalg.norm(engine_vectors(checkpoint, "int8", samples) - exact, axis=1)
        if np.quantile(errors, 0.99) <= limit:
            break
    return checkpoint


def engine_vectors(checkpoint: Checkpoint, precision: str, samples: Iterable[Dataset]) -> Floats:
    """Returns the CPU engine's vectors [T, D] for all the samples' templates."""
    engine = Engine("cpu", CpuBackend(checkpoint, precision, check_row_norm=False))
    results = (engine.aggregate(one.rows(), lengths=one.lengths, role=one.roles, strict=False) for one in samples)
    return np.concatenate([result.vectors for result in results])
