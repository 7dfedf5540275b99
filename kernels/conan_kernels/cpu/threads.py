"""One pool of threads for the process, and the counters through which they share a job.

The caller works on its own job, and helpers join if they are free. So a job never waits for a thread that hasn't
started on it, whatever other callers do, and an idle helper sleeps.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

import numba
from numba import int64, void

from conan_kernels.cpu.compiler import kernel, primitive
from conan_kernels.cpu.simd import INT32, INT64, Builder, Value, call

THREADS: int = numba.config.NUMBA_NUM_THREADS
"""The cores that this process may use, unless NUMBA_NUM_THREADS says otherwise."""

_PATIENCE = 1000
_NAP_MICROSECONDS = 50


@primitive(int64(int64))
def count_up(builder: Builder, address: Value) -> Value:
    """Adds one to the counter at `address`, and returns what it held. Earlier writes become visible with it."""
    return builder.atomic_rmw("add", builder.inttoptr(address, INT64.as_pointer()), INT64(1), "acq_rel")


@primitive(int64(int64))
def _read(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, INT64.as_pointer()), "acquire", 8)


@primitive(void())
def _give_way(builder: Builder) -> None:
    call(builder, "sched_yield", INT32)


@primitive(void())
def _nap(builder: Builder) -> None:
    call(builder, "usleep", INT32, INT32(_NAP_MICROSECONDS))


@kernel
def wait_for(address: int, count: int) -> None:
    """Returns when the counter at `address` has reached `count`. The core is free for others meanwhile."""
    tries = 0
    while _read(address) < count:
        tries += 1
        if tries < _PATIENCE:
            _give_way()
        else:
            _nap()


@dataclass
class _Offer:
    work: Callable[[int], None] | None


class _Pool:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._offers: SimpleQueue[tuple[_Offer, int]] = SimpleQueue()
        self._lock = threading.Lock()
        self._helpers = 0

    def share(self, work: Callable[[int], None], threads: int) -> None:
        """Calls `work(0)`, which must see the job to its end, and offers `work(1)` to `work(threads - 1)` to helpers.

        `work` must keep the job's memory alive: after Ctrl-C, a helper may be the last to hold it.
        """
        if self._helpers < threads - 1:
            self._grow(threads - 1)
        offer = _Offer(work)
        try:
            for worker in range(1, threads):
                self._offers.put((offer, worker))
            work(0)
        finally:
            offer.work = None

    def _grow(self, helpers: int) -> None:
        with self._lock:
            while self._helpers < helpers:
                threading.Thread(target=self._help, name="conan-cpu", daemon=True).start()
                self._helpers += 1

    def _help(self) -> None:
        while True:
            offer, worker = self._offers.get()
            if work := offer.work:
                work(worker)
            del work


share = _Pool().share
