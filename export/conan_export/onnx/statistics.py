"""The six statistics in standard ONNX operators, from one sort, in O(B N D) memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from conan_export.onnx.batch import Batch
from conan_export.onnx.nodes import Value
from conan_kernels import STATISTICS


def standard_statistics(batch: Batch, used: Sequence[int]) -> Value:
    """[B, len(used), D], where `used` indexes STATISTICS. Nodes that no used statistic needs are dropped later."""
    graph, dim = batch.graph, batch.dim
    columns = graph.ops(2, "TopK", batch.rows, batch.width, axis=1, largest=0)[0]

    def at(places: Value) -> Value:
        return columns.op("GatherElements", places.op("Expand", [1, 1, dim]), axis=1)

    last = batch.lengths - 1
    median = at(last / 2)

    # The median is within one deviation of the mean, so moments about it lose nothing to a common offset.
    centred, present = batch.rows - median, batch.present.cast(np.float32)
    shift = batch.pool(present, centred) / batch.count
    found = {
        "max": at(last),
        "min": columns.slice(1, 0, 1),
        "mean": median + shift,
        "var": batch.pool(present, centred * centred) / batch.count - shift * shift,
        "mode": at(_start_of_longest_run(batch, columns)),
        "median": median,
    }
    return graph.op("Concat", *(found[STATISTICS[index]] for index in used), axis=1)


def _start_of_longest_run(batch: Batch, columns: Value) -> Value:
    """[B, N, D] sorted along N -> int32 [B, 1, D]. The first run, and so the smallest value, wins a tie."""
    # ONNX has no cummax. So runs are numbered, and each one's start goes into a table whose steps are their lengths.
    places = batch.places(batch.width)
    is_start = (columns > columns.op("Gather", (places - 1).op("Max", [0]), axis=1)).cast(np.int32)
    # Every other place writes 0 to slot 0, the first run's start, so the order of the writes doesn't matter.
    slots = is_start.op("CumSum", 1) * is_start
    # Unwritten slots hold the length, which ends the last real run and leaves the padding's run empty.
    blank = batch.lengths.cast(np.int32).op("Expand", batch.graph.shape(1, batch.width + 1, batch.dim))
    table = blank.op("ScatterElements", slots, is_start * places.cast(np.int32).reshape(1, -1, 1), axis=1)
    starts, ends = table.slice(1, 0, batch.width), table.slice(1, 1, batch.width + 1)
    runs = ends - starts
    # ArgMax would be shorter, but TensorRT turns it into a TopK, whose choice among equals it doesn't promise.
    is_shorter = (runs < runs.reduce("Max", 1)).cast(np.int32)
    return (starts + is_shorter * batch.width.cast(np.int32)).reduce("Min", 1)
