"""Runs steps at fixed concurrencies and arrival rates, and searches for the highest rate within a latency limit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from conan_bench.counters import ServerTimes
from conan_bench.load import Load
from conan_bench.report import BenchmarkReport
from conan_bench.search import Search
from conan_bench.sizing import Sizing
from conan_bench.step import Step
from conan_bench.targets import Target
from conan_engine.errors import InputError, Setting

_MAX_SENDERS = 4096
_MAX_REQUESTS = 5_000_000
_MAX_REPEATS = 100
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
    repeats: int = 5  # the steps that confirm the search's winner
    sizing: Sizing | None = None

    def __post_init__(self) -> None:
        if not 0 < self.duration <= 3600:
            raise InputError("a step must last more than 0 and at most 3600 seconds", Setting("duration"))
        if not 0 <= self.warmup <= self.duration + 60:
            raise InputError("the warm-up must last from 0 to a minute longer than a step", Setting("warmup"))
        if self.p99 is not None and not 0 < self.p99 < math.inf:
            raise InputError("the latency limit must be a positive number of milliseconds", Setting("p99"))
        if self.sizing and self.p99 is None:
            raise InputError("a target rate needs a latency limit", Setting("p99"))
        if not 1 <= self.repeats <= _MAX_REPEATS:
            raise InputError(f"from 1 to {_MAX_REPEATS} steps can confirm a rate", Setting("repeats"))
        for name, counts in {"concurrency": self.concurrency, "senders": [self.senders]}.items():
            if not all(1 <= count <= _MAX_SENDERS for count in counts):
                raise InputError(f"from 1 to {_MAX_SENDERS} requests can be in flight", Setting(name))
        for rate in self.rate:
            if not 1 <= rate * self.duration <= _MAX_REQUESTS or rate * self.warmup > _MAX_REQUESTS:
                raise InputError(f"a step at {rate:g}/s must come to 1 to {_MAX_REQUESTS:,} requests", Setting("rate"))

    def run(self, target: Target, progress: Callable[[Step], None]) -> BenchmarkReport:
        """Measures every step, and passes each to `progress` as it ends."""
        numbers = count()

        def measure(senders: int, rate: float | None = None) -> Step:
            step = self._measure(target, senders, rate, next(numbers))
            progress(step)
            return step

        steps = [*map(measure, self.concurrency), *(measure(self.senders, rate) for rate in self.rate)]
        search = sizing = None
        if self.p99:
            search = Search(lambda rate: measure(self.senders, rate), self.p99, self.repeats)
            first = _SEARCH_START * max(step.requests_per_second for step in steps)
            search.run(first, _SEARCH_MIN_REQUESTS / self.duration, _MAX_REQUESTS / max(self.duration, self.warmup))
            sizing = self.sizing.assess(search.rate, target.servers) if self.sizing else None
        settings = {name: getattr(self, name) for name in ("arrivals", "senders", "duration", "warmup", "repeats")}
        settings["processes"] = len(target.workers) + 1
        return BenchmarkReport(target.describe(), target.workload.describe(), settings, steps, search, sizing)

    def _measure(self, target: Target, senders: int, rate: float | None, number: int) -> Step:
        seed = target.workload.seed, number  # repeats of one schedule would understate the spread

        def load_for(seconds: float) -> Load:
            if rate is None:
                return Load(senders, seconds)
            return Load(senders, seconds, arrival_times(rate, seconds, self.arrivals == "even", seed))

        load = load_for(self.duration)
        warmup = target.apply(load_for(self.warmup)) if self.warmup else []
        target.server_counts(sum(sample.answered for trace in warmup for sample in trace.samples))
        batch = target.workload.batch
        step = Step.from_traces(load, target.apply(load), rate, batch, remote=target.client is not None)
        if target.client:
            step.add_server_times(ServerTimes.of(target.server_counts(step.answered), step.answered * batch), batch)
        return step


def arrival_times(rate: float, seconds: float, even: bool, seed: int | Sequence[int]) -> list[float]:
    """Returns evenly spaced times, or else those of a Poisson process with exactly its expected number of arrivals."""
    total = round(rate * seconds)
    times = np.arange(total) / rate if even else np.sort(np.random.default_rng(seed).uniform(0, seconds, total))
    return list(times.tolist())
