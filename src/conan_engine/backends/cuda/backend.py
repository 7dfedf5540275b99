"""Cuts a call into batches, and runs each as a CUDA graph or, if it holds a long template, launch by launch."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conan_engine.backends.cuda.graphs import SIZES, Graphs
from conan_engine.backends.cuda.network import Network
from conan_engine.backends.cuda.placement import describe, staged_rows, upload
from conan_engine.errors import Cause, InputError
from conan_engine.folding import Folded
from conan_engine.result import Outputs
from conan_engine.templates import MAX_ROWS, Templates
from conan_kernels import STATISTICS
from conan_kernels.cuda import LARGEST_TILE
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import COLUMNS, Ragged
from conan_kernels.status import MAX_MAGNITUDE

HOST_THREADS = min(os.cpu_count() or 1, 8)
"""One thread can't fill pinned memory as fast as the GPU empties it."""


class CudaBackend:
    max_rows = MAX_ROWS

    def __init__(self, gpu: Gpu, folded: Folded, precision: str) -> None:
        self.config, self.fingerprint, self.precision = folded.config, folded.fingerprint, precision
        self._gpu = gpu
        # Under a caller's inference mode, these buffers would refuse to be written outside it.
        with gpu.current(), torch.inference_mode(False):
            self._network = Network(gpu, folded, half=precision == "fp16")
            self._graphs = Graphs(gpu, self._network, self.config.dim)

    def warm_up(self) -> None:
        """Compiles what the graphs don't hold: the passes for long templates."""
        rows = torch.ones(LARGEST_TILE + 1, self.config.dim, dtype=torch.float32, device=self._gpu.device)
        # The segments of few and of many long templates take different tiles.
        for count in (1, self._gpu.processors):
            lengths, roles = np.full(count, len(rows)), np.zeros(count, np.int32)
            self.run(Templates([rows] * count, lengths, roles, self.config.dim, rows.device))

    def run(self, templates: Templates) -> Outputs:
        if templates.device is None:
            return self._run_from_host(templates)
        if templates.device != self._gpu.device:
            raise InputError(f"the templates are on {templates.device}, but the engine is on {self._gpu.device}")
        if len(templates) == 1:
            return self._run_batch(templates, to_host=False)
        done = [self._run_batch(chunk, to_host=False) for _, chunk in templates.chunks(MAX_ROWS, SIZES[-1])]
        if len(done) == 1:
            return done[0]
        vectors, weights = torch.cat([part.vectors for part in done]), torch.cat([part.weights for part in done])
        return Outputs(vectors, weights, np.concatenate([part.status for part in done]))

    def _run_batch(self, templates: Templates, to_host: bool) -> Outputs:
        if templates.longest <= LARGEST_TILE:
            return self._graphs.run(templates, to_host)
        gpu, count = self._gpu, len(templates)
        vectors, weights = gpu.empty(count, templates.dim), gpu.empty(int(templates.offsets[-1]))
        lines, status = np.zeros((count, COLUMNS), np.int64), gpu.empty(count, dtype=torch.int32)
        with gpu.current():
            _rows = describe(templates, lines, weights.data_ptr())
            self._network(Ragged.upload(gpu, templates.dim, lines), vectors, status)
        if to_host:
            return Outputs(vectors.numpy(force=True), weights.numpy(force=True), status.numpy(force=True))
        return Outputs(vectors, weights, status.numpy(force=True))

    def _run_from_host(self, templates: Templates) -> Outputs:
        chunks = list(templates.chunks(staged_rows(templates.dim), SIZES[-1]))
        if len(chunks) == 1:
            return self._run_batch(upload(self._gpu, templates), to_host=True)
        outputs = Outputs.empty(templates)

        def run_chunk(first: int, chunk: Templates) -> None:
            done, stop = self._run_from_host(chunk), first + len(chunk)
            outputs.vectors[first:stop], outputs.status[first:stop] = done.vectors, done.status
            outputs.weights[templates.offsets[first] : templates.offsets[stop]] = done.weights

        with ThreadPoolExecutor(HOST_THREADS, initializer=self._gpu.make_current) as pool:
            list(pool.map(run_chunk, *zip(*chunks, strict=True)))
        return outputs


def statistics_on(gpu: Gpu, templates: Templates) -> tuple[Tensor, NDArray[np.int32]]:
    out = gpu.empty(len(templates), len(STATISTICS), templates.dim)
    with gpu.current():
        for first, chunk in templates.chunks(MAX_ROWS, len(templates)):
            lines = np.zeros((len(chunk), COLUMNS), np.int64)
            _rows = describe(chunk, lines)
            Ragged.upload(gpu, templates.dim, lines).statistics(out[first : first + len(chunk)].flatten(1))
    magnitudes = torch.linalg.vector_norm(out[:, :3], torch.inf, (1, 2)).numpy(force=True)  # of max, min and mean
    return out, np.where(magnitudes <= MAX_MAGNITUDE, Cause.OK, Cause.MAGNITUDE).astype(np.int32)
