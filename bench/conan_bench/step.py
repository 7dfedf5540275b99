"""The figures of one load, and what limits how far they can be trusted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_bench.load import Load, Sample, Trace
from conan_bench.server_times import ServerTimes

PERCENTILES = (50, 95, 99)

NOTES = {
    "generator_cpu": "A generator process used a whole core, so it may be the limit, not the server: add --processes.",
    "generator_late": "The generator woke late for requests, and latency includes that: it is short of CPU.",
    "senders_busy": "Requests waited for a free sender, and latency includes that: raise --senders to queue them at "
    "the server.",
    "backlog": "Latency kept growing, so this rate can't be sustained.",
    "few_samples": "With under 100 answers, p99 is the slowest one: raise --duration.",
    "fingerprints": "More than one checkpoint answered.",
    "no_server_times": "The server withheld its statistics, or restarted them.",
    "other_clients": "The server's times include other clients' requests.",
    "unaccounted": "Queue and compute explain little of the latency. Triton doesn't count a backlog inside the model "
    "(see the metric conan_queue_duration_us), the network or the client.",
}

_WHOLE_CORE = 0.9
_LATE_MS, _LATE_SHARE = 1.0, 0.25
"""A delay in the generator is noted if its p99 passes both: this long, and this share of the latency's p99."""
_UNACCOUNTED_MS, _UNACCOUNTED_SHARE = 10, 0.75
_PROBED_TEMPLATES = 10
"""In a second. Health checks send fewer."""
_BACKLOG_SLOPE = 0.02
"""The latency gained in each second. A rate that is 2 % above capacity gives this."""


@dataclass
class Step:
    """`requests` = `answered` + `refused` + all `errors` + `unsent`. Latency is that of the answered ones."""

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
    latency_ms: dict[str, float] | None  # from the time at which a request was due
    cpu_cores: float  # of this command's busiest process
    fingerprints: list[str]
    server: ServerTimes | None = None
    notes: list[str] = field(default_factory=list)  # keys of NOTES

    @classmethod
    def of(cls, load: Load, traces: Sequence[Trace], rate: float | None, batch: int, remote: bool) -> Step:
        samples = np.array(sorted(one for trace in traces for one in trace.samples)).reshape(-1, len(Sample._fields))
        due, taken, sent, done, answered = samples.T
        latency, seconds = (done - due)[answered > 0], float(done.max(initial=load.seconds))
        requests = len(samples) if load.arrivals is None else len(load.arrivals)
        step = cls(
            concurrency=load.senders if rate is None else None,
            rate=rate,
            seconds=seconds,
            requests=requests,
            answered=len(latency),
            refused=sum(trace.refused for trace in traces),
            errors=dict(sum((trace.errors for trace in traces), Counter[str]())),
            error_examples={name: text for trace in traces for name, text in trace.examples.items()},
            unsent=requests - len(samples),
            requests_per_second=len(latency) / seconds,
            templates_per_second=len(latency) * batch / seconds,
            latency_ms=_spread(1e3 * latency) if len(latency) else None,
            cpu_cores=max(trace.cpu_seconds for trace in traces) / seconds,
            fingerprints=sorted({str(one) for trace in traces for one in trace.fingerprints}),
        )
        holds = {
            "generator_cpu": remote and step.cpu_cores >= _WHOLE_CORE,
            "few_samples": 0 < step.answered < 100,
            "fingerprints": len(step.fingerprints) > 1,
        }
        if rate is not None and step.latency_ms:
            noticeable = max(_LATE_MS, _LATE_SHARE * step.latency_ms["p99"]) / 1e3
            holds["generator_late"] = _percentile(sent - np.maximum(due, taken), 99) > noticeable
            holds["senders_busy"] = remote and _percentile(taken - due, 99) > noticeable
            holds["backlog"] = step.unsent > 0 or _slope(due[answered > 0], latency) > _BACKLOG_SLOPE
        step.notes = [note for note in NOTES if holds.get(note)]
        return step

    def add_server_times(self, server: ServerTimes | None, batch: int) -> None:
        self.server = server
        if not self.latency_ms:
            return
        if not server:
            self.notes.append("no_server_times")
            return
        if server.templates > self.requests * batch + _PROBED_TEMPLATES * (self.seconds + 1):
            self.notes.append("other_clients")
        mean = self.latency_ms["mean"]
        if mean - server.queue_ms - server.compute_ms > max(_UNACCOUNTED_MS, _UNACCOUNTED_SHARE * mean):
            self.notes.append("unaccounted")

    @property
    def label(self) -> str:
        if self.rate is None:
            return f"{self.concurrency} at once"
        return f"{self.rate:,.0f}/s" if self.rate >= 100 else f"{self.rate:.3g}/s"

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    def is_within(self, p99_ms: float) -> bool:
        """Whether every request was answered, soon enough, at a pace that could go on."""
        is_steady = self.answered == self.requests and "backlog" not in self.notes
        return is_steady and self.latency_ms is not None and self.latency_ms["p99"] <= p99_ms


def _percentile(values: NDArray[Any], percent: int) -> float:
    return float(np.percentile(values, percent, method="inverted_cdf"))


def _spread(values: NDArray[Any]) -> dict[str, float]:
    percentiles = {f"p{percent}": _percentile(values, percent) for percent in PERCENTILES}
    return {**percentiles, "mean": float(values.mean()), "max": float(values.max())}


def _slope(times: NDArray[Any], values: NDArray[Any]) -> float:
    """From the quickest tenth of each half: a stall leaves some requests quick, and a backlog none."""
    half = len(times) // 2
    if half < 2:
        return 0
    rise, span = (_percentile(one[half:], 10) - _percentile(one[:half], 10) for one in (values, times))
    return rise / span
