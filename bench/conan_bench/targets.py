"""What is put under load: an engine in this process, or a server, from this process or from several."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from threading import Thread
from typing import TYPE_CHECKING, Any

from conan_bench.load import Load, Send, Trace, run
from conan_bench.workload import Accepted, Request, Workload
from conan_engine.client import Client
from conan_engine.errors import UnavailableError

if TYPE_CHECKING:
    from conan_engine import Engine

_LEAD_SECONDS = 0.02
_LEAD_SECONDS_PER_SENDER = 5e-4
"""Time for every thread to exist before the first request is due."""


@dataclass
class Target:
    """It has answered one request. `client` is None for an engine."""

    facts: dict[str, Any]
    requests: list[Request]
    send: Send
    client: Client | None = None
    workers: list[ProcessPoolExecutor] = field(default_factory=list)

    def __post_init__(self) -> None:
        # As text, since most readers of JSON round an integer of 63 bits.
        self.facts |= {"dim": self.requests[0].rows.shape[1], "fingerprint": str(self.send(self.requests[0]))}

    def apply(self, load: Load) -> list[Trace]:
        """One trace for each process that took part."""
        parts = min(len(self.workers) + 1, load.senders)
        start = time.monotonic() + _LEAD_SECONDS + _LEAD_SECONDS_PER_SENDER * load.senders
        with _workers_alive():
            others = [self.workers[i - 1].submit(_apply, load.share(i, parts), start) for i in range(1, parts)]
            return [run(self.send, self.requests, load.share(0, parts), start), *(one.result() for one in others)]


def engine_target(engine: Engine, workload: Workload) -> Target:
    requests = workload.requests(Accepted(engine.config.dim, engine.max_rows, engine.config.row_norm))
    return Target({"backend": engine.backend, "precision": engine.precision}, requests, _sender(engine.aggregate))


@contextmanager
def server_target(url: str, workload: Workload, processes: int = 1, **options: Any) -> Iterator[Target]:
    """`options` go to `Client`."""
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, retry_for=0, **options))
        limits = client.limits
        requests = workload.requests(Accepted(limits.dim, limits.max_rows, limits.row_norm))
        target = Target({"url": url, "model": client.model}, requests, _sender(client.aggregate), client)
        # A pool for each process, so that each gets exactly one share of a load. gRPC doesn't survive a fork.
        context = multiprocessing.get_context("spawn")
        watched, held = context.Pipe(duplex=False)
        for _ in range(processes - 1):
            target.workers.append(stack.enter_context(ProcessPoolExecutor(1, context, _follow, (watched,))))
        stack.callback(held.close)
        with _workers_alive():
            for opening in [worker.submit(_open, url, workload, options) for worker in target.workers]:
                opening.result()
        yield target


def _sender(aggregate: Callable[..., Any]) -> Send:
    def send(request: Request) -> int:
        if len(request.lengths) == 1:  # as users pass one template
            return int(aggregate([request.rows], role=request.roles.item()).fingerprint)
        return int(aggregate(request.rows, lengths=request.lengths, role=request.roles).fingerprint)

    return send


@contextmanager
def _workers_alive() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise UnavailableError("a process of the load generator died") from None


# The rest runs in a worker process.

_stack = ExitStack()
_opened: list[Target] = []


def _follow(parent: Any) -> None:
    """Ends this process when the other end of the pipe closes, as it does also if the parent is killed."""

    def watch() -> None:
        parent.poll(None)
        _stack.close()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()


def _open(url: str, workload: Workload, options: dict[str, Any]) -> None:
    _opened.append(_stack.enter_context(server_target(url, workload, **options)))


def _apply(load: Load, start: float) -> Trace:
    return run(_opened[0].send, _opened[0].requests, load, start)
