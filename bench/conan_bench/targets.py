"""Opens what is put under load: an engine in this process, or a server that one or several processes call."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any

import numpy as np

from conan_bench.counters import ServerCounters, is_one_server
from conan_bench.load import Load, Trace, run_load
from conan_bench.workload import Request, Workload
from conan_engine.arguments import Floats
from conan_engine.client import Client
from conan_engine.errors import ServerError, TemplateError, UnavailableError
from conan_engine.result import Result

if TYPE_CHECKING:
    from conan_engine import Engine

_LEAD_SECONDS = 0.02
_LEAD_SECONDS_PER_SENDER = 5e-4  # for every thread to start before the first request is due


class Target:
    """An engine or a client that has answered one request, with the requests to send it.

    `servers` has a client of each server that the requests reach, from which its statistics are read.
    """

    def __init__(
        self,
        aggregator: Engine | Client,
        workload: Workload,
        servers: Sequence[Client] = (),
        batching: bool = False,
        **description: Any,
    ) -> None:
        self.workload, self._batching = workload, batching
        self._aggregate = aggregator.aggregate
        self.workers: list[ProcessPoolExecutor] = []
        self.client: Client | None = None
        self.servers = len(servers) or 1
        self._counters = ServerCounters(lambda: [entry for one in servers for entry in one.statistics()])
        self._earlier_regions = _mapped_regions()
        if isinstance(aggregator, Client):
            self.client, limits = aggregator, aggregator.limits
            self.requests = workload.requests(limits.dim, limits.max_rows, limits.row_norm)
        else:
            self.requests = workload.requests(aggregator.config.dim, aggregator.max_rows, aggregator.config.row_norm)
        fingerprint = str(self.send(self.requests[0]))  # as text, since most JSON readers round a 63-bit integer
        self.description = description | {"dim": self.requests[0].rows.shape[1], "fingerprint": fingerprint}

    def send(self, request: Request) -> int:
        """Sends a request once, and returns the answer's fingerprint."""
        return self._call(request).fingerprint

    def send_each(self) -> Floats:
        """Sends each request once, and returns all the vectors. A refused template raises here, and not in a step."""
        vectors = np.concatenate([self._call(request).vectors for request in self.requests])
        self.server_counts(answered=len(self.requests))
        return vectors

    def describe(self) -> dict[str, Any]:
        """Returns what a report says about the target, including whether a client has used shared memory so far."""
        if not self.client:
            return self.description
        has_region = bool(_mapped_regions() - self._earlier_regions)
        return self.description | {
            "servers": self.servers,
            "shared_memory": has_region,
            "client_batching": self._batching,
        }

    def apply(self, load: Load) -> list[Trace]:
        """Divides the load among this process and the workers, and returns a trace from each that took part."""
        parts = min(len(self.workers) + 1, load.senders)
        start = time.monotonic() + _LEAD_SECONDS + _LEAD_SECONDS_PER_SENDER * load.senders
        others = [self.workers[i - 1].submit(_run_in_worker, load.share(i, parts), start) for i in range(1, parts)]
        trace = run_load(self.send, self.requests, load.share(0, parts), start)
        return [trace, *(other.result() for other in others)]

    def server_counts(self, answered: int) -> Counter[str]:
        """Returns what a server has counted since the last call, in which time it has `answered` this many calls."""
        requests = min(answered, 1) if self._batching else answered  # at least
        return self._counters.advance(requests) if self.client else Counter()

    def _call(self, request: Request) -> Result:
        try:
            if len(request.lengths) == 1:  # as users pass one template
                return self._aggregate([request.rows], role=request.roles.item())
            return self._aggregate(request.rows, lengths=request.lengths, role=request.roles)
        except TemplateError as error:
            name = error.template if request.ids is None else str(request.ids[int(error.template)])
            raise error.named(name) from None


def _mapped_regions() -> set[str]:
    """Returns the names of the regions that this process shares with servers. A client maps one only to use it."""
    with suppress(OSError):  # only Linux has this file, and only there does a client use shared memory
        words = Path("/proc/self/maps").read_text(errors="replace").split()
        return {word for word in words if word.startswith("/dev/shm/conan")}
    return set()


@contextmanager
def server_target(
    url: str, workload: Workload, processes: int = 1, *, batching: bool = False, **options: Any
) -> Iterator[Target]:
    """Connects to a server from this process and from `processes` - 1 workers. `options` go to `Client`.

    Senders stand for separate clients, so their calls share requests only with `batching`.
    """
    options |= {"batching": batching, "retry_for": 0}
    with ExitStack() as stack:
        client = stack.enter_context(Client(url, **options))
        servers = [client]
        if len(addresses := client.url.split(",")) > 1:
            servers = _distinct([stack.enter_context(Client(address, **options)) for address in addresses])
        target = Target(client, workload, servers, batching, url=url, model=client.model)
        context = multiprocessing.get_context("spawn")  # gRPC doesn't survive a fork
        reader, writer = context.Pipe(duplex=False)
        for _ in range(processes - 1):  # a pool for each worker, so that each gets exactly one share of a load
            target.workers.append(stack.enter_context(ProcessPoolExecutor(1, context, _exit_with_parent, (reader,))))
        stack.callback(writer.close)
        try:
            for opening in [worker.submit(_open_in_worker, url, workload, options) for worker in target.workers]:
                opening.result()
            target.server_counts(answered=processes)  # each process's first request
            yield target
        except BrokenProcessPool:
            raise UnavailableError("a process of the load generator died") from None


def _distinct(clients: list[Client]) -> list[Client]:
    """Returns one client for each server, as two addresses may be a server's gRPC and HTTP ports."""
    servers: list[Client] = []
    for client in clients:
        with suppress(ServerError):  # the steps report a server that fails
            client.aggregate([], role="gallery")  # so that it has counted a request
        if not any(is_one_server(client.statistics, other.statistics) for other in servers):
            servers.append(client)
    return servers


_worker_stack = ExitStack()
_worker_target: Target


def _exit_with_parent(pipe: Any) -> None:
    """Makes a worker exit when the parent's end of the pipe closes, as it does even if the parent is killed."""

    def watch() -> None:
        pipe.poll(None)
        _worker_stack.close()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()


def _open_in_worker(url: str, workload: Workload, options: dict[str, Any]) -> None:
    global _worker_target
    _worker_target = Target(_worker_stack.enter_context(Client(url, **options)), workload)


def _run_in_worker(load: Load, start: float) -> Trace:
    return run_load(_worker_target.send, _worker_target.requests, load, start)
