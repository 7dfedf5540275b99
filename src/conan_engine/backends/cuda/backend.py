"""Cuts a call into batches, and runs each as a CUDA graph if it is small, or else launch by launch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conan_engine.backends.cuda.network import Network
from conan_engine.backends.cuda.placement import describe, staged_rows, upload
from conan_engine.errors import Cause, InputError
from conan_engine.folding import Folded
from conan_engine.result import Outputs
from conan_engine.templates import MAX_ROWS, Templates
from conan_kernels import STATISTICS
from conan_kernels.cuda import LARGEST_TILE
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import COLUMNS, LENGTH, VECTOR, WEIGHTS, Lines, Ragged
from conan_kernels.status import MAX_MAGNITUDE

GRAPH_SIZES = (1, 2, 8, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
"""A batch is padded with empty lines to the next of these. In a larger one, the GPU's work hides the launches."""
MAX_BATCH = 8192
HOST_THREADS = 4
"""One thread can't fill pinned memory as fast as the GPU empties it."""


class CudaBackend:
    max_rows = MAX_ROWS

    def __init__(self, gpu: Gpu, folded: Folded, precision: str) -> None:
        self.config, self.fingerprint, self.precision = folded.config, folded.fingerprint, precision
        self._gpu = gpu
        # Every graph reads its table from, and writes its status to, the same pinned memory.
        self._lines = gpu.pinned(GRAPH_SIZES[-1], COLUMNS, dtype=torch.int64).zero_()
        self._status = gpu.pinned(GRAPH_SIZES[-1], dtype=torch.int32)
        self._host_lines, self._host_status = self._lines.numpy(), self._status.numpy()
        with gpu.current():
            self._network = Network(gpu, folded, half=precision == "fp16")
            steps: list[Callable[[], None]] = [
                partial(_graph_step, gpu, self._network, self.config.dim, self._lines[:size], self._status)
                for size in reversed(GRAPH_SIZES)
            ]
            self._graphs = gpu.capture(steps)[::-1]

    def warm_up(self) -> None:
        """Compiles what the graphs don't hold: the passes for long templates."""
        rows = torch.ones(LARGEST_TILE + 1, self.config.dim, device=self._gpu.device)
        # The segments of few and of many long templates take different tiles.
        for count in (1, self._gpu.processors):
            lengths, roles = np.full(count, len(rows)), np.zeros(count, np.int32)
            self.run(Templates([rows] * count, lengths, roles, self.config.dim, rows.device))

    def run(self, templates: Templates) -> Outputs:
        if templates.device is None:
            return self._run_from_host(templates)
        if templates.device != self._gpu.device:
            raise InputError(f"the templates are on {templates.device}, but the engine is on {self._gpu.device}")
        count, dim = len(templates), templates.dim
        vectors, weights = self._gpu.empty(count, dim), self._gpu.empty(int(templates.offsets[-1]))
        if count <= GRAPH_SIZES[-1] and templates.longest <= LARGEST_TILE:
            return Outputs(vectors, weights, self._replay(templates, vectors, weights))
        statuses = []
        with self._gpu.current():
            for first, chunk in templates.chunks(MAX_ROWS, MAX_BATCH):
                lines = np.zeros((len(chunk), COLUMNS), np.int64)
                _rows = _describe(chunk, lines, vectors[first], weights[templates.offsets[first]])
                statuses.append(self._gpu.empty(len(chunk), dtype=torch.int32))
                self._network(Ragged.upload(self._gpu, dim, lines), statuses[-1])
        return Outputs(vectors, weights, torch.cat(statuses).cpu().numpy())

    def _replay(self, templates: Templates, vectors: Tensor, weights: Tensor) -> NDArray[np.int32]:
        count = len(templates)
        lines = self._host_lines[:count]
        with self._gpu.graph_lock:
            try:
                _rows = _describe(templates, lines, vectors, weights)
                self._graphs[bisect_left(GRAPH_SIZES, count)]()
            finally:
                # Even after Ctrl-C, no later call may meet this one's addresses.
                self._gpu.wait()
                lines[:, LENGTH] = 0
            return self._host_status[:count].copy()

    def _run_from_host(self, templates: Templates) -> Outputs:
        outputs = Outputs.empty(templates)

        def run_chunk(first: int, chunk: Templates) -> None:
            with self._gpu.current():
                done = self.run(upload(self._gpu, chunk))
            stop = first + len(chunk)
            torch.from_numpy(outputs.vectors[first:stop]).copy_(done.vectors)
            torch.from_numpy(outputs.weights[templates.offsets[first] : templates.offsets[stop]]).copy_(done.weights)
            outputs.status[first:stop] = done.status

        chunks = list(templates.chunks(staged_rows(templates.dim), GRAPH_SIZES[-1]))
        if len(chunks) == 1:
            run_chunk(*chunks[0])
        else:
            with ThreadPoolExecutor(HOST_THREADS) as pool:
                list(pool.map(run_chunk, *zip(*chunks, strict=True)))
        return outputs


def statistics_on(gpu: Gpu, templates: Templates) -> tuple[Tensor, NDArray[np.int32]]:
    out = gpu.empty(len(templates), len(STATISTICS), templates.dim)
    with gpu.current():
        for first, chunk in templates.chunks(MAX_ROWS, len(templates)):
            lines = np.zeros((len(chunk), COLUMNS), np.int64)
            _rows = describe(chunk, lines)
            Ragged.upload(gpu, templates.dim, lines).statistics(out[first : first + len(chunk)].flatten(1))
    magnitudes = torch.linalg.vector_norm(out[:, :3], torch.inf, (1, 2)).cpu().numpy()  # of max, min and mean
    return out, np.where(magnitudes <= MAX_MAGNITUDE, Cause.OK, Cause.MAGNITUDE).astype(np.int32)


def _graph_step(gpu: Gpu, network: Network, dim: int, lines: Tensor, status: Tensor) -> None:
    table = gpu.empty(*lines.shape, dtype=torch.int64).copy_(lines, non_blocking=True)
    network(Ragged(gpu, dim, table), status)


def _describe(templates: Templates, lines: Lines, vectors: Tensor, weights: Tensor) -> object:
    """As `describe`, and with the outputs that start at `vectors` and `weights`."""
    start, step = vectors.data_ptr(), 4 * templates.dim
    lines[:, VECTOR] = np.arange(len(lines)) * step + start
    lines[:, WEIGHTS] = templates.offsets[:-1] * 4 + weights.data_ptr()
    return describe(templates, lines)
