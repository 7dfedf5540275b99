"""Keeps a server working: restarts Triton when it or a model has died, hangs or answers wrongly."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from conan_engine.errors import ConanError
from conan_export.serving.health import Monitor, SilenceError
from conan_export.serving.process import Run
from conan_export.serving.server import Server

_LOOK_SECONDS = 0.5
_PROBE_SECONDS = 2
_STRIKES = 3
_PAUSES = (0, 1, 2, 4, 8)
"""Seconds before each restart. A right answer starts the list again, and at its end the supervisor gives up."""

_logger = logging.getLogger(__name__)


@contextmanager
def supervising(server: Server) -> Iterator[None]:
    supervisor = _Supervisor(server)
    keeper = threading.Thread(target=supervisor.keep, name="supervisor", daemon=True)
    keeper.start()
    try:
        yield
    finally:
        supervisor.stopping.set()
        keeper.join()


class _Supervisor:
    def __init__(self, server: Server) -> None:
        self.stopping = threading.Event()
        self._server = server
        self._pauses = iter(_PAUSES)

    def keep(self) -> None:
        server, fault = self._server, "the supervisor failed"
        try:
            while found := self._await_fault(server.run):
                if last := self._restart(found):
                    fault = f"{len(_PAUSES)} restarts didn't restore the server: {last}"
                    return
        finally:
            if not self.stopping.is_set():
                server.failure.set_result(fault)

    def _await_fault(self, run: Run) -> str | None:
        """None if the supervisor is stopped first."""
        faults: list[str] = []
        over = threading.Event()
        # A probe may wait for seconds, in which a death must not go unseen.
        prober = threading.Thread(target=self._probe, args=[faults, over], name="prober", daemon=True)
        prober.start()
        dead: dict[int, int] = {}
        try:
            while not self.stopping.wait(_LOOK_SECONDS):
                if (code := run.guard.poll()) is not None:
                    return f"Triton ended with code {code}"
                # Several looks, as the process of a version that was unloaded is dead for a moment too.
                dead = {pid: dead.get(pid, 0) + 1 for pid in run.dead_children()}
                if max(dead.values(), default=0) > _STRIKES:
                    return "a model's process died, or ended itself as hung"
                if faults:
                    return faults[0]
            return None
        finally:
            over.set()

    def _probe(self, faults: list[str], over: threading.Event) -> None:
        monitor = Monitor(self._server.access, _PROBE_SECONDS)
        silence, strikes = 0.0, 0
        while not over.wait(_PROBE_SECONDS):
            started = time.monotonic()
            try:
                fingerprint = monitor.check()
            except SilenceError:
                # No more than a check can take, since this process may have been suspended with the server.
                silence += _PROBE_SECONDS + min(time.monotonic() - started, _PROBE_SECONDS)
                if silence > self._server.timeouts.hang:
                    return faults.append(f"the model has finished no batch for {silence:.0f} s")
            except ConanError as error:
                strikes += 1
                if strikes == _STRIKES:
                    return faults.append(str(error))
            else:
                silence, strikes, self._pauses = 0.0, 0, iter(_PAUSES)
                if fingerprint is not None:
                    self._server.fingerprint = fingerprint

    def _restart(self, fault: str) -> str | None:
        """None once Triton listens again, or else the last fault."""
        server = self._server
        server.run.stop(drain=False)
        for pause in self._pauses:
            if self.stopping.wait(pause):
                return None
            _logger.warning("restarting Triton: %s", fault)
            try:
                server.start(self.stopping)
            except (ConanError, OSError) as error:
                fault = str(error)
            else:
                server.restarts += 1
                _logger.info("Triton is back")
                return None
        return fault
