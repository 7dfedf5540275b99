"""Keeps a server working: restarts Triton when it or a model has died, hangs or answers wrongly."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from conan_engine.errors import ConanError, DeadlineError, OverloadedError
from conan_export.serving.server import Server

_CRASH_POLL_SECONDS = 0.5
_CHECK_PAUSE_SECONDS = 2
_CHECK_TIMEOUT_SECONDS = 2  # for each request of a health check
_MAX_FAILED_CHECKS = 3
_RESTART_DELAYS = (0, 1, 2, 4, 8)
"""Seconds before each restart. A passed check starts the list again. At its end, the server is tried in private."""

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
        self._has_blamed_clients = False  # since the last passed check

    def run(self, stopping: threading.Event) -> None:
        """Restarts the server after each fault, until `stopping` is set or it fails even without clients."""
        reason = "the supervisor failed"
        try:
            while fault := _await_fault(self._server, stopping, self._reset_backoff):
                if last_fault := self._restart(fault, stopping):
                    reason = f"{len(_RESTART_DELAYS)} restarts didn't restore the server: {last_fault}"
                    return
        finally:
            if not stopping.is_set():
                self._server.give_up(reason)

    def _reset_backoff(self) -> None:
        self._delays, self._has_blamed_clients = iter(_RESTART_DELAYS), False

    def _restart(self, fault: str, stopping: threading.Event) -> str | None:
        """Restarts Triton, with growing delays. Returns the last fault if it is the server's own, and persists."""
        self._server.stop(drain=False)
        while not stopping.is_set():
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
            if (own_fault := self._find_own_fault(stopping)) or stopping.is_set():
                return own_fault
            if not self._has_blamed_clients:
                _logger.warning("Triton works on a private port, so clients cause its faults: restarts will go on")
            self._delays, self._has_blamed_clients = iter(_RESTART_DELAYS), True
        return None

    def _find_own_fault(self, stopping: threading.Event) -> str | None:
        """Runs the server without clients until it passes a check. Returns its fault if one comes first."""
        passed = threading.Event()
        try:
            with self._server.on_private_port(stopping) as private:
                return _await_fault(private, stopping, passed.set, until=passed.is_set)
        except (ConanError, OSError) as error:
            return str(error)


def _await_fault(
    server: Server, stopping: threading.Event, on_pass: Callable[[], None], until: Callable[[], bool] = lambda: False
) -> str | None:
    """Returns the next fault, or None if `stopping` is set or `until` holds first. A passed check calls `on_pass`."""
    faults: list[str | None] = []
    # A health check can take seconds, in which a crash must not go unseen, so the checks have their own thread.
    with in_background(lambda done: faults.append(_await_failed_checks(server, done, on_pass)), join=False):
        while not (stopping.wait(_CRASH_POLL_SECONDS) or until()):
            if fault := server.process.find_crash() or next(iter(faults), None):
                return fault
    return None


def _await_failed_checks(server: Server, done: threading.Event, on_pass: Callable[[], None]) -> str | None:
    """Checks the server until it has hung or failed too often, and returns how. Returns None once `done` is set."""
    health = server.health_check(_CHECK_TIMEOUT_SECONDS)
    stalled_seconds, failures = 0.0, 0
    while not done.wait(_CHECK_PAUSE_SECONDS):
        started = time.monotonic()
        try:
            health.check()
        except ConanError as error:
            limit = server.process.exhausted_descriptor_limit()
            if isinstance(error, DeadlineError | OverloadedError) and not limit:
                # No more than a check can take, since this process may have been suspended with the server.
                stalled_seconds += _CHECK_PAUSE_SECONDS + min(time.monotonic() - started, _CHECK_TIMEOUT_SECONDS)
                if stalled_seconds > server.timeouts.hang:
                    return f"the model has finished no batch for {stalled_seconds:.0f} s"
            elif (failures := failures + 1) == _MAX_FAILED_CHECKS:
                return (
                    f"it accepts no connections, as all its {limit:,} descriptors are in use" if limit else str(error)
                )
        else:
            stalled_seconds, failures = 0.0, 0
            on_pass()
    return None
