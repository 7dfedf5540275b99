"""Computes the figures of one step of a sweep, and the warnings that say when they may mislead."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_bench.counters import ServerTimes
from conan_bench.load import Load, Sample, Trace
from conan_engine.errors import OverloadedError

PERCENTILES = (50, 95, 99)

NOTES = {
    "generator_cpu": "A generator process used a whole core, so it may be the limit, not the server: add processes.",
    "generator_late": "The generator woke late for requests, and latency includes that: it is short of CPU.",
    "senders_busy": "Requests waited for a free sender, and latency includes that: add senders to queue at the server.",
    "backlog": "Latency kept growing, so this rate can't be sustained.",
    "few_samples": "With under 100 answers, p99 is the slowest one: use a longer duration.",
    "fingerprints": "More than one checkpoint answered.",
    "no_server_times": "The server withheld its statistics, or restarted them.",
    "other_clients": "The server's times include other clients' requests.",
    "unaccounted": "Queue and compute explain little of the latency. Triton doesn't count a backlog inside the model "
    "(see the metric conan_queue_duration_us), the network or the client.",
}

_WHOLE_CORE = 0.9
_LATE_MS = 1.0
_LATE_SHARE = 0.25  # of the p99 latency. A delay in the generator is noted if its own p99 passes both limits
_UNACCOUNTED_MS = 10
_UNACCOUNTED_SHARE = 0.75
_HEALTH_CHECK_RATE = 2  # requests a second, which is more than health checks send
_BACKLOG_SLOPE = 0.02  # the latency gained each second at a rate 2 % above capacity


@dataclass
class Step:
    """The figures of one load. `requests` is the sum of `answered`, `refused`, all `errors` and `unsent`."""

    concurrency: int | None
    rate: float | None  # requests a second
    seconds: float
    requests: int
    answered: int
    refused: int
    errors: dict[str, int]
    error_examples: dict[str, str]
    unsent: int
    requests_per_second: float
    templates_per_second: float
    latency_ms: dict[str, float] | None  # of the answered requests, from the time at which each was due
    cpu_cores: float  # of the generator's busiest process
    fingerprints: list[str]
    server: ServerTimes | None = None
    notes: list[str] = field(default_factory=list)  # keys of NOTES

    @classmethod
    def from_traces(cls, load: Load, traces: Sequence[Trace], rate: float | None, batch: int, remote: bool) -> Step:
        """Combines what the processes recorded. `remote` says that the target is a server."""
        samples = sorted(sample for trace in traces for sample in trace.samples)
        due, taken, sent, done, answered = np.reshape(samples, (-1, len(Sample._fields))).T
        latency = (done - due)[answered > 0]
        seconds = float(done.max(initial=load.seconds))
        requests = len(samples) if load.arrivals is None else len(load.arrivals)
        errors = Counter(kind.__name__ for trace in traces for kind in trace.errors)
        step = cls(
            concurrency=load.senders if rate is None else None,
            rate=rate,
            seconds=seconds,
            requests=requests,
            answered=len(latency),
            refused=errors.pop(OverloadedError.__name__, 0),
            errors=dict(errors),
            error_examples={name: text for trace in traces for name, text in trace.examples.items() if name in errors},
            unsent=requests - len(samples),
            requests_per_second=len(latency) / seconds,
            templates_per_second=len(latency) * batch / seconds,
            latency_ms=_distribution(1e3 * latency) if len(latency) else None,
            cpu_cores=max(trace.cpu_seconds for trace in traces) / seconds,
            fingerprints=sorted({str(one) for trace in traces for one in trace.fingerprints}),
        )
        applies = {
            "generator_cpu": remote and step.cpu_cores >= _WHOLE_CORE,
            "few_samples": 0 < step.answered < 100,
            "fingerprints": len(step.fingerprints) > 1,
        }
        if rate is not None and step.latency_ms:
            noticeable = max(_LATE_MS, _LATE_SHARE * step.latency_ms["p99"]) / 1e3
            applies["generator_late"] = _percentile(sent - np.maximum(due, taken), 99) > noticeable
            applies["senders_busy"] = remote and _percentile(taken - due, 99) > noticeable
            applies["backlog"] = step.unsent > 0 or _slope(due[answered > 0], latency) > _BACKLOG_SLOPE
        step.notes = [note for note in NOTES if applies.get(note)]
        return step

    def add_server_times(self, server: ServerTimes | None, batch: int) -> None:
        """Records the server's times, with a note if they are missing or disagree with what the generator saw."""
        self.server = server
        if not self.latency_ms:
            return
        if not server:
            self.notes.append("no_server_times")
            return
        # A client may split a call, but into no more requests than it has templates.
        if server.requests > self.requests * batch + _HEALTH_CHECK_RATE * (self.seconds + 1):
            self.notes.append("other_clients")
        mean = self.latency_ms["mean"]
        if mean - server.queue_ms - server.compute_ms > max(_UNACCOUNTED_MS, _UNACCOUNTED_SHARE * mean):
            self.notes.append("unaccounted")

    @property
    def label(self) -> str:
        return f"{self.concurrency} at once" if self.rate is None else rate_label(self.rate)

    @property
    def p99_ms(self) -> float:
        """The p99 latency, which is infinite if nothing was answered."""
        return self.latency_ms["p99"] if self.latency_ms else math.inf

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def __str__(self) -> str:
        latency = f", p99 {self.p99_ms:,.2f} ms" if self.latency_ms else ""
        lost = f", {self.requests - self.answered:,} not answered" if self.answered < self.requests else ""
        return f"{self.label}: {self.templates_per_second:,.0f} templates/s{latency}{lost}"

    def is_within(self, p99_ms: float) -> bool:
        """Returns whether every request was answered, no backlog grew, and the p99 latency was within `p99_ms`."""
        return self.answered == self.requests and "backlog" not in self.notes and self.p99_ms <= p99_ms


def rate_label(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"


def _percentile(values: NDArray[Any], percent: int) -> float:
    return float(np.percentile(values, percent, method="inverted_cdf"))


def _distribution(values: NDArray[Any]) -> dict[str, float]:
    percentiles = {f"p{percent}": _percentile(values, percent) for percent in PERCENTILES}
    return {**percentiles, "mean": float(values.mean()), "max": float(values.max())}


def _slope(times: NDArray[Any], latencies: NDArray[Any]) -> float:
    """Returns how fast latency grows, from each half's 10th percentile, which a backlog raises and a stall doesn't."""
    half = len(times) // 2
    if half < 2:
        return 0
    rise, span = (_percentile(series[half:], 10) - _percentile(series[:half], 10) for series in (latencies, times))
    return rise / span
