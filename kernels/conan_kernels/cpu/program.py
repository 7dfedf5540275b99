"""A network as a list of steps over packed weights, and the call that runs it on a ragged batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from conan_kernels import STATISTICS
from conan_kernels.cpu import dense, schedule
from conan_kernels.cpu.buffers import BufferPool
from conan_kernels.cpu.compiler import LANES
from conan_kernels.cpu.records import DENSE, FINISH, JOB, MODEL, QUANTISE, STEP, SUMMARISE, WEIGH
from conan_kernels.cpu.threads import THREADS, share
from conan_kernels.cpu.tiles import PANEL
from conan_kernels.status import MIN_MAGNITUDE

Floats = NDArray[np.float32]

_JOB_WORDS = JOB.itemsize // 8
_SCRATCH = BufferPool()
# Work is counted in multiply-adds. A thread is worth waking for each _WORK_PER_THREAD of it.
_WORK_PER_THREAD = 8_000_000
_WORK_PER_VALUE = 40
_LEAST_BATCH = 4  # below this, reading the weights takes longer than using them


def _work(job: int, _alive: object, worker: int) -> None:
    schedule.work(job, worker)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(array: Floats, *sizes: int) -> Floats:
    """`array` with zeros appended, so that its last axes have these sizes."""
    shape = (*array.shape[: -len(sizes)], *sizes)
    if shape == array.shape:
        return array
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


class Program:
    """Built by calling its methods in the network's order, each with the place in the state that the last returned.

    Kernels take whole vectors, so rows are `width` wide: `dim` values, then zeros. Threads may share `run`.
    """

    def __init__(self, dim: int) -> None:
        self.width = round_up(dim, LANES)
        self._model = np.zeros(1, MODEL)
        self._address = self._model.ctypes.data
        self._steps = np.zeros(0, STEP)
        self._add(kind=SUMMARISE)  # one pass over the rows serves both `attend` and `summarise`
        self._arrays: list[NDArray[Any]] = []
        self._size = self._weight_words = 0
        self._set(dim=self.width, partial_size=self.width + LANES, least_peak=-1)
        self._set(least_norm=-math.inf, most_norm=math.inf)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Program can't be copied or pickled, as it holds the addresses of its weights")

    def summarise(self, statistics: Sequence[int] = range(len(STATISTICS))) -> int:
        """These statistics, each `width` wide, in a row. A program that ends here gives them as its output."""
        order = [*statistics, *(index for index in range(len(STATISTICS)) if index not in statistics)]
        place = self._reserve(len(order) * self.width)
        self._set(places=self._keep(place + np.argsort(order).astype(np.int64) * self.width), stride=self._size)
        return place

    def require_scale(self, least_norm: float, most_norm: float) -> None:
        """Refuses vanishing templates and zero rows too, and a mean row norm outside these bounds."""
        self._set(least_peak=np.float32(MIN_MAGNITUDE), least_norm=least_norm, most_norm=most_norm)

    def attend(self, tokens: Floats, queries: Floats, token_logits: Floats, values: Floats) -> tuple[int, int]:
        """Attention with `values` [H, D / H, D] applied. If `summarise` is called next, its output follows this one's.

        Returns its place, and the width that each head's share is padded to.
        """
        heads, head_width = len(values), round_up(values.shape[1], PANEL)
        weight = padded(values, head_width, self.width).reshape(-1, self.width)
        pooled = self._reserve(heads * self.width)
        self._set(heads=heads, pooled=pooled, partial_size=heads * (self.width + LANES))
        self._set(tokens=self._keep(padded(tokens, self.width)), queries=self._keep(padded(queries, self.width)))
        self._set(token_logits=self._keep(token_logits))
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
        """`weight` [outputs, inputs] and `bias` [2, outputs], then LeakyReLU. Outputs are padded to whole panels.

        With `int8_block`, a multiple of LANES, each such run of a template's inputs gets a scale of its own.
        """
        outputs, inputs = round_up(len(weight), PANEL), round_up(weight.shape[1], int8_block or 1)
        weight = padded(weight, outputs, inputs)
        if int8_block:
            packed, block_words = dense.pack_int8(weight, int8_block), int8_block // 4 + dense.TRAILER
            words = inputs // int8_block * block_words
            codes = self._reserve(words)
            self._add(kind=QUANTISE, source=source, target=codes, words=inputs, block_words=int8_block)
            source = codes
        else:
            packed, block_words, words = dense.pack(weight), dense.BLOCK, inputs
        target, panels = self._reserve(outputs), outputs // PANEL
        self._add(
            kind=DENSE,
            source=source,
            target=target,
            weights=self._keep(packed),
            bias=self._keep(padded(bias, outputs)),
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
        """The weights and the unit vector, which end the program."""
        pooled = self._reserve(self.width)
        self._add(kind=WEIGH, source=context, target=pooled)
        probed = self.dense(pooled, probe_weight, np.stack([probe_bias] * 2), probes_only=True)
        self._add(kind=FINISH, source=pooled, target=probed)
        # An odd number of cache lines, so that the rows of a tile don't compete for one set of the cache.
        self._set(temperature=temperature, pool_unit_rows=unit_rows, stride=round_up(self._size, 32) + 16)

    def run(
        self,
        rows: Floats,
        starts: NDArray[np.int64],
        offsets: NDArray[np.int64],
        roles: NDArray[np.int32],
        out: Floats,
        weights: Floats,
        status: NDArray[np.int32],
    ) -> None:
        """Template b has the `offsets[b + 1] - offsets[b]` rows from `starts[b]` on, in `rows` [R, width].

        Rows of float16 come viewed as float32 [R, width / 2].
        Fills `out` ([B, width] vectors, or [B, 6 width] statistics), `weights` (at `offsets`) and `status` [B].
        """
        load = len(weights) * self.width * _WORK_PER_VALUE + max(len(starts), _LEAST_BATCH) * self._weight_words
        threads = min(THREADS, load // _WORK_PER_THREAD + 1)
        # The job's record is never reused, as a helper may come to it after its end.
        inputs = (np.empty(_JOB_WORDS, np.int64), self._address, rows, starts, offsets, roles, out, weights, status)
        scratch = _SCRATCH.take()
        while (job := schedule.prepare(*inputs, scratch, threads)) < 0:
            scratch = _SCRATCH.grown(scratch, -job)
        if threads == 1:
            schedule.work(job, 0)
        else:
            share(partial(_work, job, (self, inputs, scratch)), threads)
        # An interrupted call doesn't get here, as helpers may still be writing to its scratch.
        _SCRATCH.give_back(scratch)

    def _reserve(self, size: int) -> int:
        place, self._size = self._size, self._size + round_up(size, LANES)
        return place

    def _keep(self, array: NDArray[Any]) -> int:
        """The address of a copy that starts on a cache line."""
        memory = np.empty(array.nbytes + schedule.ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % schedule.ALIGNMENT
        copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._arrays.append(copy)
        return int(copy.ctypes.data)

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._model[name] = value

    def _add(self, **fields: Any) -> None:
        step = np.zeros(1, STEP)
        for name, value in fields.items():
            step[name] = value
        self._steps = np.concatenate([self._steps, step], dtype=STEP)
        self._set(steps=self._steps.ctypes.data, step_count=len(self._steps))
