"""A Triton server as a child of this process."""

from __future__ import annotations

import math
import re
import secrets
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from subprocess import Popen

from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import PathLike
from conan_engine.protocol import MODEL_NAME
from conan_engine.serving.model import HANG_SECONDS, HANG_VARIABLE
from conan_export.serving.endpoints import Endpoints
from conan_export.serving.health import Access
from conan_export.serving.install import find_server
from conan_export.serving.process import Launch, Run, removing
from conan_export.serving.security import Security

__all__ = ["Endpoints", "Server", "Timeouts", "run_server"]


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    start: float = 600  # for the models to load, which may compile kernels
    hang: float = HANG_SECONDS  # for a model to finish a batch
    drain: int = 5  # for requests, and also idle HTTP connections, when the server stops
    connection: int | None = None  # after which a gRPC client is asked to connect anew, so that load spreads

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if seconds is not None and not 1 <= seconds <= 86_400:
                raise InputError(f"the {name} timeout must be 1 to 86,400 seconds, not {seconds}")


class Server:
    """A server, which keeps its ports through restarts. `run_server` makes one. A closed port's URL is None."""

    run: Run

    def __init__(
        self, launch: Launch, endpoints: Endpoints, access: Access, timeouts: Timeouts, paths: tuple[str, str]
    ) -> None:
        host = "127.0.0.1" if endpoints.address.is_unspecified else endpoints.host
        self.grpc_url = f"{host}:{endpoints.grpc}"
        self.http_url = f"http://{host}:{endpoints.http}" if endpoints.http else None
        self.metrics_url = f"http://{host}:{endpoints.metrics}/metrics" if endpoints.metrics else None
        self.model = MODEL_NAME
        self.fingerprint: int | None = None  # known once the model has answered
        self.timeouts = timeouts
        self.restarts = 0
        self.failure: Future[str] = Future()  # why its supervisor gave up
        self.log: deque[str] = deque(maxlen=1000)
        self.loads: SimpleQueue[bool] = SimpleQueue()  # whether each load of `model` succeeded
        self._launch, self._access, self._paths = launch, access, paths

    @property
    def process(self) -> Popen[str]:
        """The guard, whose child is Triton."""
        return self.run.guard

    @property
    def access(self) -> Access:
        return replace(self._access, url=self.grpc_url, model=self.model)

    def start(self, cancel: threading.Event) -> None:
        """Returns once Triton listens. Setting `cancel` ends the wait."""
        self.run = Run(self._launch, self._note)
        try:
            if complaint := self.run.await_start(self.timeouts.start, cancel):
                raise UnavailableError(f"the Triton server didn't start: {complaint.replace(*self._paths)}")
        except BaseException:
            self.run.stop(drain=False)
            raise

    def _note(self, line: str) -> None:
        self.log.append(line)
        if found := re.search(rf"(successfully loaded|failed to load) '{re.escape(self.model)}'\"?$", line):
            self.loads.put(found[1] == "successfully loaded")


@contextmanager
def run_server(
    repository: PathLike,
    endpoints: Endpoints | None = None,
    *,
    security: Security | None = None,
    shared_memory: bool = False,
    timeouts: Timeouts | None = None,
    poll: bool = False,
    scratch: PathLike | None = None,
    cancel: threading.Event | None = None,
) -> Iterator[Server]:
    """Runs every model of a repository, whatever it computes, until the block ends or this process dies.

    `shared_memory` lets clients register regions, and `poll` has Triton load what changes in the repository. The folder
    `scratch` is removed with the server.
    """
    security, timeouts = security or Security(), timeouts or Timeouts()
    endpoints = security.allowed(endpoints or Endpoints(), shared_memory).claim()
    installation, repository = find_server(), Path(repository).absolute()
    if odd := [one.parent.name for one in repository.glob("*/config.pbtxt") if not _is_plain(one.parent.name)]:
        raise InputError(f"a model's name may hold only letters, digits, '.', '_' and '-', unlike {odd[0]!r}")
    prefix = f"conan-{secrets.token_hex(6)}-"
    # Older servers put paths into a shell command without quoting them, so Triton is given only links of plain name.
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=None if _is_plain(tempfile.gettempdir()) else "/tmp") as links,
        removing([links, *([scratch] if scratch else [])]),
    ):
        protection, access = security.prepare(Path(links), shared_memory)
        command = [
            str(installation.program),
            *(["--model-control-mode=poll", "--repository-poll-secs=1"] if poll else ["--model-control-mode=none"]),
            "--disable-auto-complete-config",
            f"--exit-timeout-secs={math.ceil(timeouts.drain)}",
            f"--backend-config=python,shm-region-prefix-name={prefix}",
            *_listening(endpoints),
            *([f"--grpc-max-connection-age={timeouts.connection * 1000}"] if timeouts.connection else []),
            *protection,
            *installation.arguments(shared_memory),
        ]
        for option, target in {"model-repository": repository, **installation.folders}.items():
            Path(links, option).symlink_to(target)
            command.append(f"--{option}={links}/{option}")
        environment = {**installation.environment, HANG_VARIABLE: str(timeouts.hang)}
        last = "Metrics Service" if endpoints.metrics else "HTTPService" if endpoints.http else "GRPCInferenceService"
        launch = Launch(command, environment, prefix, timeouts.drain + 5, last, security.token)
        server = Server(launch, endpoints, access, timeouts, (f"{links}/model-repository", str(repository)))
        server.start(cancel or threading.Event())
        try:
            yield server
        finally:
            server.run.stop(drain=True)


def _is_plain(text: str) -> bool:
    return bool(re.fullmatch(r"[\w./-]+", text))


def _listening(endpoints: Endpoints) -> Iterator[str]:
    for name, port in {"http": endpoints.http, "grpc": endpoints.grpc, "metrics": endpoints.metrics}.items():
        yield f"--{name}-address={endpoints.host}"
        yield f"--{name}-port={port}" if port else f"--allow-{name}=false"
