"""Builds a network as a list of steps over packed weights, and runs it on a ragged batch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from conan_kernels import STATISTICS
from conan_kernels.cpu import dense, jobs, schedule
from conan_kernels.cpu.buffers import BufferPool
from conan_kernels.cpu.compiler import LANES
from conan_kernels.cpu.records import DENSE, FINISH, MODEL, QUANTISE, STEP, SUMMARISE, WEIGH
from conan_kernels.cpu.threads import THREADS, run_parallel
from conan_kernels.cpu.tiles import PANEL
from conan_kernels.status import MIN_MAGNITUDE

Floats = NDArray[np.float32]

_SCRATCH = BufferPool()
# Work is counted in multiply-adds. A thread is worth waking for each _WORK_PER_THREAD of it.
_WORK_PER_THREAD = 8_000_000
_WORK_PER_VALUE = 40
_MIN_BATCH = 4  # below this, reading the weights takes longer than using them
_MAX_SHARDED_WORDS = 2 << 20  # 8 MiB of weights, which stay in the last-level cache from one shard to the next


def _run_worker(job: int, _keep_alive: object, worker: int) -> None:
    schedule.run_job(job, worker)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(array: Floats, *sizes: int) -> Floats:
    """Returns `array` with zeros appended, so that its last axes have these sizes."""
    shape = (*array.shape[: -len(sizes)], *sizes)
    if shape == array.shape:
        return array
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


class Program:
    """A network for the CPU kernels. Threads may share its `run`.

    Build it by calling the methods in the network's order. Each returns the offset of its output in the state (see
    `records`), which the next takes as its input. Rows are zero-padded from `dim` to `width`, a multiple of LANES.
    """

    def __init__(self, dim: int) -> None:
        self.width = round_up(dim, LANES)
        self._model = np.zeros(1, MODEL)
        self._address = self._model.ctypes.data
        self._steps = np.zeros(0, STEP)
        self._add_step(kind=SUMMARISE)  # one pass over the rows serves both `attend` and `summarise`
        self._arrays: list[NDArray[Any]] = []
        self._state_size = self._weight_words = 0
        self._set(dim=self.width, partial_size=self.width + LANES, min_magnitude=-1)
        self._set(min_norm=-math.inf, max_norm=math.inf)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Program can't be copied or pickled, as it holds the addresses of its weights")

    def summarise(self, statistics: Sequence[int] = range(len(STATISTICS))) -> int:
        """Adds these statistics, side by side and each `width` wide. A program that ends here outputs them."""
        order = [*statistics, *(index for index in range(len(STATISTICS)) if index not in statistics)]
        offset = self._reserve(len(order) * self.width)
        offsets = offset + np.argsort(order).astype(np.int64) * self.width
        self._set(statistic_offsets=self._store(offsets), stride=self._state_size)
        return offset

    def require_scale(self, min_norm: float, max_norm: float) -> None:
        """Makes the program refuse vanishing templates, zero rows, and a mean row norm outside these bounds."""
        self._set(min_magnitude=np.float32(MIN_MAGNITUDE), min_norm=min_norm, max_norm=max_norm)

    def attend(self, tokens: Floats, queries: Floats, token_logits: Floats, values: Floats) -> tuple[int, int]:
        """Adds attention, with the projection `values` [H, D / H, D]. Returns its offset and each head's padded width.

        If `summarise` is called next, the statistics directly follow this output.
        """
        heads = len(values)
        head_width = round_up(values.shape[1], PANEL)
        weight = padded(values, head_width, self.width).reshape(-1, self.width)
        pooled = self._reserve(heads * self.width)
        self._set(heads=heads, pooled=pooled, partial_size=heads * (self.width + LANES))
        self._set(tokens=self._store(padded(tokens, self.width)), queries=self._store(padded(queries, self.width)))
        self._set(token_logits=self._store(token_logits))
        return self.dense(pooled, weight, np.zeros((2, len(weight)), np.float32), groups=heads), head_width

    def dense(
        self,
        source: int,
        weight: Floats,
        bias: Floats,
        *,
        slope: float = 1.0,
        groups: int = 1,
        int8_block: int = 0,
        probes_only: bool = False,
    ) -> int:
        """Adds a layer of `weight` [outputs, inputs], `bias` [2, outputs] and LeakyReLU, padded to whole panels.

        With `int8_block`, a multiple of LANES, the layer runs in int8 with one scale for each such block of inputs.
        """
        outputs, inputs = round_up(len(weight), PANEL), round_up(weight.shape[1], int8_block or 1)
        weight = padded(weight, outputs, inputs)
        if int8_block:
            packed = dense.pack_int8(weight, int8_block)
            block_words = int8_block // 4 + dense.TRAILER
            words = inputs // int8_block * block_words
            codes = self._reserve(words)
            self._add_step(kind=QUANTISE, source=source, target=codes, words=inputs, block_words=int8_block)
            source = codes
        else:
            packed = dense.pack(weight)
            block_words = dense.BLOCK
            words = inputs
        target = self._reserve(outputs)
        panels = outputs // PANEL
        self._add_step(
            kind=DENSE,
            source=source,
            target=target,
            weights=self._store(packed),
            bias=self._store(padded(bias, outputs)),
            panels=panels,
            group_panels=panels // groups,
            words=words,
            block_words=block_words,
            is_int8=bool(int8_block),
            probes_only=probes_only,
            slope=slope,
        )
        self._weight_words += packed.size
        return target

    def pool(self, context: int, temperature: float, unit_rows: bool, probe_weight: Floats, probe_bias: Floats) -> None:
        """Adds the last steps: the weights, the weighted sum, the probe layer and the normalisation."""
        pooled = self._reserve(self.width)
        self._add_step(kind=WEIGH, source=context, target=pooled)
        probed = self.dense(pooled, probe_weight, np.stack([probe_bias] * 2), probes_only=True)
        self._add_step(kind=FINISH, source=pooled, target=probed)
        # An odd number of cache lines, so that the rows of a tile don't compete for one set of the cache.
        self._set(temperature=temperature, pool_unit_rows=unit_rows, stride=round_up(self._state_size, 32) + 16)
        if self._weight_words <= _MAX_SHARDED_WORDS:
            self._set(template_cost=self._weight_words // (self.width * _WORK_PER_VALUE) + 1)

    def run(
        self,
        row_table: NDArray[np.int64],
        arrays: object,
        offsets: NDArray[np.int64],
        roles: NDArray[np.int32],
        out: Floats,
        weights: Floats,
        status: NDArray[np.int32],
    ) -> None:
        """Fills `out` (vectors [B, width], or statistics [B, 6 width]), `weights` (at `offsets`) and `status` [B].

        `row_table` comes from `rows.locate_rows`, and must have an address for every template. `arrays` holds all that
        it points into, and is kept alive for as long as a thread may read them.
        """
        work = len(weights) * self.width * _WORK_PER_VALUE + max(len(status), _MIN_BATCH) * self._weight_words
        threads = min(THREADS, work // _WORK_PER_THREAD + 1)
        # The job's record is never reused, as a pool thread may read it after the job has ended.
        inputs = (np.empty(jobs.RECORD_WORDS, np.int64), self._address, row_table, offsets, roles, out, weights, status)
        scratch = _SCRATCH.acquire()
        while (job := jobs.prepare_job(*inputs, scratch, threads)) < 0:
            scratch = _SCRATCH.grow(scratch, -job)
        if threads == 1:
            schedule.run_job(job, 0)
        else:
            run_parallel(partial(_run_worker, job, (self, arrays, inputs, scratch)), threads)
        # An interrupted call doesn't get here, as pool threads may still be writing to its scratch.
        _SCRATCH.release(scratch)

    def _reserve(self, size: int) -> int:
        offset = self._state_size
        self._state_size += round_up(size, LANES)
        return offset

    def _store(self, array: NDArray[Any]) -> int:
        """Stores a copy of `array` that starts on a cache line, and returns its address."""
        memory = np.empty(array.nbytes + jobs.ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % jobs.ALIGNMENT
        copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._arrays.append(copy)
        return int(copy.ctypes.data)

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._model[name] = value

    def _add_step(self, **fields: Any) -> None:
        step = np.zeros(1, STEP)
        for name, value in fields.items():
            step[name] = value
        self._steps = np.concatenate([self._steps, step], dtype=STEP)
        self._set(steps=self._steps.ctypes.data, step_count=len(self._steps))
