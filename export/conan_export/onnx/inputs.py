"""The nodes that validate and pad the graph's inputs, and that sum over rows."""

import numpy as np

from conan_export.onnx.nodes import Graph, Value
from conan_kernels.status import MAX_MAGNITUDE, MIN_MAGNITUDE, MIN_NORM, Cause

FLOAT_MAX = float(np.finfo(np.float32).max)
"""`x <= FLOAT_MAX` is false for NaN and for infinity."""

_FILLER = 2 * MAX_MAGNITUDE  # sorts after every real value, and stays finite when squared
_BLOCK_ROWS = 64
_GROUP_BLOCKS = 32


class GraphInputs:
    """The graph's inputs, clamped and padded so that they are safe to compute on, with the reasons to refuse them.

    N is padded to P = groups x blocks x rows in a block, and sums go through those three levels: a single float32 sum
    over 65,536 rows can be 6e-4 off, and TensorRT has no float64. None of the three sizes shrinks as N grows, so the
    largest shape of a TensorRT profile also needs the most memory.
    """

    def __init__(self, graph: Graph, dim: int) -> None:
        self.graph, self.dim = graph, dim
        self.embeddings, self.raw_lengths, role = (Value(graph, name) for name in ("embeddings", "lengths", "role"))
        self.raw_width = self.embeddings.size(1)
        self.width = self.raw_width.op("Max", [1])
        self._block_rows = self.width.op("Min", [_BLOCK_ROWS])
        self._blocks = _ceil_div(self.width, _BLOCK_ROWS).op("Min", [_GROUP_BLOCKS])
        self._groups = _ceil_div(self.width, _BLOCK_ROWS * _GROUP_BLOCKS)
        padded_width = self._groups * self._blocks * self._block_rows
        padded = self.embeddings.op("Pad", graph.shape(0, 0, 0, 0, padded_width - self.raw_width, 0))

        lengths, role = self.raw_lengths.cast(np.int64), role.cast(np.int64)
        self.role = role.op("Max", [[0]]).op("Min", [[1]]).reshape(-1)  # [B]
        self.lengths = lengths.op("Max", [[1]]).op("Min", self.width.reshape(1, 1)).reshape(0, 1, 1)  # [B, 1, 1]
        self.count = self.lengths.cast(np.float32)
        self.mask = self.indices(padded_width).reshape(1, -1, 1) < self.lengths  # [B, P, 1]

        # A maximum may skip a NaN, but a sum never does.
        squares, peaks = padded.reduce("SumSquare", 2), padded.op("Abs").reduce("Max", 2)
        usable = self.mask & (peaks <= MAX_MAGNITUDE) & (squares <= FLOAT_MAX)
        self.rows = usable.where(padded, _FILLER)  # [B, P, D]; no NaN reaches a sort or a product with 0
        self.norms = usable.where(squares, 0.0).op("Sqrt")  # [B, P, 1]
        self.refusals = {  # each [B, 1]
            Cause.NO_ROWS: self.raw_width.reshape(1, 1) < [[1]],
            Cause.LENGTH: ~lengths.op("Equal", self.lengths.reshape(0, 1)),
            Cause.ROLE: ~role.op("Equal", self.role.reshape(-1, 1)),
            Cause.MAGNITUDE: _any_row(self.mask & ~usable),
            Cause.VANISHING: usable.where(peaks, 0.0).reduce("Max", 1, keep=False) <= MIN_MAGNITUDE,
            Cause.ZERO_ROW: _any_row(usable & (self.norms <= MIN_NORM)),
        }

    def indices(self, count: Value) -> Value:
        """Returns 0 .. count - 1 as int64."""
        return self.graph.op("Range", 0, count.op("Squeeze", [0]), 1)

    def by_role(self, table: np.ndarray) -> Value:
        """Selects each template's entry by its role: [2, ...] -> [B, ...]."""
        return self.graph.op("Gather", table, self.role)

    def sum_rows(self, values: Value, columns: int = 1) -> Value:
        """Sums over the rows: [B, P, columns] -> [B, 1, columns]."""
        return self._sum_blocks(self._in_blocks(values, columns).reduce("Sum", 2), 1, columns)

    def pool(self, weights: Value, rows: Value, heads: int = 1) -> Value:
        """Returns the weighted sums [B, heads, D] of rows [B, P, D] under weights [B, P, heads]."""
        sums = self._in_blocks(weights, heads).transpose(0, 1, 3, 2) @ self._in_blocks(rows, self.dim)
        return self._sum_blocks(sums, heads, self.dim)

    def _in_blocks(self, values: Value, columns: int) -> Value:
        return values.reshape(0, self._groups * self._blocks, self._block_rows, columns)

    def _sum_blocks(self, sums: Value, heads: int, columns: int) -> Value:
        grouped = sums.reshape(0, self._groups, self._blocks, heads * columns)
        return grouped.reduce("Sum", 2, keep=False).reduce("Sum", 1).reshape(0, heads, columns)

    def status(self) -> Value:
        """Returns int32 [B, 1]: of the `refusals` that hold for each template, the one that `Cause` lists first."""
        status = self.graph.value(np.int32(Cause.OK))
        for cause in reversed(Cause):
            if cause in self.refusals:
                status = self.refusals[cause].where(np.int32(cause), status)
        return status


def _any_row(flags: Value) -> Value:
    """Returns whether any row of each template is flagged: bool [B, P, 1] -> [B, 1]."""
    return flags.cast(np.float32).reduce("Max", 1, keep=False) > 0.0


def _ceil_div(size: Value, divisor: int) -> Value:
    return (size + (divisor - 1)) / divisor
