"""Reads Triton's statistics around a step, and computes the server's own times from them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conan_engine.errors import ServerError

SETTLE_SECONDS = 10.0
_POLL_SECONDS = 0.01

Statistics = Callable[[], list[dict[str, Any]]]


@dataclass(frozen=True)
class ServerTimes:
    """Triton's own means over the requests that it answered during a step, from any client."""

    requests: int
    templates: int  # as the generator counted them, since Triton counts a packed request as one inference
    queue_ms: float
    compute_ms: float  # of the whole batch that a request ran in
    batch: float  # templates
    requests_per_batch: float

    @classmethod
    def of(cls, counts: Counter[str], templates: int) -> ServerTimes | None:
        """Returns the means of a result of `ServerCounters.advance`, or None if nothing ran."""
        requests, batches = counts["requests"], counts["batches"]
        if not (requests and batches):
            return None
        queue_ms, compute_ms = (counts[name] / 1e6 / requests for name in ("queue_ns", "compute_ns"))
        return cls(requests, templates, queue_ms, compute_ms, templates / batches, requests / batches)


class ServerCounters:
    """Follows the counters that `statistics` returns, which is a client's method of that name."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._settles = True
        self._totals = _read(statistics)

    def advance(self, min_requests: int) -> Counter[str]:
        """Returns how much each counter has grown since the last call: nothing if they are withheld or were reset.

        Triton counts a request after it has sent the response, and a batch after its requests. So this waits until
        `min_requests` more requests and their batches have been counted. If they never are, as behind a load balancer,
        later calls don't wait.
        """
        before, deadline = self._totals, time.monotonic() + SETTLE_SECONDS
        while True:
            self._totals = after = _read(self._statistics)
            if before is None or after is None or not after >= before:
                return Counter()
            grown = after - before
            has_settled = grown["requests"] >= min_requests and grown["batched_inferences"] >= grown["inferences"]
            if has_settled or not self._settles:
                return grown
            self._settles = time.monotonic() < deadline
            time.sleep(_POLL_SECONDS)


def is_one_server(first: Statistics, second: Statistics) -> bool:
    """Returns whether two addresses lead to the same server, which must have answered a request.

    Triton reports no id. But one server's counters, some in nanoseconds, lie between two other readings of them.
    """
    before, between, after = _read(first), _read(second), _read(first)
    return bool(before and between and after and before["requests"] and before <= between <= after)


def _read(statistics: Statistics) -> Counter[str] | None:
    """Sums the counters over versions and servers. gRPC's JSON form gives numbers as text, and omits zeros."""
    try:
        entries = statistics()
    except ServerError:
        return None
    totals = Counter[str]()
    for entry in entries:
        phases = entry.get("inference_stats", {})
        totals["requests"] += int(phases.get("success", {}).get("count", 0))
        totals["queue_ns"] += int(phases.get("queue", {}).get("ns", 0))
        for phase in ("compute_input", "compute_infer", "compute_output"):
            totals["compute_ns"] += int(phases.get(phase, {}).get("ns", 0))
        totals["batches"] += int(entry.get("execution_count", 0))
        totals["inferences"] += int(entry.get("inference_count", 0))
        for sized in entry.get("batch_stats", ()):
            batches = int(sized.get("compute_infer", {}).get("count", 0))
            totals["batched_inferences"] += batches * int(sized.get("batch_size", 0))
    return totals
