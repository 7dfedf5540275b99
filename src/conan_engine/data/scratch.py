"""Arrays in a temporary file, so that they may be larger than memory. The file has no name, and goes with the array."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK_VALUES = 1 << 22


def scratch_matrix(rows: int, dim: int, folder: Path | None = None) -> NDArray[np.float32]:
    """Zeros [rows, dim]."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, so that a full disk is an error here and not a crash in a later store.
        for zeros in blocks_of(np.broadcast_to(np.float32(0), (rows, dim))):
            file.write(bytes(zeros.nbytes))
        file.flush()
        return np.asarray(np.memmap(file, np.float32, "r+", shape=(rows, dim)))


def stacked(blocks: Iterable[NDArray[Any]]) -> NDArray[np.float32]:
    """The blocks [N, D], one below the other."""
    rows = dim = 0
    with tempfile.TemporaryFile() as file, np.errstate(over="ignore"):  # infinity is refused by template, later
        for block in blocks:
            file.write(np.ascontiguousarray(block, np.float32).data)
            rows, dim = rows + len(block), block.shape[1]
        file.flush()
        return np.asarray(np.memmap(file, np.float32, "r", shape=(rows, dim))) if rows else np.empty((0, 0), np.float32)


def blocks_of(matrix: Any) -> Iterator[Any]:
    """Runs of a matrix's rows, of bounded size. It may be anything with a shape that can be sliced."""
    return (matrix[span] for span in row_spans(matrix.shape[0], prod(matrix.shape[1:])))


def row_spans(rows: int, dim: int) -> Iterator[slice]:
    """Cuts a matrix of this shape into blocks of bounded size."""
    step = max(1, _BLOCK_VALUES // max(1, dim))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))
