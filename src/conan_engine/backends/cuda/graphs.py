"""Groups templates into batches by length bucket, and runs each batch as a CUDA graph of its shape."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.backends.cuda.inputs import RowAddresses, readable
from conan_engine.backends.cuda.network import Network
from conan_engine.result import Outputs
from conan_engine.templates import Templates
from conan_kernels.cuda import LARGEST_TILE
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import BatchDescriptor, RaggedBatch

SIZES = (1, 2, 8, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
"""A batch of short templates is padded to the next of these with empty entries, which only the dense layers compute."""
LONG_ROWS = 65_536
"""The rows in a batch of long templates. A longer template runs alone with no graph, as its work hides launches."""


def graph_shapes() -> dict[int, tuple[int, ...]]:
    """Returns the batch sizes that have a graph, by capacity: the most rows that a template in the batch may have."""
    capacities = (1 << power for power in range(LARGEST_TILE.bit_length(), LONG_ROWS.bit_length()))
    return {LARGEST_TILE: SIZES} | {rows: tuple(sorted({1, LONG_ROWS // rows})) for rows in capacities}


def batches(templates: Templates, max_batch: int) -> Iterator[tuple[Integers | slice, int]]:
    """Yields each batch's templates and capacity. Short templates go together, `max_batch` at a time."""
    lengths = templates.lengths
    if templates.longest <= LARGEST_TILE:
        yield from ((slice(first, first + max_batch), LARGEST_TILE) for first in range(0, len(lengths), max_batch))
        return
    rounded = LARGEST_TILE << np.frexp((lengths - 1) // LARGEST_TILE)[1].astype(np.int64)
    capacities = np.where(lengths > LONG_ROWS, lengths, rounded)
    for capacity in np.unique(capacities).tolist():
        indices = np.flatnonzero(capacities == capacity)
        size = max_batch if capacity == LARGEST_TILE else max(LONG_ROWS // capacity, 1)
        yield from ((indices[first : first + size], capacity) for first in range(0, len(indices), size))


class Graphs:
    """The network as one CUDA graph for each shape. Capturing them compiles every kernel that a call can need."""

    def __init__(self, gpu: Gpu, network: Network, dim: int) -> None:
        self._gpu = gpu
        self._dim = dim
        self._sizes = graph_shapes()
        self.max_batch = max(map(max, self._sizes.values()))
        descriptor = BatchDescriptor(gpu, self.max_batch)
        status = gpu.pinned(self.max_batch, dtype=torch.int32)
        self._descriptor, self._status = descriptor, status.numpy()
        self._single = gpu.empty(dim + LARGEST_TILE)  # a vector, then its weights
        self._single_outputs = self._single.data_ptr(), self._single[dim:].data_ptr()

        def launch(size: int, capacity: int) -> None:
            network(RaggedBatch(gpu, dim, descriptor.table(size, dim), capacity), status)

        keys = [(size, capacity) for capacity, sizes in self._sizes.items() for size in reversed(sizes)]
        self._launch = launch
        self._replays = dict(zip(keys, gpu.capture([partial(launch, *key) for key in keys]), strict=True))

    def run(self, templates: Templates, vectors: int, weights: int, status: NDArray[np.int32]) -> None:
        """Writes the outputs at these addresses, and fills `status`. Returns when the GPU is done."""
        addresses = RowAddresses(templates)
        for selected, capacity in batches(templates, self.max_batch):
            with self._gpu.graph_lock:
                try:
                    count = addresses.write(self._descriptor, selected, vectors, weights)
                    if sizes := self._sizes.get(capacity):
                        self._replays[sizes[bisect_left(sizes, count)], capacity]()
                    else:
                        with self._gpu.current():
                            self._launch(count, capacity)
                finally:
                    self._gpu.wait()  # even after Ctrl-C, as the next call rewrites the descriptor
                status[selected] = self._status[:count]

    def run_single(self, templates: Templates, to_host: bool) -> Outputs:
        """Runs one short template with the least work before the launch, allocating its outputs afterwards."""
        source = templates.source
        length = templates.longest
        dim = self._dim
        rows = readable(source[0] if isinstance(source, list) else source)
        with self._gpu.graph_lock:
            try:
                self._descriptor.header[:] = (1, rows.data_ptr(), 0, *self._single_outputs)
                self._descriptor.columns[:, 0] = (0, 0, 0, length, templates.roles.item(0))
                self._replays[1, LARGEST_TILE]()
                written = self._single[: dim + length]
                out = self._gpu.download(written) if to_host else written.clone()
                vectors, weights = out[None, :dim], out[dim:]
            finally:
                self._gpu.wait()
            return Outputs(vectors, weights, self._status[:1].copy())
