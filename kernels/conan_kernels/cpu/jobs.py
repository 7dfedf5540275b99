"""Describes a ragged batch as a job for the scheduler, and lays out its scratch memory.

A batch of many templates is split into *shards* of consecutive ones, each of which is a job for a single thread. A
shard's rows and state stay in that core's cache from step to step, and no thread waits for another. But every shard
reads all the weights, so only a small network has shards.
"""

from typing import Any

from numba import float32, int32, int64, uint8

from conan_kernels.cpu.compiler import LANES, array_type, entry_point, kernel
from conan_kernels.cpu.pooling import SEGMENT
from conan_kernels.cpu.records import JOB, job_at, model_at
from conan_kernels.cpu.rows import IS_HALF
from conan_kernels.cpu.simd import int32s_at, int64s_at
from conan_kernels.cpu.sorting import SPARE_ROWS
from conan_kernels.cpu.tiles import TILE_ROWS

ALIGNMENT = 64
JOB_BYTES = JOB.itemsize
RECORD_WORDS = 2 * JOB_BYTES // 8
"""The size of `prepare_job`'s record: the job, and room to try out a shard."""

_LONG_TEMPLATE = 16_384  # rows, above which the memory for sorting limits the number of workers
_MIN_SHARD, _MAX_SHARD = 2 * TILE_ROWS, 6 * TILE_ROWS  # templates
_SHARDS_PER_WORKER = 4  # at least, so that the workers finish at about the same time


@kernel
def _aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


@kernel
def _lay_out(job: Any, base: int) -> int:
    """Places the scratch memory of a job without shards at the address `base`, and returns its end. It writes none."""
    model, offsets, row_table = model_at(job.model), int64s_at(job.offsets), int64s_at(job.row_table)
    count = job.count
    segments = probes = longest = longest_half = input_size = 0
    for template in range(count):
        length, is_half = offsets[template + 1] - offsets[template], row_table[2 * template + IS_HALF]
        segments += (length + SEGMENT - 1) // SEGMENT
        probes += int32s_at(job.roles)[template] == 0
        longest = max(longest, length)
        longest_half = max(longest_half, length * is_half)
        input_size += length * model.dim >> is_half
    # Each worker needs room to sort LANES columns. Together they should take no more memory than the input does.
    if longest > _LONG_TEMPLATE:
        job.workers = min(job.workers, max(input_size // (longest * LANES), 1))
    job.probes, job.segments = probes, segments
    job.state_rows = _aligned(base)
    job.first_segments = job.state_rows + 8 * count
    job.segments_done = job.state_rows + 16 * count
    job.segment_templates = job.state_rows + 24 * count
    job.workspaces = _aligned(job.segment_templates + 8 * segments)
    widened = min(longest_half, SEGMENT) * model.dim
    job.workspace_size = _aligned(max((longest + SPARE_ROWS) * LANES, SEGMENT + widened))
    job.partials = job.workspaces + 4 * job.workers * job.workspace_size
    partial_count = job.workers + (segments if segments > count else 0)
    end = _aligned(job.partials + 4 * partial_count * model.partial_size)
    if job.output_width == model.stride:
        job.state = job.vectors
        return end
    job.state = end
    return int(end + 4 * count * model.stride)


@kernel
def _fill_tables(job: Any) -> None:
    """Makes a job that has been laid out ready to run."""
    offsets = int64s_at(job.offsets)
    job.next_task = job.tasks_done = segment = probes_before = 0
    for template in range(job.count):
        is_probe = int32s_at(job.roles)[template] == 0
        int64s_at(job.state_rows)[template] = probes_before if is_probe else job.probes + template - probes_before
        probes_before += is_probe
        int64s_at(job.first_segments)[template] = segment
        int64s_at(job.segments_done)[template] = int32s_at(job.status)[template] = 0
        for _ in range(offsets[template], offsets[template + 1], SEGMENT):
            int64s_at(job.segment_templates)[segment] = template
            segment += 1


@kernel
def _describe_shard(job: Any, index: int, shard: Any) -> None:
    """Points the record `shard` at its part of a job's inputs and outputs."""
    first, stop = job.count * index // job.shards, job.count * (index + 1) // job.shards
    shard.model, shard.count, shard.workers, shard.shards = job.model, stop - first, 1, 0
    shard.row_table, shard.offsets = job.row_table + 16 * first, job.offsets + 8 * first
    shard.roles, shard.status = job.roles + 4 * first, job.status + 4 * first
    shard.vectors, shard.output_width = job.vectors + 4 * first * job.output_width, job.output_width
    shard.weights = job.weights  # as the offsets still count from the job's first row


@kernel
def _plan_shards(job: Any, trial: Any) -> None:
    """Sets a job's number of shards, and the scratch that each takes. It gets none if they would be few or uneven."""
    job.shards = job.shard_bytes = 0
    template_cost, fewest = model_at(job.model).template_cost, _SHARDS_PER_WORKER * job.workers
    if template_cost == 0 or job.count < _MIN_SHARD * fewest:
        return
    job.shards = max((job.count + _MAX_SHARD - 1) // _MAX_SHARD, fewest)
    total = largest = 0
    for index in range(job.shards):
        _describe_shard(job, index, trial)
        offsets = int64s_at(trial.offsets)
        cost = offsets[trial.count] - offsets[0] + trial.count * template_cost
        total, largest = total + cost, max(largest, cost)
        job.shard_bytes = max(job.shard_bytes, _aligned(_lay_out(trial, JOB_BYTES)))
    if largest * (_SHARDS_PER_WORKER - 1) * job.workers > total:
        job.shards = 0


@kernel
def prepare_shard(job: Any, index: int, worker: int) -> int:
    """Makes one of a job's shards ready to run in a worker's own scratch memory, and returns its address."""
    address = job.workspaces + worker * job.shard_bytes
    shard = job_at(address)
    _describe_shard(job, index, shard)
    _lay_out(shard, address + JOB_BYTES)
    _fill_tables(shard)
    return int(address)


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
    job.model, job.count, job.workers = model_address, len(row_table), workers
    job.row_table, job.offsets, job.roles = row_table.ctypes.data, offsets.ctypes.data, roles.ctypes.data
    job.vectors, job.output_width = out.ctypes.data, out.shape[1]
    job.weights, job.status = weights.ctypes.data, status.ctypes.data
    _plan_shards(job, job_at(address + JOB_BYTES))
    if job.shards:
        job.next_task = job.tasks_done = 0
        job.workspaces = _aligned(base)
        end = job.workspaces + workers * job.shard_bytes
    else:
        end = _lay_out(job, base)
    if end - base > len(scratch):
        return -int(end - base + 4 * ALIGNMENT)
    if not job.shards:
        _fill_tables(job)
    return int(address)
