"""The network as CUDA graphs, one per batch size. They take any templates that fit a tile, wherever those lie."""

from bisect import bisect_left
from functools import partial

import torch

from conan_engine.backends.cuda.network import Network
from conan_engine.backends.cuda.placement import describe
from conan_engine.result import Outputs
from conan_engine.templates import Templates
from conan_kernels.cuda import LARGEST_TILE
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import COLUMNS, LENGTH, Ragged

SIZES = (1, 2, 8, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
"""A batch is padded with empty lines to the next of these, which costs only the dense layers anything."""


class Graphs:
    def __init__(self, gpu: Gpu, network: Network, dim: int) -> None:
        self._gpu, self._network, self._dim = gpu, network, dim
        lines = gpu.pinned(SIZES[-1], COLUMNS, dtype=torch.int64).zero_()
        status = gpu.pinned(SIZES[-1], dtype=torch.int32)
        self._lines, self._status = lines.numpy(), status.numpy()
        # The vectors, and right after them the weights, so that one copy takes both.
        out = self._out = gpu.empty(SIZES[-1] * (dim + LARGEST_TILE))
        self._address = out.data_ptr()

        def step(size: int) -> None:
            network(Ragged.fetch(gpu, dim, lines[:size]), out, status)

        self._replays = gpu.capture([partial(step, size) for size in reversed(SIZES)])[::-1]

    def run(self, templates: Templates, to_host: bool) -> Outputs:
        count = len(templates)
        split = count * self._dim
        with self._gpu.graph_lock:
            try:
                _rows = describe(templates, self._lines, self._address + 4 * split)
                self._replays[bisect_left(SIZES, count)]()
                # From here to the wait, the host works while the GPU does.
                written = self._out[: split + int(templates.offsets[-1])]
                out = self._gpu.download(written) if to_host else written.clone()
                vectors, weights = out[:split].reshape(count, -1), out[split:]
            finally:
                # Even after Ctrl-C, no later call may meet this one's addresses.
                self._gpu.wait()
                self._lines[:count, LENGTH] = 0
            return Outputs(vectors, weights, self._status[:count].copy())
