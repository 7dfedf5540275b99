"""The CPU backend: folded weights as a program of Numba kernels, run on chunks of bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.checkpoint import Checkpoint
from conan_engine.folding import Floats, Folded, fold
from conan_engine.result import Outputs
from conan_engine.templates import MAX_ROWS, Templates
from conan_kernels import STATISTICS
from conan_kernels.cpu.buffers import LARGE_BYTES, BufferPool
from conan_kernels.cpu.compiler import LANES
from conan_kernels.cpu.program import Program, padded, round_up
from conan_kernels.cpu.threads import THREADS
from conan_kernels.cpu.tiles import PANEL

# A chunk is long enough to repay reading the weights, and short enough to be in the cache when its rows are weighed.
_CHUNK_TEMPLATES = 192 * min(max(THREADS // 2, 4), 16)
_CHUNK_VALUES = _CHUNK_TEMPLATES * 32 * 512
_INT8_BLOCK = 512
_HALF: np.dtype[Any] = np.dtype(np.float16)
_ROW_COPIES = BufferPool()


class CpuBackend:
    max_rows = MAX_ROWS

    def __init__(self, checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> None:
        self.config, self.fingerprint, self.precision = checkpoint.config, checkpoint.fingerprint, precision
        self._arguments = checkpoint, precision, check_row_norm
        self._program = _build(fold(checkpoint, check_row_norm=check_row_norm), precision == "int8")

    def __reduce__(self) -> tuple[Any, ...]:
        # The program holds addresses, and weights that are packed for this processor.
        return CpuBackend, self._arguments

    def run(self, templates: Templates) -> Outputs:
        vectors, weights, status = _run(self._program, templates, 1)
        return Outputs(_unpadded(vectors, templates.dim), weights, status)


def load(path: Path, precision: str | None, check_row_norm: bool) -> CpuBackend:
    return CpuBackend(Checkpoint.load(path), precision or "fp32", check_row_norm)


def statistics(templates: Templates) -> tuple[Floats, NDArray[np.int32]]:
    values, _, status = _run(_statistics_program(templates.dim), templates, len(STATISTICS))
    return _unpadded(values.reshape(len(values), len(STATISTICS), -1), templates.dim), status


@lru_cache(maxsize=4)
def _statistics_program(dim: int) -> Program:
    program = Program(dim)
    program.summarise()
    return program


def _build(folded: Folded, int8: bool) -> Program:
    config = folded.config
    program = Program(config.dim)
    program.require_scale(*folded.row_norm)

    # The first layer's inputs are runs of equal width, each padded as the program lays it out.
    places, runs = [], []
    if attention := folded.attention:
        assert attention.values is not None
        place, head_width = program.attend(
            attention.tokens, attention.queries, attention.token_logits, attention.values
        )
        places.append(place)
        runs.append((config.heads, head_width))
    places.append(program.summarise(folded.statistics))
    runs.append((len(folded.statistics), program.width))
    first = folded.layers[0].weight
    if (inputs := sum(count * width for count, width in runs)) != first.shape[1]:
        parts = zip(np.split(first, [config.dim][: len(runs) - 1], axis=1), runs, strict=True)
        spread = [padded(part.reshape(len(part), count, -1), width) for part, (count, width) in parts]
        first = np.concatenate([part.reshape(len(part), -1) for part in spread], axis=1)

    # No int8 scale spans two parts of the summary, as their sizes differ widely.
    place, aligned = places[0], math.gcd(inputs, program.width)
    for layer in folded.layers:
        is_first, is_last = layer is folded.layers[0], layer is folded.layers[-1]
        block = max(size for size in range(LANES, _INT8_BLOCK + 1, LANES) if aligned % size == 0)
        slope = 1.0 if is_last else config.negative_slope
        weight = first if is_first else layer.weight
        place = program.dense(place, weight, layer.bias, slope=slope, int8_block=block if int8 else 0)
        aligned = round_up(len(weight), PANEL)
    program.pool(place, config.temperature, config.pool_unit_rows, folded.probe_weight, folded.probe_bias)
    return program


def _run(program: Program, templates: Templates, vectors_each: int) -> tuple[Floats, Floats, NDArray[np.int32]]:
    """The program's output [B, vectors_each * width], the weights and the status."""
    templates = templates.on_host()
    count, offsets, width = len(templates.lengths), templates.offsets, program.width
    out = np.empty((count, vectors_each * width), np.float32)
    weights, status = np.empty(offsets.item(-1), np.float32), np.empty(count, np.int32)
    if count == 1 and templates.longest * width * 4 < LARGE_BYTES:  # the code below would be a tenth of a short call
        program.run(*_rows(templates, width, np.empty), offsets, templates.roles, out, weights, status)
        return out, weights, status
    buffer = _ROW_COPIES.take()

    def empty(shape: tuple[int, int], dtype: Any) -> NDArray[Any]:
        nonlocal buffer
        if len(buffer) < (size := shape[0] * shape[1] * np.dtype(dtype).itemsize):
            buffer = _ROW_COPIES.grown(buffer, size)
        return np.ndarray(shape, dtype, buffer)

    for first, chunk in templates.chunks(max(_CHUNK_VALUES // width, 1), _CHUNK_TEMPLATES):
        stop = first + len(chunk)
        outputs = out[first:stop], weights[offsets[first] : offsets[stop]], status[first:stop]
        rows, starts = _rows(chunk, width, empty)
        program.run(rows, starts, chunk.offsets, np.ascontiguousarray(chunk.roles), *outputs)
    _ROW_COPIES.give_back(buffer)
    return out, weights, status


def _rows(templates: Templates, width: int, empty: Callable[..., NDArray[Any]]) -> tuple[Floats, NDArray[np.int64]]:
    """The rows as `Program.run` takes them, and each template's start. Any copy goes into `empty(shape, dtype)`.

    float16 stays float16, which the kernels widen as they read: a float32 copy would be twice the input's size.
    """
    arrays = templates.source if isinstance(templates.source, list) else [templates.source]
    is_half = arrays[0].dtype == _HALF and all(rows.dtype == _HALF for rows in arrays)
    if width != templates.dim:
        rows = empty((templates.offsets[-1], width), _HALF if is_half else np.float32)
        rows[:, templates.dim :] = 0
        templates.pack(rows[:, : templates.dim])
    elif not is_half:
        return templates.ragged(empty)
    elif len(templates) > 1 or not (rows := templates[0]).flags.c_contiguous or rows.ctypes.data % 4:
        rows = templates.pack(empty((templates.offsets[-1], width), _HALF))
    return rows.view(np.float32), templates.offsets[:-1]


def _unpadded(values: Floats, dim: int) -> Floats:
    return values if values.shape[-1] == dim else np.ascontiguousarray(values[..., :dim])
