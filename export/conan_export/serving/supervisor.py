"""Keeps a server working: restarts Triton when it or a model has died, hangs or answers wrongly."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from conan_engine.client.health import HealthCheck
from conan_engine.errors import ConanError, DeadlineError, OverloadedError
from conan_export.serving.server import Server

_CRASH_POLL_SECONDS = 0.5
_CHECK_SECONDS = 2
"""The pause between health checks, and the time that each of their requests may take."""
_MAX_FAILED_CHECKS = 3
_RESTART_DELAYS = (0, 1, 2, 4, 8)
"""Seconds before each restart. A passed check starts the list again, and at its end the supervisor gives up."""

_logger = logging.getLogger(__name__)


@contextmanager
def in_background(work: Callable[[threading.Event], None], *, join: bool = True) -> Iterator[None]:
    """Runs `work` on a thread, with an event that is set when the block ends. With `join`, it then waits for `work`."""
    stopping = threading.Event()
    thread = threading.Thread(target=work, args=[stopping], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        if join:
            thread.join()


class Supervisor:
    """Watches one server. Its `run` is meant for `in_background`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._delays = iter(_RESTART_DELAYS)

    def run(self, stopping: threading.Event) -> None:
        """Restarts the server after each fault, until `stopping` is set or restarts no longer help."""
        reason = "the supervisor failed"
        try:
            while fault := self._await_fault(stopping):
                if last_fault := self._restart(fault, stopping):
                    reason = f"{len(_RESTART_DELAYS)} restarts didn't restore the server: {last_fault}"
                    return
        finally:
            if not stopping.is_set():
                self._server.give_up(reason)

    def _await_fault(self, stopping: threading.Event) -> str | None:
        """Returns the next fault, or None if the supervisor is stopped first."""
        faults: list[str | None] = []
        # A health check can take seconds, in which a crash must not go unseen, so the checks have their own thread.
        with in_background(lambda done: faults.append(self._await_failed_checks(done)), join=False):
            while not stopping.wait(_CRASH_POLL_SECONDS):
                if fault := self._server.find_crash() or next(iter(faults), None):
                    return fault
        return None

    def _await_failed_checks(self, done: threading.Event) -> str | None:
        """Checks the server until it has hung or failed too often, and returns how. Returns None once `done` is set."""
        health = HealthCheck(self._server.client_arguments(), _CHECK_SECONDS)
        stalled_seconds, failures = 0.0, 0
        while not done.wait(_CHECK_SECONDS):
            started = time.monotonic()
            try:
                health.check()
            except (DeadlineError, OverloadedError):
                # No more than a check can take, since this process may have been suspended with the server.
                stalled_seconds += _CHECK_SECONDS + min(time.monotonic() - started, _CHECK_SECONDS)
                if stalled_seconds > self._server.timeouts.hang:
                    return f"the model has finished no batch for {stalled_seconds:.0f} s"
            except ConanError as error:
                failures += 1
                if failures == _MAX_FAILED_CHECKS:
                    return str(error)
            else:
                stalled_seconds, failures = 0.0, 0
                self._delays = iter(_RESTART_DELAYS)
        return None

    def _restart(self, fault: str, stopping: threading.Event) -> str | None:
        """Restarts Triton, with growing delays. Returns the last fault if every attempt failed."""
        self._server.stop(drain=False)
        for delay in self._delays:
            if stopping.wait(delay):
                return None
            _logger.warning("restarting Triton: %s", fault)
            try:
                self._server.restart(stopping)
            except (ConanError, OSError) as error:
                fault = str(error)
            else:
                _logger.info("Triton is back")
                return None
        return fault
