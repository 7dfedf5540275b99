"""Training sees rows of about unit length, so one set of defaults suits every extractor.

The checkpoint takes the rows as they are: the factor is folded into its weights afterwards.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from conan_engine.checkpoint import Checkpoint
from conan_engine.data import Dataset
from conan_engine.data.aggregation import named_by_id
from conan_engine.errors import Cause
from conan_engine.result import refuse_first
from conan_kernels.status import MAX_MAGNITUDE, MIN_MAGNITUDE

ROW_NORM_MARGIN = 1.5
"""Wide of any template seen, yet under 2, so that unit rows are refused by a model whose rows had a norm of 2."""


def mean_row_norms(dataset: Dataset) -> NDArray[np.float64]:
    """[T], in one pass over the file. It refuses the values that an engine would, before any time goes on training."""
    norms = np.empty(len(dataset))
    for span, chunk in dataset.chunks():
        rows, starts = chunk.rows().astype(np.float64), chunk.offsets[:-1]
        largest = np.maximum.reduceat(np.maximum(rows.max(1), -rows.min(1)), starts)
        is_bad = [~(largest <= MAX_MAGNITUDE), largest <= MIN_MAGNITUDE]
        with named_by_id(chunk):
            refuse_first(np.select(is_bad, [Cause.MAGNITUDE, Cause.VANISHING]).astype(np.int32))
        norms[span] = np.add.reduceat(np.sqrt(np.vecdot(rows, rows)), starts) / chunk.lengths
    return norms


def row_norm_bounds(norms: NDArray[np.float64], earlier: tuple[float, float] | None = None) -> tuple[float, float]:
    """The config's `row_norm`, to three digits. It takes in the `earlier` one."""
    low, high = float(f"{norms.min() / ROW_NORM_MARGIN:.3g}"), float(f"{norms.max() * ROW_NORM_MARGIN:.3g}")
    return (min(low, earlier[0]), max(high, earlier[1])) if earlier else (low, high)


def for_scaled_rows(checkpoint: Checkpoint, scale: float) -> Checkpoint:
    """The checkpoint that gives for `scale * rows` what this one gives for `rows`."""
    config = checkpoint.config
    # The whole summary grows with the rows, so that its parts stay of like size for a reduced precision.
    powers = np.repeat([2 if part == "var" else 1 for part in config.summary], config.dim)
    factors = {
        "tokens": scale,
        "attention.in_proj_weight": np.repeat([1 / scale, 1 / scale, 1], config.dim)[:, None],
        "attention.in_proj_bias": np.repeat([1, 1, scale], config.dim),
        "attention.out_proj.bias": scale,
        "mlp.0.weight": float(scale) ** -powers,
        "probe.bias": 1 if config.pool_unit_rows else scale,
    }
    scaled = {name: checkpoint.tensors[name] * np.asarray(factor, np.float32) for name, factor in factors.items()}
    return replace(checkpoint, tensors=checkpoint.tensors | scaled)
