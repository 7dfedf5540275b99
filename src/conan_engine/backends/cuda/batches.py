"""The shapes in which templates go to the GPU: short ones together, and long ones by length bucket."""

from collections.abc import Iterator

import numpy as np

from conan_engine.arguments import Integers
from conan_engine.templates import Templates
from conan_kernels.cuda import LARGEST_TILE

SIZES = (1, 2, 8, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
"""Short templates are padded with empty lines to the next of these, which costs only the dense layers anything."""
LONG_ROWS = 65_536
"""The room in a batch of long templates. A longer one goes alone, and its work hides the launches."""


def shapes() -> dict[int, tuple[int, ...]]:
    """Capacity -> the batch sizes that have a graph."""
    capacities = (1 << power for power in range(LARGEST_TILE.bit_length(), LONG_ROWS.bit_length()))
    return {LARGEST_TILE: SIZES} | {rows: tuple(sorted({1, LONG_ROWS // rows})) for rows in capacities}


def batches(templates: Templates, most: int) -> Iterator[tuple[Integers | slice, int]]:
    """(which templates, their capacity), with at most `most` short ones at a time."""
    lengths = templates.lengths
    if templates.longest <= LARGEST_TILE:
        yield from ((slice(first, first + most), LARGEST_TILE) for first in range(0, len(lengths), most))
        return
    rounded = LARGEST_TILE << np.frexp((lengths - 1) // LARGEST_TILE)[1].astype(np.int64)
    capacities = np.where(lengths > LONG_ROWS, lengths, rounded)
    for capacity in np.unique(capacities).tolist():
        indices = np.flatnonzero(capacities == capacity)
        size = most if capacity == LARGEST_TILE else max(LONG_ROWS // capacity, 1)
        yield from ((indices[first : first + size], capacity) for first in range(0, len(indices), size))
