"""Retries of a failed request, with exponential backoff and jitter."""

import random
from dataclasses import dataclass

from conan_engine.errors import DeadlineError, ServerError, UnknownModelError

DEFAULT_SECONDS = 30
"""Twice what a supervised server may take to come back."""
FIRST_CONTACT_SECONDS = 1
"""Until some server has answered, the likely cause of a failure is a wrong address."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_jitter = random.SystemRandom()  # processes that were seeded alike mustn't all come back at once


@dataclass(frozen=True)
class RetryPolicy:
    """A client's time limits, in seconds."""

    timeout: float  # for each try
    retry_for: float | None  # from a request's first failure


class RetryState:
    """Tracks the failures of one request. A round tries each server once, and the pauses between rounds double."""

    def __init__(self, policy: RetryPolicy, had_contact: bool, now: float) -> None:
        default = min(DEFAULT_SECONDS if had_contact else FIRST_CONTACT_SECONDS, policy.timeout)
        self._end = now + (default if policy.retry_for is None else policy.retry_for)
        self._had_contact, self._pause = had_contact, _FIRST_PAUSE
        self._excluded: set[object] = set()
        self.tried: set[object] = set()

    def record_failure(self, server: object, error: ServerError) -> None:
        self.tried.add(server)
        # A server that timed out may still be computing. An unknown model on first contact is probably a wrong name.
        if isinstance(error, DeadlineError) or (isinstance(error, UnknownModelError) and not self._had_contact):
            self._excluded.add(server)

    def next_round(self, now: float) -> float | None:
        """Starts another round, and returns the seconds to wait before it. Returns None to give up."""
        if now >= self._end or self.tried == self._excluded:
            return None
        pause, self._pause = self._pause * _jitter.uniform(0.5, 1), min(2 * self._pause, _LONGEST_PAUSE)
        self.tried = set(self._excluded)
        return min(pause, self._end - now)
