"""The graph's view of its inputs: what is wrong with them, rows that are safe to compute on, and sums over rows."""

from __future__ import annotations

from functools import reduce

import numpy as np

from conan_export.onnx.nodes import Graph, Value
from conan_kernels.status import MAX_MAGNITUDE, MIN_MAGNITUDE, MIN_NORM, Cause

LARGEST = float(np.finfo(np.float32).max)
"""`x <= LARGEST` is false for NaN and for infinity."""

_FILLER = 2 * MAX_MAGNITUDE  # sorts after every real value, and stays finite when squared
_BLOCK_ROWS = 64
_GROUP_BLOCKS = 32


class Batch:
    """N is padded to P = groups x blocks x block rows, and sums go level by level.

    One float32 sum over 65,536 rows can be 6e-4 off, and TensorRT has no float64. Each of the three sizes only grows
    with N, so that the largest shape of a TensorRT profile also needs the most memory.
    """

    def __init__(self, graph: Graph, dim: int) -> None:
        self.graph, self.dim = graph, dim
        self.embeddings, self.given_lengths, role = (Value(graph, name) for name in ("embeddings", "lengths", "role"))
        self.given_width = self.embeddings.size(1)
        self.width = self.given_width.op("Max", [1])
        self._block_rows = self.width.op("Min", [_BLOCK_ROWS])
        self._blocks = _divide_up(self.width, _BLOCK_ROWS).op("Min", [_GROUP_BLOCKS])
        self._groups = _divide_up(self.width, _BLOCK_ROWS * _GROUP_BLOCKS)
        padded_width = self._groups * self._blocks * self._block_rows
        padded = self.embeddings.op("Pad", graph.shape(0, 0, 0, 0, padded_width - self.given_width, 0))

        lengths, role = self.given_lengths.cast(np.int64), role.cast(np.int64)
        self.role = role.op("Max", [[0]]).op("Min", [[1]]).reshape(-1)  # [B]
        self.lengths = lengths.op("Max", [[1]]).op("Min", self.width.reshape(1, 1)).reshape(0, 1, 1)  # [B, 1, 1]
        self.count = self.lengths.cast(np.float32)
        self.present = self.places(padded_width).reshape(1, -1, 1) < self.lengths  # [B, P, 1]

        # A maximum may skip a NaN, but a sum never does.
        squares, peaks = padded.reduce("SumSquare", 2), padded.op("Abs").reduce("Max", 2)
        usable = self.present & (peaks <= MAX_MAGNITUDE) & (squares <= LARGEST)
        self.rows = usable.where(padded, _FILLER)  # [B, P, D]; no NaN reaches a sort or a product with 0
        self.norms = usable.where(squares, 0.0).op("Sqrt")  # [B, P, 1]
        self.faults = {  # each [B, 1]
            Cause.NO_ROWS: self.given_width.reshape(1, 1) < [[1]],
            Cause.LENGTH: ~lengths.op("Equal", self.lengths.reshape(0, 1)),
            Cause.ROLE: ~role.op("Equal", self.role.reshape(-1, 1)),
            Cause.MAGNITUDE: _any_row(self.present & ~usable),
            Cause.VANISHING: usable.where(peaks, 0.0).reduce("Max", 1, keep=False) <= MIN_MAGNITUDE,
            Cause.ZERO_ROW: _any_row(usable & (self.norms <= MIN_NORM)),
        }

    def places(self, count: Value) -> Value:
        """int64 0 .. count - 1."""
        return self.graph.op("Range", 0, count.op("Squeeze", [0]), 1)

    def by_role(self, table: np.ndarray) -> Value:
        """[2, ...] -> [B, ...]."""
        return self.graph.op("Gather", table, self.role)

    def total(self, values: Value, columns: int = 1) -> Value:
        """[B, P, columns] -> [B, 1, columns], the sum over P."""
        return self._sum_blocks(self._in_blocks(values, columns).reduce("Sum", 2), 1, columns)

    def pool(self, weights: Value, rows: Value, heads: int = 1) -> Value:
        """[B, P, heads] weights and [B, P, D] rows -> [B, heads, D], the weighted sums."""
        sums = self._in_blocks(weights, heads).transpose(0, 1, 3, 2) @ self._in_blocks(rows, self.dim)
        return self._sum_blocks(sums, heads, self.dim)

    def _in_blocks(self, values: Value, columns: int) -> Value:
        return values.reshape(0, self._groups * self._blocks, self._block_rows, columns)

    def _sum_blocks(self, sums: Value, heads: int, columns: int) -> Value:
        grouped = sums.reshape(0, self._groups, self._blocks, heads * columns)
        return grouped.reduce("Sum", 2, keep=False).reduce("Sum", 1).reshape(0, heads, columns)

    def status(self) -> Value:
        """int32 [B, 1]: the one of `faults` that `Cause` lists first."""
        return reduce(
            lambda status, cause: self.faults[cause].where(np.int32(cause), status),
            [cause for cause in reversed(Cause) if cause in self.faults],
            self.graph.value(np.int32(Cause.OK)),
        )


def _any_row(flags: Value) -> Value:
    """bool [B, P, 1] -> [B, 1]."""
    return flags.cast(np.float32).reduce("Max", 1, keep=False) > 0.0


def _divide_up(size: Value, divisor: int) -> Value:
    return (size + (divisor - 1)) / divisor
