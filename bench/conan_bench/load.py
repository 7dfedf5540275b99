"""Sends requests from threads, and records their times on the monotonic clock, which all processes share."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from conan_bench.workload import Request
from conan_engine.errors import ConanError

GRACE_SECONDS = 1.0
"""A request that is still waiting for a sender this long after the end isn't sent."""


@dataclass(frozen=True)
class Load:
    """When requests are sent: at the `arrivals` (an open loop), or else as soon as a sender is free (a closed loop)."""

    senders: int
    seconds: float
    arrivals: Sequence[float] | None = None  # seconds from the start, ascending

    def due(self, index: int, now: float) -> float | None:
        """Returns when a request that a sender takes `now` is due, or None if the load is over."""
        is_first = index == 0  # one is sent, however late the threads began
        if self.arrivals is None:
            return now if now < self.seconds or is_first else None
        if index >= len(self.arrivals) or (now >= self.seconds + GRACE_SECONDS and not is_first):
            return None
        return self.arrivals[index]

    def share(self, index: int, parts: int) -> Load:
        """Returns the part of the load that process `index` of `parts` sends."""
        arrivals = None if self.arrivals is None else self.arrivals[index::parts]
        return Load(len(range(index, self.senders, parts)), self.seconds, arrivals)


class Sample(NamedTuple):
    """The times of one request, in seconds from the start. `taken` is when a sender was free for it."""

    due: float
    taken: float
    sent: float
    done: float
    answered: bool


@dataclass
class Trace:
    """What one process recorded during a load."""

    samples: list[Sample] = field(default_factory=list)
    errors: list[type[ConanError]] = field(default_factory=list)  # one for each unanswered request
    examples: dict[str, str] = field(default_factory=dict)  # the first message of each error class
    fingerprints: set[int] = field(default_factory=set)
    cpu_seconds: float = 0


def run_load(send: Callable[[Request], int], requests: Sequence[Request], load: Load, start: float) -> Trace:
    """Applies `load` from the time `start`, and waits for every answer. `send` returns the answer's fingerprint."""
    trace = Trace()
    indices = count()  # shared by the senders, so that each request is taken once
    stopped = threading.Event()
    crashes: list[Exception] = []

    def now() -> float:
        return time.monotonic() - start

    def attempt(request: Request) -> bool:
        try:
            trace.fingerprints.add(send(request))
        except ConanError as error:
            trace.errors.append(type(error))
            trace.examples.setdefault(type(error).__name__, str(error))
            return False
        return True

    def sender() -> None:
        stopped.wait(max(-now(), 0))
        try:
            for index in indices:
                taken = now()
                due = load.due(index, taken)
                if due is not None and due > taken:
                    stopped.wait(due - taken)
                if due is None or stopped.is_set():
                    return
                sent = now()
                answered = attempt(requests[index % len(requests)])
                trace.samples.append(Sample(due, taken, sent, now(), answered))
        except Exception as error:
            crashes.append(error)
            stopped.set()

    # An executor's threads aren't daemons, so Ctrl-C would wait for the requests in flight.
    threads = [threading.Thread(target=sender, name="conan bench", daemon=True) for _ in range(load.senders)]
    try:
        for thread in threads:
            thread.start()
        time.sleep(max(-now(), 0))
        cpu_before = time.process_time()
        for thread in threads:
            thread.join()
        trace.cpu_seconds = time.process_time() - cpu_before
    finally:
        stopped.set()
    if crashes:
        raise crashes[0]
    return trace
