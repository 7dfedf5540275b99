"""Computes the six statistics with standard ONNX operators, from one sort, in O(B N D) memory."""

from collections.abc import Sequence

import numpy as np

from conan_export.onnx.inputs import GraphInputs
from conan_export.onnx.nodes import Value
from conan_kernels import STATISTICS


def standard_statistics(inputs: GraphInputs, used: Sequence[int]) -> Value:
    """Returns the statistics [B, len(used), D] that `used` indexes in STATISTICS. Unused nodes are pruned later."""
    graph, dim = inputs.graph, inputs.dim
    columns = graph.op("TopK", inputs.rows, inputs.width, outputs=2, axis=1, largest=0)

    def at(indices: Value) -> Value:
        return columns.op("GatherElements", indices.op("Expand", [1, 1, dim]), axis=1)

    last = inputs.lengths - 1
    median = at(last / 2)

    # The median is within one standard deviation of the mean, so moments about it lose nothing to a common offset.
    centred, mask = inputs.rows - median, inputs.mask.cast(np.float32)
    shift = inputs.pool(mask, centred) / inputs.count
    by_name = {
        "max": at(last),
        "min": columns.slice(1, 0, 1),
        "mean": median + shift,
        "var": inputs.pool(mask, centred * centred) / inputs.count - shift * shift,
        "mode": at(_start_of_longest_run(inputs, columns)),
        "median": median,
    }
    return graph.op("Concat", *(by_name[STATISTICS[index]] for index in used), axis=1)


def _start_of_longest_run(inputs: GraphInputs, columns: Value) -> Value:
    """Returns the mode's index [B, 1, D] in columns [B, N, D] sorted along N. The smallest value wins a tie."""
    # ONNX has no cummax, so runs of equal values are numbered, and each run's start is scattered to its number's slot.
    indices = inputs.indices(inputs.width)
    is_start = (columns > columns.op("Gather", (indices - 1).op("Max", [0]), axis=1)).cast(np.int32)
    # A row that starts no run writes 0 to slot 0, the first run's start, so the order of the writes doesn't matter.
    slots = is_start.op("CumSum", 1) * is_start
    # Unwritten slots hold the length, which ends the last real run and leaves the padding's run empty.
    blank = inputs.lengths.cast(np.int32).op("Expand", inputs.graph.shape(1, inputs.width + 1, inputs.dim))
    table = blank.op("ScatterElements", slots, is_start * indices.cast(np.int32).reshape(1, -1, 1), axis=1)
    starts, ends = table.slice(1, 0, inputs.width), table.slice(1, 1, inputs.width + 1)
    run_lengths = ends - starts
    # ArgMax would be shorter, but TensorRT turns it into a TopK, which may break ties in any order.
    is_shorter = (run_lengths < run_lengths.reduce("Max", 1)).cast(np.int32)
    return (starts + is_shorter * inputs.width.cast(np.int32)).reduce("Min", 1)
