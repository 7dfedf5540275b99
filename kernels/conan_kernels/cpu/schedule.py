"""Runs a list of steps on a ragged batch. Any number of threads call `work`, and take its tasks in order."""

from __future__ import annotations

from typing import Any

import numba
from numba import float32, int32, int64, types

from conan_kernels.cpu.compiler import LANES, entry, kernel
from conan_kernels.cpu.dense import apply_panel, quantise
from conan_kernels.cpu.pooling import PIECE
from conan_kernels.cpu.records import DENSE, QUANTISE, STEP, SUMMARISE, WEIGH, job_at, model_at, step_at
from conan_kernels.cpu.simd import at, floats_at, ints_at, longs_at
from conan_kernels.cpu.sorting import SPARE_ROWS
from conan_kernels.cpu.tasks import finish, summarise, weigh
from conan_kernels.cpu.threads import count_up, wait_for
from conan_kernels.cpu.tiles import TILE_ROWS

ALIGNMENT = 64

_STEP_SIZE = STEP.itemsize
_BAND = 32 * TILE_ROWS
"""The templates in one task of a dense layer."""
_LONG = 16_384
_HANDFUL = 8
"""The templates in one task of a step that has little to do for each."""


def _array(kind: Any, ndim: int = 1, *, readonly: bool = False) -> Any:
    return types.Array(kind, ndim, "C", readonly=readonly)


_LONGS, _MATRIX = _array(int64, readonly=True), _array(float32, 2)


@kernel
def _aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


@entry(
    *(_array(int64), int64, _array(float32, 2, readonly=True), _LONGS, _LONGS, _array(int32, readonly=True)),
    *(_MATRIX, _array(float32), _array(int32), _array(numba.uint8), int64),
)
def prepare(
    record: Any,
    model_address: int,
    rows: Any,
    starts: Any,
    offsets: Any,
    roles: Any,
    out: Any,
    weights: Any,
    status: Any,
    scratch: Any,
    workers: int,
) -> int:
    """Fills `record` with a job that uses `scratch`, and returns its address, or else minus the bytes that it needs.

    `rows` that are half as wide as the model's hold pairs of float16 values. An `out` whose rows are as long as the
    state's is the state. Otherwise it gets the vectors.
    """
    address, base = int64(record.ctypes.data), int64(scratch.ctypes.data)
    job, model, count = job_at(address), model_at(model_address), len(starts)
    pieces = probes = longest = 0
    for template in range(count):
        length = offsets[template + 1] - offsets[template]
        pieces += (length + PIECE - 1) // PIECE
        probes += roles[template] == 0
        longest = max(longest, length)
    # Each thread has room to sort LANES columns, and all of that is to stay within the input's size.
    if longest > _LONG:
        workers = min(workers, max(offsets[count] * rows.shape[1] // (longest * LANES), 1))
    job.taken = job.done = 0
    job.model, job.is_half = model_address, rows.shape[1] < model.dim
    job.count, job.probes, job.pieces, job.workers = count, probes, pieces, workers
    job.rows, job.starts, job.offsets = rows.ctypes.data, starts.ctypes.data, offsets.ctypes.data
    job.roles, job.vectors = roles.ctypes.data, out.ctypes.data
    job.weights, job.status = weights.ctypes.data, status.ctypes.data

    job.slots = _aligned(base)
    job.first_pieces, job.arrivals, job.owners = job.slots + 8 * count, job.slots + 16 * count, job.slots + 24 * count
    job.workspaces = _aligned(job.owners + 8 * pieces)
    widened = job.is_half * min(longest, PIECE) * model.dim
    job.workspace_size = _aligned(max((longest + SPARE_ROWS) * LANES, PIECE + widened))
    job.partials = job.workspaces + 4 * workers * job.workspace_size
    end = job.state = _aligned(job.partials + 4 * (workers + (pieces if pieces > count else 0)) * model.partial_size)
    if out.shape[1] == model.stride:
        job.state = job.vectors
    else:
        end += 4 * count * model.stride
    if end - base > len(scratch):
        return -int(end - base + 4 * ALIGNMENT)

    piece = probes_before = 0
    for template in range(count):
        is_probe = roles[template] == 0
        longs_at(job.slots)[template] = probes_before if is_probe else probes + template - probes_before
        probes_before += is_probe
        longs_at(job.first_pieces)[template] = piece
        longs_at(job.arrivals)[template] = ints_at(job.status)[template] = 0
        for _ in range(offsets[template], offsets[template + 1], PIECE):
            longs_at(job.owners)[piece] = template
            piece += 1
    return int(address)


@entry(int64, int64)
def work(job_address: int, worker: int) -> None:
    """Takes tasks until none is left. Worker 0 returns only when all are done."""
    job = job_at(job_address)
    model = model_at(job.model)
    if worker >= job.workers:
        return
    taken, done = job_address, job_address + 8
    workspace = at(floats_at(job.workspaces), worker * job.workspace_size)
    ticket, earlier = count_up(taken), 0
    for index in range(model.step_count):
        step = step_at(model.steps + index * _STEP_SIZE)
        count = job.probes if step.probes_only else job.count
        group = _BAND if step.kind == DENSE else _HANDFUL
        groups = (count + group - 1) // group
        tasks = job.pieces if step.kind == SUMMARISE or step.kind == WEIGH else groups * max(step.panels, 1)
        while ticket < earlier + tasks:
            wait_for(done, earlier)
            task = ticket - earlier
            first = task % groups * group
            stop = min(first + group, count)
            if step.kind == SUMMARISE:
                summarise(job, model, task, worker, workspace)
            elif step.kind == WEIGH:
                weigh(job, model, step, task, worker, workspace)
            elif step.kind == DENSE:
                state = at(floats_at(job.state), first * model.stride)
                apply_panel(step, task // groups, state, model.stride, stop - first, job.probes - first)
            elif step.kind == QUANTISE:
                for slot in range(first, stop):
                    state = at(floats_at(job.state), slot * model.stride)
                    blocks = step.words // step.block_words
                    quantise(at(state, step.source), blocks, step.block_words, at(state, step.target))
            else:
                for template in range(first, stop):
                    finish(job, model, step, template)
            count_up(done)
            ticket = count_up(taken)
        earlier += tasks
    if worker == 0:
        wait_for(done, earlier)
