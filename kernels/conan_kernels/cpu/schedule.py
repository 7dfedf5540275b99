"""The scheduler, which runs a model's steps on a ragged batch without returning to Python.

`prepare_job` lays out the batch's scratch memory, and then any number of threads call `run_tasks`. The tasks of all
steps are numbered in one sequence, and a thread claims the next by incrementing an atomic counter. Before it starts the
task, it waits until a second counter shows that all tasks of earlier steps are done. So there is a barrier between
steps, but it counts tasks and not threads, and a thread may join late or never.
"""

from typing import Any

from numba import float32, int32, int64, uint8

from conan_kernels.cpu.compiler import LANES, array_type, entry_point, kernel
from conan_kernels.cpu.dense import apply_panel, quantise
from conan_kernels.cpu.pooling import SEGMENT
from conan_kernels.cpu.records import DENSE, QUANTISE, STEP, SUMMARISE, WEIGH, job_at, model_at, step_at
from conan_kernels.cpu.rows import IS_HALF
from conan_kernels.cpu.simd import at, floats_at, int32s_at, int64s_at
from conan_kernels.cpu.sorting import SPARE_ROWS
from conan_kernels.cpu.tasks import finish, summarise, weigh
from conan_kernels.cpu.threads import atomic_fetch_add, wait_until
from conan_kernels.cpu.tiles import TILE_ROWS

ALIGNMENT = 64

_STEP_SIZE = STEP.itemsize
_DENSE_GROUP = 32 * TILE_ROWS  # templates in one task of a dense layer
_LIGHT_GROUP = 8  # templates in one task of a QUANTISE or FINISH step
_LONG_TEMPLATE = 16_384  # rows, above which the memory for sorting limits the number of workers


@kernel
def _aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


@entry_point(
    *(array_type(int64), int64),
    *(array_type(int64, 2), array_type(int64, readonly=True), array_type(int32, readonly=True)),
    *(array_type(float32, 2), array_type(float32), array_type(int32), array_type(uint8), int64),
)
def prepare_job(
    record: Any,
    model_address: int,
    row_table: Any,
    offsets: Any,
    roles: Any,
    out: Any,
    weights: Any,
    status: Any,
    scratch: Any,
    workers: int,
) -> int:
    """Fills `record` with a JOB and returns its address, or minus the bytes needed if `scratch` is too small.

    If the rows of `out` are as long as the state's, as for the statistics alone, `out` serves as the state. Otherwise
    it gets the vectors.
    """
    address, base = int64(record.ctypes.data), int64(scratch.ctypes.data)
    job = job_at(address)
    model = model_at(model_address)
    count = len(row_table)
    segments = probes = longest = longest_half = input_size = 0
    for template in range(count):
        length = offsets[template + 1] - offsets[template]
        segments += (length + SEGMENT - 1) // SEGMENT
        probes += roles[template] == 0
        longest = max(longest, length)
        longest_half = max(longest_half, length * row_table[template, IS_HALF])
        input_size += length * model.dim >> row_table[template, IS_HALF]
    # Each worker needs room to sort LANES columns. Together they should take no more memory than the input does.
    if longest > _LONG_TEMPLATE:
        workers = min(workers, max(input_size // (longest * LANES), 1))
    job.next_task = job.tasks_done = 0
    job.model = model_address
    job.count, job.probes, job.segments, job.workers = count, probes, segments, workers
    job.row_table, job.offsets = row_table.ctypes.data, offsets.ctypes.data
    job.roles, job.vectors = roles.ctypes.data, out.ctypes.data
    job.weights, job.status = weights.ctypes.data, status.ctypes.data

    job.state_rows = _aligned(base)
    job.first_segments = job.state_rows + 8 * count
    job.segments_done = job.state_rows + 16 * count
    job.segment_templates = job.state_rows + 24 * count
    job.workspaces = _aligned(job.segment_templates + 8 * segments)
    widened = min(longest_half, SEGMENT) * model.dim
    job.workspace_size = _aligned(max((longest + SPARE_ROWS) * LANES, SEGMENT + widened))
    job.partials = job.workspaces + 4 * workers * job.workspace_size
    partial_count = workers + (segments if segments > count else 0)
    end = job.state = _aligned(job.partials + 4 * partial_count * model.partial_size)
    if out.shape[1] == model.stride:
        job.state = job.vectors
    else:
        end += 4 * count * model.stride
    if end - base > len(scratch):
        return -int(end - base + 4 * ALIGNMENT)

    segment = probes_before = 0
    for template in range(count):
        is_probe = roles[template] == 0
        int64s_at(job.state_rows)[template] = probes_before if is_probe else probes + template - probes_before
        probes_before += is_probe
        int64s_at(job.first_segments)[template] = segment
        int64s_at(job.segments_done)[template] = int32s_at(job.status)[template] = 0
        for _ in range(offsets[template], offsets[template + 1], SEGMENT):
            int64s_at(job.segment_templates)[segment] = template
            segment += 1
    return int(address)


@entry_point(int64, int64)
def run_tasks(job_address: int, worker: int) -> None:
    """Claims and runs tasks until none is left. Worker 0 then also waits until all of them are done."""
    job = job_at(job_address)
    model = model_at(job.model)
    if worker >= job.workers:
        return
    next_task, tasks_done = job_address, job_address + 8
    workspace = at(floats_at(job.workspaces), worker * job.workspace_size)
    ticket = atomic_fetch_add(next_task)
    earlier_tasks = 0
    for index in range(model.step_count):
        step = step_at(model.steps + index * _STEP_SIZE)
        count = job.probes if step.probes_only else job.count
        group = _DENSE_GROUP if step.kind == DENSE else _LIGHT_GROUP
        groups = (count + group - 1) // group
        tasks = job.segments if step.kind == SUMMARISE or step.kind == WEIGH else groups * max(step.panels, 1)
        while ticket < earlier_tasks + tasks:
            wait_until(tasks_done, earlier_tasks)
            task = ticket - earlier_tasks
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
                for row in range(first, stop):
                    state = at(floats_at(job.state), row * model.stride)
                    blocks = step.words // step.block_words
                    quantise(at(state, step.source), blocks, step.block_words, at(state, step.target))
            else:
                for template in range(first, stop):
                    finish(job, model, step, template)
            atomic_fetch_add(tasks_done)
            ticket = atomic_fetch_add(next_task)
        earlier_tasks += tasks
    if worker == 0:
        wait_until(tasks_done, earlier_tasks)
