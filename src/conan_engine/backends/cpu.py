"""The `cpu` backend: runs the folded weights as a program of Numba kernels, on chunks of bounded size."""

import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats
from conan_engine.checkpoint import Checkpoint
from conan_engine.folding import Folded, Layer, fold
from conan_engine.result import Outputs
from conan_engine.templates import MAX_ROWS, Templates, chunk_bounds
from conan_kernels import STATISTICS
from conan_kernels.cpu.buffers import LARGE_BYTES, BufferPool
from conan_kernels.cpu.compiler import LANES
from conan_kernels.cpu.program import Program, padded, round_up
from conan_kernels.cpu.rows import ADDRESS, locate_rows
from conan_kernels.cpu.threads import THREADS
from conan_kernels.cpu.tiles import PANEL

# A chunk is long enough to repay reading the weights, and short enough to be in the cache when its rows are weighed.
_CHUNK_TEMPLATES = 192 * min(max(THREADS // 2, 4), 16)
_CHUNK_VALUES = _CHUNK_TEMPLATES * 32 * 512
INT8_BLOCK = 512
_ROW_COPIES = BufferPool()


class CpuBackend:
    """A checkpoint, packed for this processor."""

    max_rows = MAX_ROWS

    def __init__(self, checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> None:
        self.config, self.fingerprint, self.precision = checkpoint.config, checkpoint.fingerprint, precision
        self._arguments = checkpoint, precision, check_row_norm
        self._program = _build_program(fold(checkpoint, check_row_norm=check_row_norm), precision == "int8")

    def __reduce__(self) -> tuple[Any, ...]:
        # The program holds addresses, and weights that are packed for this processor.
        return CpuBackend, self._arguments

    def run(self, templates: Templates) -> Outputs:
        vectors, weights, status = _run(self._program, templates, 1)
        return Outputs(_unpadded(vectors, templates.dim), weights, status)


def load(path: Path, precision: str | None, check_row_norm: bool) -> CpuBackend:
    return CpuBackend(Checkpoint.load(path), precision or "fp32", check_row_norm)


def statistics(templates: Templates) -> tuple[Floats, NDArray[np.int32]]:
    """Returns the six statistics [B, 6, D] and each template's status."""
    values, _, status = _run(_statistics_program(templates.dim), templates, len(STATISTICS))
    return _unpadded(values.reshape(len(values), len(STATISTICS), -1), templates.dim), status


@lru_cache(maxsize=4)
def _statistics_program(dim: int) -> Program:
    program = Program(dim)
    program.summarise()
    return program


def _build_program(folded: Folded, int8: bool) -> Program:
    config = folded.config
    program = Program(config.dim)
    program.require_scale(*folded.row_norm)

    # The summary's parts lie side by side in the state, each padded, so the first layer's columns are padded to match.
    weight = folded.layers[0].weight
    statistics_width = len(folded.statistics) * config.dim
    columns = [padded(weight[:, -statistics_width:].reshape(len(weight), -1, config.dim), program.width)]
    if attention := folded.attention:
        assert attention.values is not None
        offset, head_width = program.attend(
            attention.tokens, attention.queries, attention.token_logits, attention.values
        )
        columns.insert(0, padded(weight[:, : config.dim].reshape(len(weight), config.heads, -1), head_width))
        program.summarise(folded.statistics)
    else:
        offset = program.summarise(folded.statistics)
    if sum(part.size for part in columns) != weight.size:
        weight = np.hstack([part.reshape(len(weight), -1) for part in columns])

    # No int8 block spans two parts of the summary, as their magnitudes differ widely.
    alignment = math.gcd(weight.shape[1], program.width)
    layers = [Layer(weight, folded.layers[0].bias), *folded.layers[1:]]
    for index, layer in enumerate(layers):
        is_int8 = int8 and index not in config.float32_layers
        block = max(size for size in range(LANES, INT8_BLOCK + 1, LANES) if alignment % size == 0)
        slope = 1.0 if layer is layers[-1] else config.negative_slope
        offset = program.dense(offset, layer.weight, layer.bias, slope=slope, int8_block=block if is_int8 else 0)
        alignment = round_up(len(layer.weight), PANEL)
    program.pool(offset, config.temperature, config.pool_unit_rows, folded.probe_weight, folded.probe_bias)
    return program


def _run(program: Program, templates: Templates, vectors_per_template: int) -> tuple[Floats, Floats, NDArray[np.int32]]:
    """Runs the program chunk by chunk. Returns its output [B, vectors_per_template * width], weights and status."""
    templates = templates.on_host()
    count = len(templates.lengths)
    offsets = templates.offsets
    width = program.width
    out = np.empty((count, vectors_per_template * width), np.float32)
    weights = np.empty(offsets.item(-1), np.float32)
    status = np.empty(count, np.int32)
    arrays, roles = templates.arrays(), np.ascontiguousarray(templates.roles)
    is_small = count <= _CHUNK_TEMPLATES and len(weights) * width * 4 < LARGE_BYTES
    if is_small and count == 1 and not _may_be_readable(arrays[0], width):
        arrays = [_copy_rows(templates, width, np.empty)]
    table, missing = locate_rows(arrays, offsets, width)
    if is_small and not missing:  # a fast path, as chunking would add a tenth
        program.run(table, arrays, offsets, roles, out, weights, status)
        return out, weights, status
    buffer = _ROW_COPIES.acquire()

    def empty(shape: tuple[int, int], dtype: Any) -> NDArray[Any]:
        nonlocal buffer
        if len(buffer) < (size := shape[0] * shape[1] * np.dtype(dtype).itemsize):
            buffer = _ROW_COPIES.grow(buffer, size)
        return np.ndarray(shape, dtype, buffer)

    for first, stop in chunk_bounds(offsets, max(_CHUNK_VALUES // width, 1), _CHUNK_TEMPLATES):
        if missing and len(indices := first + (table[first:stop, ADDRESS] == 0).nonzero()[0]):
            unreadable = templates.select(indices)
            table[indices], _ = locate_rows([_copy_rows(unreadable, width, empty)], unreadable.offsets, width)
        chunk_offsets = offsets[first : stop + 1] - offsets[first] if first else offsets[: stop + 1]
        outputs = out[first:stop], weights[offsets[first] : offsets[stop]], status[first:stop]
        program.run(table[first:stop], (arrays, buffer), chunk_offsets, roles[first:stop], *outputs)
    _ROW_COPIES.release(buffer)
    return out, weights, status


def _may_be_readable(array: NDArray[Any], width: int) -> bool:
    """A quick guess at what `locate_rows` will find, which spares a lone template from being located twice."""
    return array.itemsize <= 4 and array.shape[-1] == width and array.flags.c_contiguous


def _copy_rows(templates: Templates, width: int, empty: Callable[..., NDArray[Any]]) -> NDArray[Any]:
    """Packs rows that the kernels can't read in place into `empty(shape, dtype)`, padded with zeros to `width`.

    float16 stays float16, which the kernels widen as they read: a float32 copy would be twice the input's size.
    """
    rows = empty((templates.offsets.item(-1), width), np.float16 if templates.is_half() else np.float32)
    if width == templates.dim:
        return templates.pack(rows)
    rows[:, templates.dim :] = 0
    templates.pack(rows[:, : templates.dim])
    return rows


def _unpadded(values: Floats, dim: int) -> Floats:
    return values if values.shape[-1] == dim else np.ascontiguousarray(values[..., :dim])
