"""Searches for the highest arrival rate within a latency limit, on a target whose steps are noisy."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from conan_bench.step import Step

RESOLUTION = 1.05
MAX_ROUNDS = 40
"""A round tries, confirms or rechecks one rate."""
_REPEATS_PER_FAILURE = 5  # one in this many confirming steps may fail
_GENERATOR_NOTES = {"generator_cpu", "generator_late"}


@dataclass
class Search:
    """A bisection of the rate that no single step decides. `measure` runs one step at a rate."""

    measure: Callable[[float], Step]
    p99_ms: float
    repeats: int
    steps: list[Step] = field(default_factory=list)
    confirmation: list[Step] = field(default_factory=list)  # the repeats of the winning rate; none if no rate won
    converged: bool = False  # whether a rate within RESOLUTION above the winner has failed

    def run(self, first: float, lowest: float, highest: float) -> None:
        """Searches from the rate `first`, within the bounds.

        A stall can fail a step at any rate, so a rate counts as too high only if it fails twice. Luck can pass one, so
        the highest rate that passed wins only if it also passes new steps. The lowest rate that was too high is then
        tried once more, as stalls may have caused both of its failures. If that passes, the search goes on above it.
        """
        passed, too_high, unconfirmed, rechecked = {0.0}, {math.inf}, set[float](), {math.inf}
        for _ in range(MAX_ROUNDS):
            low, high = max(passed), min(too_high | unconfirmed)
            rate = min(max(float(f"{_next_rate(low, high, first):.3g}"), lowest), highest)
            if low < rate < high and high > low * RESOLUTION:
                (passed if self._passes(rate) or self._passes(rate) else too_high).add(rate)
            elif low and low != self.rate:
                if not self._confirm(low):
                    passed.remove(low)
                    unconfirmed.add(low)
            elif (ceiling := min(too_high)) not in rechecked:
                rechecked.add(ceiling)
                if self._passes(ceiling):
                    too_high.remove(ceiling)
                    passed.add(ceiling)
                    unconfirmed.clear()  # they are all below it
            else:
                self.converged = high <= low * RESOLUTION
                return

    @property
    def rate(self) -> float | None:
        """The winning rate, in requests a second."""
        return self.confirmation[0].rate if self.confirmation else None

    @property
    def winner(self) -> Step | None:
        """The step of median p99 latency among those that confirmed the winning rate."""
        steps = sorted((step for step in self.confirmation if step.is_within(self.p99_ms)), key=lambda one: one.p99_ms)
        return steps[len(steps) // 2] if steps else None

    @property
    def is_generator_limited(self) -> bool:
        """Whether the load generator was short of CPU in most failed steps at the rate just above the winner."""
        above = [step for step in self._failures() if (step.rate or 0) > (self.rate or 0)]
        nearest = min((step.rate or 0 for step in above), default=None)
        limited = [bool(_GENERATOR_NOTES.intersection(step.notes)) for step in above if step.rate == nearest]
        return 2 * sum(limited) > len(limited)

    def spread(self) -> dict[str, Any] | None:
        """Returns how much the winner's repeats differed, and the range of rates in which steps went both ways."""
        if not self.confirmation:
            return None
        latencies = [step.p99_ms for step in self.confirmation if step.latency_ms]
        return {
            "repeats": len(self.confirmation),
            "passed": sum(step.is_within(self.p99_ms) for step in self.confirmation),
            "p99_ms": {"min": min(latencies), "median": median(latencies), "max": max(latencies)},
            "lowest_failed_rate": min((step.rate or 0 for step in self._failures()), default=None),
            "highest_passed_rate": max(step.rate or 0 for step in self.steps if step.is_within(self.p99_ms)),
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "p99_ms": self.p99_ms,
            "rate": self.rate,
            "step": self.winner and asdict(self.winner),
            "spread": self.spread(),
            "converged": self.converged,
            "generator_limited": self.is_generator_limited,
        }

    def _failures(self) -> list[Step]:
        return [step for step in self.steps if not step.is_within(self.p99_ms)]

    def _passes(self, rate: float) -> bool:
        self.steps.append(self.measure(rate))
        return self.steps[-1].is_within(self.p99_ms)

    def _confirm(self, rate: float) -> bool:
        """Repeats a rate, and makes it the winner unless too many steps fail. The step that chose it doesn't count."""
        failures = 0
        for _ in range(self.repeats):
            failures += not self._passes(rate)
            if failures > self.repeats // _REPEATS_PER_FAILURE:
                return False
        self.confirmation = self.steps[-self.repeats :]
        return True


def _next_rate(low: float, high: float, first: float) -> float:
    """Doubles or halves until one rate has passed (`low`) and one has failed (`high`), and then bisects."""
    if high == math.inf:
        return 2 * low or first
    return math.sqrt(low * high) or high / 2
