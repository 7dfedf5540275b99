"""The threads that send requests, and what they record. All times are on the monotonic clock, which processes share."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from conan_bench.workload import Request
from conan_engine.errors import ConanError, OverloadedError

Send = Callable[[Request], int]
"""Sends one request once, and returns the answer's fingerprint."""

GRACE_SECONDS = 1.0
"""A request that is still waiting for a sender this long after the end isn't sent."""


@dataclass(frozen=True)
class Load:
    """With `arrivals` (seconds from the start, ascending), requests go at those times, whatever the answers do.

    Without them, each sender sends its next request as soon as it has an answer.
    """

    senders: int
    seconds: float
    arrivals: Sequence[float] | None = None

    def share(self, index: int, parts: int) -> Load:
        arrivals = None if self.arrivals is None else self.arrivals[index::parts]
        return Load(len(range(index, self.senders, parts)), self.seconds, arrivals)


class Sample(NamedTuple):
    """One request, in seconds from the start. `taken` is when a sender was free for it."""

    due: float
    taken: float
    sent: float
    done: float
    answered: bool


@dataclass
class Trace:
    samples: list[Sample] = field(default_factory=list)
    refused: int = 0
    errors: Counter[str] = field(default_factory=Counter)  # by class
    examples: dict[str, str] = field(default_factory=dict)  # each class's first message
    fingerprints: set[int] = field(default_factory=set)
    cpu_seconds: float = 0


def run(send: Send, requests: Sequence[Request], load: Load, start: float) -> Trace:
    """Applies `load` from the time `start` on, and waits for every request that it sent."""
    trace, tickets = Trace(), count()
    lock, stopped = threading.Lock(), threading.Event()
    crashes: list[Exception] = []

    def now() -> float:
        return time.monotonic() - start

    def attempt(request: Request) -> bool:
        try:
            trace.fingerprints.add(send(request))
        except ConanError as error:
            with lock:
                if isinstance(error, OverloadedError):
                    trace.refused += 1
                else:
                    trace.errors[type(error).__name__] += 1
                    trace.examples.setdefault(type(error).__name__, str(error))
            return False
        return True

    def send_all() -> None:
        stopped.wait(max(-now(), 0))
        for ticket in tickets:
            taken = now()
            if load.arrivals is None:
                # One request at least, however late this thread began.
                due, last = taken, load.seconds if ticket else math.inf
            elif ticket < len(load.arrivals):
                due, last = load.arrivals[ticket], load.seconds + GRACE_SECONDS
            else:
                return
            if taken >= last or (stopped.wait(due - taken) if due > taken else stopped.is_set()):
                return
            sent = now()
            answered = attempt(requests[ticket % len(requests)])
            trace.samples.append(Sample(due, taken, sent, now(), answered))

    def sender() -> None:
        try:
            send_all()
        except Exception as error:
            crashes.append(error)
            stopped.set()

    threads = [threading.Thread(target=sender, name="conan bench", daemon=True) for _ in range(load.senders)]
    try:
        for thread in threads:
            thread.start()
        time.sleep(max(-now(), 0))
        cpu = time.process_time()
        for thread in threads:
            thread.join()
        trace.cpu_seconds = time.process_time() - cpu
    finally:
        stopped.set()
    if crashes:
        raise crashes[0]
    return trace
