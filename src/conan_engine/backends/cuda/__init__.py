"""The `cuda` backend: Triton-lang kernels and cuBLAS, on the GPU that is current when the engine is loaded.

This module splits a call into chunks. `inputs` brings their rows to the GPU, `graphs` batches them and replays a CUDA
graph for each batch, and `network` lists the launches in a graph, which is where a new kernel would be called.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conan_engine.backends import why_cuda_is_unusable
from conan_engine.backends.cuda.graphs import Graphs, batches
from conan_engine.backends.cuda.inputs import RowAddresses, chunk_rows, pinned_rows, upload
from conan_engine.backends.cuda.network import Network
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import Cause, InputError, UnavailableError
from conan_engine.folding import fold
from conan_engine.result import Outputs
from conan_engine.templates import MAX_ROWS, Templates
from conan_kernels import STATISTICS
from conan_kernels.cores import usable_cores
from conan_kernels.cuda import LARGEST_TILE
from conan_kernels.cuda.gpu import Gpu, gpu
from conan_kernels.cuda.ragged import BatchDescriptor, RaggedBatch
from conan_kernels.status import MAX_MAGNITUDE

__all__ = ["load", "statistics"]

HOST_THREADS = min(usable_cores(), 8)
"""The number of threads that upload a large call. One can't fill pinned memory as fast as the GPU empties it."""


class CudaBackend:
    """A checkpoint on one GPU, with its captured graphs."""

    max_rows = MAX_ROWS

    def __init__(self, gpu: Gpu, checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> None:
        self.config, self.fingerprint, self.precision = checkpoint.config, checkpoint.fingerprint, precision
        self._gpu = gpu
        self._arguments = (checkpoint, precision, check_row_norm)
        folded = fold(checkpoint, merge_values=True, check_row_norm=check_row_norm)
        # Under a caller's inference mode, these buffers would refuse to be written outside it.
        with gpu.current(), torch.inference_mode(False):
            self._graphs = Graphs(gpu, Network(gpu, folded, half=precision == "fp16"), self.config.dim)

    def __reduce__(self) -> tuple[Any, ...]:
        return on_current_gpu, self._arguments

    def run(self, templates: Templates) -> Outputs:
        if templates.device is None:
            return self._run_from_host(templates)
        if templates.device != self._gpu.device:
            raise InputError(f"the templates are on {templates.device}, but the engine is on {self._gpu.device}")
        return self._run_in_place(templates, to_host=False)

    def _run_in_place(self, templates: Templates, to_host: bool) -> Outputs:
        count, dim = len(templates), templates.dim
        if count == 1 and templates.longest <= LARGEST_TILE:
            return self._graphs.run_single(templates, to_host)
        # The vectors, then the weights: one allocation, and one copy to the host.
        weights_start = count * dim
        offsets = templates.offsets
        out = self._gpu.empty(weights_start + offsets.item(-1))
        status = np.empty(count, np.int32)
        address = out.data_ptr()
        for first, chunk in templates.chunks(MAX_ROWS, count):
            vectors = address + 4 * first * dim
            weights = address + 4 * (weights_start + offsets.item(first))
            self._graphs.run(chunk, vectors, weights, status[first : first + len(chunk)])
        both = self._gpu.download(out) if to_host else out
        return Outputs(both[:weights_start].reshape(count, dim), both[weights_start:], status)

    def _run_from_host(self, templates: Templates) -> Outputs:
        with self._gpu.current():  # or pinning would open a context on the thread's own GPU
            pinned = pinned_rows(self._gpu, templates)
            chunks = list(templates.chunks(chunk_rows(templates.dim, bool(pinned)), self._graphs.max_batch))
            if len(chunks) == 1:
                return self._run_in_place(upload(self._gpu, templates, pinned), to_host=True)
        outputs = Outputs.empty(templates)

        def run_chunk(first: int, chunk: Templates) -> None:
            chunk_outputs = self._run_from_host(chunk)
            stop = first + len(chunk)
            outputs.vectors[first:stop] = chunk_outputs.vectors
            outputs.status[first:stop] = chunk_outputs.status
            outputs.weights[templates.offsets[first] : templates.offsets[stop]] = chunk_outputs.weights

        with ThreadPoolExecutor(HOST_THREADS) as pool:
            list(pool.map(run_chunk, *zip(*chunks, strict=True)))
        return outputs


def on_current_gpu(checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> CudaBackend:
    if reason := why_cuda_is_unusable():
        raise UnavailableError(f"the cuda backend can't run here: {reason}")
    return CudaBackend(gpu(torch.cuda.current_device()), checkpoint, precision, check_row_norm)


def statistics_on(gpu: Gpu, templates: Templates) -> tuple[Tensor, NDArray[np.int32]]:
    """Returns the six statistics [B, 6, D] of templates on this GPU, and each template's status."""
    out = gpu.empty(len(templates), len(STATISTICS), templates.dim)
    descriptors = []  # kept until the GPU is done
    with gpu.current():
        for first, chunk in templates.chunks(MAX_ROWS, len(templates)):
            addresses = RowAddresses(chunk)
            chunk_out = out[first : first + len(chunk)].flatten(1)
            for selected, capacity in batches(chunk, len(chunk)):
                descriptor = BatchDescriptor(gpu, len(chunk.lengths[selected]))
                count = addresses.write(descriptor, selected)
                batch = RaggedBatch(gpu, chunk.dim, descriptor.table(count, chunk.dim), capacity)
                batch_out = chunk_out if len(batch) == len(chunk) else gpu.empty(len(batch), chunk_out.shape[1])
                batch.statistics(batch_out)
                if batch_out is not chunk_out:
                    chunk_out[selected] = batch_out
                descriptors.append(descriptor)
    magnitudes = torch.linalg.vector_norm(out[:, :3], torch.inf, (1, 2)).numpy(force=True)  # of max, min and mean
    return out, np.where(magnitudes <= MAX_MAGNITUDE, Cause.OK, Cause.MAGNITUDE).astype(np.int32)


def load(path: Path, precision: str | None, check_row_norm: bool) -> CudaBackend:
    return on_current_gpu(Checkpoint.load(path), precision or "fp32", check_row_norm)


def statistics(templates: Templates) -> tuple[Tensor, NDArray[np.int32]]:
    return statistics_on(gpu(templates.device.index), templates)
