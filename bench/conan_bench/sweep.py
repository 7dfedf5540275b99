"""Runs steps at fixed concurrencies and arrival rates, and searches for the highest rate within a latency limit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from conan_bench.counters import ServerTimes
from conan_bench.load import Load
from conan_bench.report import BenchmarkReport
from conan_bench.step import Step
from conan_bench.targets import Target
from conan_engine.errors import InputError, Setting

_MAX_SENDERS = 4096
_MAX_REQUESTS = 5_000_000
_SEARCH_STEPS = 10
_SEARCH_RESOLUTION = 1.05
_SEARCH_MIN_REQUESTS = 10
_SEARCH_START = 0.8  # as a share of the best throughput so far


@dataclass(frozen=True)
class Sweep:
    """A step for each concurrency, a step for each rate, and then a search if there is a `p99` limit."""

    concurrency: Sequence[int]
    rate: Sequence[float]  # requests a second
    p99: float | None  # milliseconds
    arrivals: str  # "poisson" or "even"
    senders: int  # at a fixed rate
    duration: float  # seconds, as is `warmup`
    warmup: float

    def __post_init__(self) -> None:
        if not 0 < self.duration <= 3600:
            raise InputError("a step must last more than 0 and at most 3600 seconds", Setting("duration"))
        if not 0 <= self.warmup <= self.duration + 60:
            raise InputError("the warm-up must last from 0 to a minute longer than a step", Setting("warmup"))
        if self.p99 is not None and not 0 < self.p99 < math.inf:
            raise InputError("the latency limit must be a positive number of milliseconds", Setting("p99"))
        for name, counts in {"concurrency": self.concurrency, "senders": [self.senders]}.items():
            if not all(1 <= count <= _MAX_SENDERS for count in counts):
                raise InputError(f"from 1 to {_MAX_SENDERS} requests can be in flight", Setting(name))
        for rate in self.rate:
            if not 1 <= rate * self.duration <= _MAX_REQUESTS or rate * self.warmup > _MAX_REQUESTS:
                raise InputError(f"a step at {rate:g}/s must come to 1 to {_MAX_REQUESTS:,} requests", Setting("rate"))

    def run(self, target: Target, progress: Callable[[Step], None]) -> BenchmarkReport:
        """Measures every step, and passes each to `progress` as it ends."""
        steps: list[Step] = []

        def add_step(senders: int, rate: float | None = None) -> Step:
            steps.append(self._measure(target, senders, rate))
            progress(steps[-1])
            return steps[-1]

        for concurrency in self.concurrency:
            add_step(concurrency)
        for rate in self.rate:
            add_step(self.senders, rate)
        if p99 := self.p99:
            first = _SEARCH_START * max(step.requests_per_second for step in steps)
            lowest = _SEARCH_MIN_REQUESTS / self.duration
            highest = _MAX_REQUESTS / self.duration / _SEARCH_RESOLUTION
            search(lambda rate: add_step(self.senders, rate).is_within(p99), first, lowest, highest)
        settings = {name: getattr(self, name) for name in ("arrivals", "senders", "duration", "warmup")}
        settings["processes"] = len(target.workers) + 1
        return BenchmarkReport(target.description, asdict(target.workload), settings, steps, self.p99)

    def _measure(self, target: Target, senders: int, rate: float | None) -> Step:
        def load_for(seconds: float) -> Load:
            if rate is None:
                return Load(senders, seconds)
            return Load(senders, seconds, arrival_times(rate, seconds, self.arrivals == "even", target.workload.seed))

        load = load_for(self.duration)
        warmup = target.apply(load_for(self.warmup)) if self.warmup else []
        target.server_counts(sum(sample.answered for trace in warmup for sample in trace.samples))
        batch = target.workload.batch
        step = Step.from_traces(load, target.apply(load), rate, batch, remote=target.client is not None)
        if target.client:
            step.add_server_times(ServerTimes.of(target.server_counts(step.answered), step.answered * batch), batch)
        return step


def arrival_times(rate: float, seconds: float, even: bool, seed: int) -> list[float]:
    """Returns evenly spaced times, or else those of a Poisson process with exactly its expected number of arrivals."""
    count = round(rate * seconds)
    times = np.arange(count) / rate if even else np.sort(np.random.default_rng(seed).uniform(0, seconds, count))
    return list(times.tolist())


def search(passes: Callable[[float], bool], rate: float, lowest: float, highest: float) -> None:
    """Tries `rate`, doubles or halves it within the bounds until one has passed and one has failed, then bisects."""
    low, high = 0.0, math.inf
    for _ in range(_SEARCH_STEPS):
        rate = min(max(rate, lowest), highest)
        if not low < rate < high or high <= low * _SEARCH_RESOLUTION:
            return
        if passes(rate):
            low = rate
        else:
            high = rate
        if high == math.inf:
            rate = 2 * low
        elif low == 0:
            rate = high / 2
        else:
            rate = math.sqrt(low * high)
