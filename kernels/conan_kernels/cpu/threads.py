"""The process's one thread pool, and the atomic counters through which its threads share a job.

The calling thread is worker 0 of its own job, and queues one item for each further worker. Pool threads sleep on that
queue, and join the job if they are free. As workers claim tasks from an atomic counter, a job never waits for a thread
that hasn't started on it. Within a job, a worker waits by spinning on a counter and then by sleeping. A forked child
starts with an empty pool.
"""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

import numba
from numba import int64, void

from conan_kernels.cores import usable_cores
from conan_kernels.cpu import emit
from conan_kernels.cpu.compiler import intrinsic, kernel
from conan_kernels.cpu.emit import INT32, INT64, Builder, Value

THREADS: int = numba.config.NUMBA_NUM_THREADS if "NUMBA_NUM_THREADS" in os.environ else usable_cores()
"""The number of cores that this process may use, unless NUMBA_NUM_THREADS says otherwise."""

_SPIN_LIMIT = 1000
_SLEEP_MICROSECONDS = 50


@intrinsic(int64(int64))
def atomic_fetch_add(builder: Builder, address: Value) -> Value:
    """Adds one to the counter at `address`, and returns its old value, with acquire-release ordering."""
    return builder.atomic_rmw("add", builder.inttoptr(address, INT64.as_pointer()), INT64(1), "acq_rel")


@intrinsic(int64(int64))
def _atomic_load(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, INT64.as_pointer()), "acquire", 8)


@intrinsic(void())
def _yield_cpu(builder: Builder) -> None:
    emit.call(builder, "sched_yield", INT32)


@intrinsic(void())
def _sleep(builder: Builder) -> None:
    emit.call(builder, "usleep", INT32, INT32(_SLEEP_MICROSECONDS))


@kernel
def wait_until(address: int, count: int) -> None:
    """Waits until the counter at `address` reaches `count`, leaving the core to other threads meanwhile."""
    spins = 0
    while _atomic_load(address) < count:
        spins += 1
        if spins < _SPIN_LIMIT:
            _yield_cpu()
        else:
            _sleep()


@dataclass
class _WorkItem:
    work: Callable[[int], None] | None  # None once the job has ended, so that the queue doesn't keep its memory alive


class _ThreadPool:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._queue: SimpleQueue[tuple[_WorkItem, int]] = SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0

    def run_parallel(self, work: Callable[[int], None], threads: int) -> None:
        """Calls `work(0)`, which must finish the job, and queues `work(1)` to `work(threads - 1)` for the pool.

        `work` must keep the job's memory alive: after Ctrl-C, a pool thread may be the last to hold it.
        """
        if self._size < threads - 1:
            self._grow(threads - 1)
        item = _WorkItem(work)
        try:
            for worker in range(1, threads):
                self._queue.put((item, worker))
            work(0)
        finally:
            item.work = None

    def _grow(self, size: int) -> None:
        with self._lock:
            while self._size < size:
                threading.Thread(target=self._worker_loop, name="conan-cpu", daemon=True).start()
                self._size += 1

    def _worker_loop(self) -> None:
        while True:
            item, worker = self._queue.get()
            if work := item.work:
                work(worker)
            del work


run_parallel = _ThreadPool().run_parallel
