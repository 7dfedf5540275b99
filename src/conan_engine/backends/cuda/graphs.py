"""The network as CUDA graphs, one per shape of batch. They take templates wherever those lie."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from conan_engine.backends.cuda.batches import batches, shapes
from conan_engine.backends.cuda.network import Network
from conan_engine.backends.cuda.placement import Placement, readable
from conan_engine.result import Outputs
from conan_engine.templates import Templates
from conan_kernels.cuda import LARGEST_TILE
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.order import Order
from conan_kernels.cuda.ragged import Ragged


class Graphs:
    """Capturing them compiles every kernel variant that a call can need."""

    def __init__(self, gpu: Gpu, network: Network, dim: int) -> None:
        self._gpu, self._dim, self._sizes = gpu, dim, shapes()
        self.most = max(map(max, self._sizes.values()))
        order, status = Order(gpu, self.most), gpu.pinned(self.most, dtype=torch.int32)
        self._order, self._status = order, status.numpy()
        self._lone = gpu.empty(dim + LARGEST_TILE)  # a vector, then its weights
        self._lone_outputs = self._lone.data_ptr(), self._lone[dim:].data_ptr()

        def launch(size: int, capacity: int) -> None:
            network(Ragged(gpu, dim, order.table(size, dim), capacity), status)

        keys = [(size, capacity) for capacity, sizes in self._sizes.items() for size in reversed(sizes)]
        self._launch = launch
        self._replays = dict(zip(keys, gpu.capture([partial(launch, *key) for key in keys]), strict=True))

    def run(self, templates: Templates, vectors: int, weights: int, status: NDArray[np.int32]) -> None:
        """Writes the outputs at these addresses, and fills `status`. Returns when the GPU is done."""
        placement = Placement(templates)
        for chosen, capacity in batches(templates, self.most):
            with self._gpu.graph_lock:
                try:
                    count = placement.write(self._order, chosen, vectors, weights)
                    if sizes := self._sizes.get(capacity):
                        self._replays[sizes[bisect_left(sizes, count)], capacity]()
                    else:
                        with self._gpu.current():
                            self._launch(count, capacity)
                finally:
                    self._gpu.wait()  # even after Ctrl-C, as the next call rewrites the order
                status[chosen] = self._status[:count]

    def run_lone(self, templates: Templates, to_host: bool) -> Outputs:
        """One short template, with the least work before the launch: its outputs are made while the GPU runs."""
        source, length, dim = templates.source, templates.longest, self._dim
        rows = readable(source[0] if isinstance(source, list) else source)
        with self._gpu.graph_lock:
            try:
                self._order.header[:] = (1, rows.data_ptr(), 0, *self._lone_outputs)
                self._order.columns[:, 0] = (0, 0, 0, length, templates.roles.item(0))
                self._replays[1, LARGEST_TILE]()
                written = self._lone[: dim + length]
                out = self._gpu.download(written) if to_host else written.clone()
                vectors, weights = out[None, :dim], out[dim:]
            finally:
                self._gpu.wait()
            return Outputs(vectors, weights, self._status[:1].copy())
