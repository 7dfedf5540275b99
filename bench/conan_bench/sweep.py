"""Steps at a concurrency or at an arrival rate, and the search for the highest rate within a p99."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from conan_bench.load import Load
from conan_bench.server_times import Counters, ServerTimes
from conan_bench.step import Step
from conan_bench.targets import Target
from conan_engine.errors import InputError, ServerError

MAX_STEP_REQUESTS = 5_000_000

_TRIALS = 10
_RESOLUTION = 1.05
_FIRST_SHARE = 0.8
"""Of the best throughput so far, which the search tries first."""
_LEAST_REQUESTS = 10


def check_rate(rate: float, seconds: float) -> None:
    if not 1 <= rate * seconds <= MAX_STEP_REQUESTS:
        raise InputError(f"a rate of {rate:g} for {seconds:g} s must come to 1 to {MAX_STEP_REQUESTS:,} requests")


def arrival_times(rate: float, seconds: float, even: bool, seed: int) -> list[float]:
    """Evenly spaced, or else a Poisson process that has exactly its expected number of arrivals."""
    count = round(rate * seconds)
    times = np.arange(count) / rate if even else np.sort(np.random.default_rng(seed).uniform(0, seconds, count))
    return list(times.tolist())


@dataclass
class Sweep:
    """Each step is added to `steps`, and shown to `progress`."""

    target: Target
    seconds: float
    warmup: float
    senders: int
    even: bool = False
    seed: int = 0
    progress: Callable[[Step], None] = lambda _: None
    steps: list[Step] = field(default_factory=list)

    def at_concurrency(self, concurrency: int) -> Step:
        return self._step(lambda seconds: Load(concurrency, seconds), None)

    def at_rate(self, rate: float) -> Step:
        check_rate(rate, self.seconds)

        def load(seconds: float) -> Load:
            return Load(self.senders, seconds, arrival_times(rate, seconds, self.even, self.seed))

        return self._step(load, rate)

    def highest_rate(self, p99_ms: float) -> Step | None:
        """The fastest step at a fixed rate that was within `p99_ms`. It needs an earlier step to start from."""
        least, most = _LEAST_REQUESTS / self.seconds, MAX_STEP_REQUESTS / self.seconds / _RESOLUTION
        first = _FIRST_SHARE * max(step.requests_per_second for step in self.steps)
        search(lambda rate: self.at_rate(rate).is_within(p99_ms), first, least, most)
        passed = [step for step in self.steps if step.rate is not None and step.is_within(p99_ms)]
        return max(passed, key=lambda step: step.rate or 0, default=None)

    def _step(self, load_for: Callable[[float], Load], rate: float | None) -> Step:
        target, load = self.target, load_for(self.seconds)
        if self.warmup:
            target.apply(load_for(self.warmup))
        before, traces, after = self._counters(), target.apply(load), self._counters()
        batch = len(target.requests[0].lengths)
        step = Step.of(load, traces, rate, batch, remote=target.client is not None)
        if target.client:
            step.add_server_times(ServerTimes.between(before, after) if before and after else None, batch)
        self.steps.append(step)
        self.progress(step)
        return step

    def _counters(self) -> Counters | None:
        try:
            return Counters.read(self.target.client.statistics()) if self.target.client else None
        except ServerError:
            return None


def search(passes: Callable[[float], bool], first: float, least: float, most: float) -> None:
    """Tries rates in `least`..`most`: it doubles or halves until one has passed and one has failed, then bisects."""
    low, high, rate = 0.0, math.inf, first
    for _ in range(_TRIALS):
        rate = min(max(rate, least), most)
        if not low < rate < high or high <= low * _RESOLUTION:
            return
        low, high = (rate, high) if passes(rate) else (low, rate)
        rate = 2 * low if high == math.inf else math.sqrt(low * high) or high / 2
