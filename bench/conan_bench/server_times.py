"""The server's own account of a run, from the counters in Triton's statistics."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_COMPUTE = ("compute_input", "compute_infer", "compute_output")


class Counters(NamedTuple):
    requests: int
    templates: int
    batches: int
    queue_ns: int
    compute_ns: int

    @classmethod
    def read(cls, statistics: Iterable[Mapping[str, Any]]) -> Counters:
        """The sum over versions and servers. gRPC's JSON form gives numbers as text, and leaves zeros out."""
        entries = list(statistics)

        def total(part: str, unit: str) -> int:
            return sum(int(entry.get("inference_stats", {}).get(part, {}).get(unit, 0)) for entry in entries)

        templates, batches = (
            sum(int(entry.get(name, 0)) for entry in entries) for name in ("inference_count", "execution_count")
        )
        compute = sum(total(part, "ns") for part in _COMPUTE)
        return cls(total("success", "count"), templates, batches, total("queue", "ns"), compute)


@dataclass(frozen=True)
class ServerTimes:
    """Means over the requests that the server answered, from any client."""

    requests: int
    templates: int
    queue_ms: float
    compute_ms: float  # the whole batch that a request ran in
    batch: float  # templates

    @classmethod
    def between(cls, before: Counters, after: Counters) -> ServerTimes | None:
        """None if nothing ran, or if the counters went back, as they do when a model is loaded again."""
        run = Counters(*(new - old for old, new in zip(before, after, strict=True)))
        if min(run) < 0 or not run.requests or not run.batches:
            return None
        queue_ms, compute_ms = (total / 1e6 / run.requests for total in (run.queue_ns, run.compute_ns))
        return cls(run.requests, run.templates, queue_ms, compute_ms, run.templates / run.batches)
