"""The scheduler, which runs a model's steps on a ragged batch without returning to Python.

Once `jobs.prepare_job` has returned, any number of threads call `run_job`. The tasks of all steps are numbered in one
sequence, and a thread claims the next by incrementing an atomic counter. Before it starts the task, it waits until a
second counter shows that all tasks of earlier steps are done. So there is a barrier between steps, but it counts tasks
and not threads, and a thread may join late or never. If the job has shards, the same counters hand out those instead.
"""

from numba import int64

from conan_kernels.cpu.compiler import entry_point, kernel
from conan_kernels.cpu.dense import apply_panel, quantise
from conan_kernels.cpu.jobs import prepare_shard
from conan_kernels.cpu.records import DENSE, QUANTISE, STEP, SUMMARISE, WEIGH, job_at, model_at, step_at
from conan_kernels.cpu.simd import at, floats_at
from conan_kernels.cpu.tasks import finish, summarise, weigh
from conan_kernels.cpu.threads import atomic_fetch_add, wait_until
from conan_kernels.cpu.tiles import TILE_ROWS

_STEP_SIZE = STEP.itemsize
_DENSE_GROUP = 32 * TILE_ROWS  # templates in one task of a dense layer
_LIGHT_GROUP = 8  # templates in one task of a QUANTISE or FINISH step


@kernel
def _run_tasks(job_address: int, worker: int) -> None:
    """Claims and runs tasks until none is left. Worker 0 then also waits until all of them are done."""
    job = job_at(job_address)
    model = model_at(job.model)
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


@entry_point(int64, int64)
def run_job(job_address: int, worker: int) -> None:
    """Does a worker's part of a job. For worker 0, it returns only when the whole job is done."""
    job = job_at(job_address)
    if worker >= job.workers:
        return
    if not job.shards:
        _run_tasks(job_address, worker)
        return
    next_shard, shards_done = job_address, job_address + 8
    index = atomic_fetch_add(next_shard)
    while index < job.shards:
        _run_tasks(prepare_shard(job, index, worker), int64(0))
        atomic_fetch_add(shards_done)
        index = atomic_fetch_add(next_shard)
    if worker == 0:
        wait_until(shards_done, job.shards)
