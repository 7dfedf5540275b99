"""Matrices in an anonymous temporary file, so that they may be larger than memory."""

import tempfile
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats

_BLOCK_VALUES = 1 << 22


def stacked(blocks: Iterable[NDArray[Any]], folder: Path | None = None) -> Floats:
    """Writes blocks [N, D] one below the other into a temporary file, and returns the memory-mapped matrix."""
    rows = dim = 0
    with tempfile.TemporaryFile(dir=folder) as file, np.errstate(over="ignore"):  # infinity is refused later
        for block in blocks:
            file.write(np.ascontiguousarray(block, np.float32).data)
            rows += len(block)
            dim = block.shape[1]
        if not rows:  # an empty file can't be mapped
            return np.empty((0, 0), np.float32)
        file.flush()
        return np.asarray(np.memmap(file, np.float32, shape=(rows, dim)))


def scratch_matrix(rows: int, dim: int, folder: Path | None = None) -> Floats:
    """Returns zeros [rows, dim]. They are written out, so that a full disk is an error now and not a crash later."""
    return stacked(blocks_of(np.broadcast_to(np.float32(0), (rows, dim))), folder)


def blocks_of(matrix: Any) -> Iterator[Any]:
    """Yields a matrix's rows in blocks of bounded size. It may be anything with a shape that can be sliced."""
    return (matrix[span] for span in row_spans(matrix.shape[0], prod(matrix.shape[1:])))


def row_spans(rows: int, dim: int) -> Iterator[slice]:
    """Yields the slices that cut a matrix of this shape into blocks of bounded size."""
    step = max(1, _BLOCK_VALUES // max(1, dim))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))
