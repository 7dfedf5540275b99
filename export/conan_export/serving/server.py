"""A Triton server as a child of this process."""

import math
import re
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from conan_engine.client.health import HealthCheck
from conan_engine.errors import ConanError, InputError, UnavailableError
from conan_engine.files import PathLike
from conan_engine.protocol import MODEL_NAME
from conan_engine.serving.client_memory import SHARED_MEMORY_VARIABLE
from conan_engine.serving.model import HANG_SECONDS, HANG_VARIABLE
from conan_export.serving.endpoints import PRIVATE, Endpoints
from conan_export.serving.install import find_server
from conan_export.serving.placement import Placement
from conan_export.serving.process import TritonProcess, run_folder
from conan_export.serving.security import Security

Versions = dict[int, int | None]
"""The fingerprint of each loaded version, from the newest to the oldest. It is None where it can't be read."""

_POLL_SECONDS = 0.05
_WAKE_SECONDS = 0.2
_QUERY_SECONDS = 60


@dataclass(frozen=True)
class Timeouts:
    """A server's time limits, in seconds."""

    start: float = 600  # for the models to load, which may compile kernels
    hang: float = HANG_SECONDS  # for a model to finish a batch
    drain: int = 5  # for requests, and also idle HTTP connections, when the server stops
    connection: int | None = None  # after which a gRPC client is asked to reconnect, so that load spreads

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if seconds is not None and not 1 <= seconds <= 86_400:
                raise InputError(f"the {name} timeout must be 1 to 86,400 seconds, not {seconds}")


@dataclass(eq=False, repr=False)
class Server:
    """A Triton server that keeps its ports through restarts. `run_server` makes one. A closed port's URL is None."""

    model: str
    timeouts: Timeouts
    _endpoints: Endpoints
    _credentials: dict[str, Any]  # as arguments of `Client`
    _launch: Callable[[Endpoints], TritonProcess]
    _on_start: Callable[["Server"], None] | None
    process: TritonProcess = field(init=False)  # the latest run
    placement: Placement = field(init=False)  # `serve` sets this at each start

    def __post_init__(self) -> None:
        self.grpc_url, self.http_url, self.metrics_url = self._endpoints.urls()
        self.restarts = 0
        self.versions: Versions = {}  # `serve` keeps this up to date
        self._failure: str | None = None

    def client_arguments(self) -> dict[str, Any]:
        """Returns the arguments with which a `Client` on this machine calls the model. They include the token."""
        return {"url": self.grpc_url, "model": self.model, **self._credentials}

    def health_check(self, timeout: float = _QUERY_SECONDS, **changes: Any) -> HealthCheck:
        """Returns a health check of the model, whose clients have `client_arguments` with these changes."""
        return HealthCheck(self.client_arguments() | changes, timeout)

    def loaded_config(self, model: str) -> dict[str, Any]:
        """Returns a model's config, as Triton has completed it."""
        return dict(self._query("ModelConfig", model).get("config", {}))

    def start(self, cancel: threading.Event) -> None:
        """Starts Triton, and returns once it answers. Setting `cancel` ends the wait."""
        self.process = self._launch(self._endpoints)
        ports = set(filter(None, (self._endpoints.grpc, self._endpoints.http, self._endpoints.metrics)))
        try:
            for _ in _polls(self.timeouts.start, cancel):
                if error := self.process.startup_error():
                    raise UnavailableError(f"the Triton server didn't start: {error}")
                # Triton opens its ports once its models have loaded. Until then, another program could have taken them.
                if ports <= self.process.listening_ports():
                    break
            else:
                raise UnavailableError(f"the Triton server's models didn't load within {self.timeouts.start:g} s")
            self._query("ServerMetadata", self.model)
            if self._on_start:
                self._on_start(self)
        except BaseException:
            self.stop(drain=False)
            raise
        self.process.mark_serving()

    def restart(self, cancel: threading.Event) -> None:
        """Starts Triton again, after `stop`."""
        self.start(cancel)
        self.restarts += 1

    def stop(self, *, drain: bool) -> None:
        """Stops Triton. With `drain`, the requests that it has accepted get time to finish."""
        self.process.stop(drain=drain)

    @contextmanager
    def on_private_port(self, cancel: threading.Event) -> Iterator["Server"]:
        """Runs this stopped server where no client knows it, with the same repository, options and certificate."""
        self._endpoints.resolve_ports()  # a port that another program has taken would go unnoticed there
        private = replace(self, _endpoints=PRIVATE.resolve_ports())
        private.start(cancel)
        try:
            yield private
        finally:
            private.stop(drain=False)

    def await_parameter(self, key: str, value: str, cancel: threading.Event, models: Collection[str]) -> bool:
        """Waits for Triton to reload some models, and returns whether each now has a config with this parameter."""
        failed_before = self.process.failed_loads
        for _ in _polls(self.timeouts.start, cancel):
            with suppress(UnavailableError):
                found = (self.loaded_config(model).get("parameters", {}).get(key) for model in models)
                if all(one == {"string_value": value} for one in found):
                    return True
            # The API doesn't report a failed reload. A failure in the log ends the wait, which otherwise times out.
            if self.process.failed_loads > failed_before:
                break
        return False

    def give_up(self, reason: str) -> None:
        """Records that the server can't be restored, which ends `wait`."""
        self._failure = reason

    def wait(self) -> NoReturn:
        """Blocks while the server works or can be restarted, and then raises the reason why it can't."""
        # Any thread may get a signal, but only the main one runs its handler, and only when it wakes.
        while self._failure is None:
            time.sleep(_WAKE_SECONDS)
        raise UnavailableError(self._failure)

    def _query(self, method: str, model: str) -> dict[str, Any]:
        try:
            with self.health_check(model=model).connect() as client:
                return client.query(method)[0]
        except ConanError as error:
            raise UnavailableError(f"the Triton server doesn't answer: {error.message}") from None


@contextmanager
def run_server(
    repository: PathLike,
    endpoints: Endpoints | None = None,
    *,
    model: str = MODEL_NAME,
    security: Security | None = None,
    shared_memory: bool = False,
    timeouts: Timeouts | None = None,
    on_start: Callable[[Server], None] | None = None,
    poll: bool = False,
    cancel: threading.Event | None = None,
) -> Iterator[Server]:
    """Runs every model of a repository, unchecked and unsupervised, until the block ends or this process dies.

    `model` is the one that health checks call. `shared_memory` lets clients register regions, and `poll` has Triton
    load what changes in the repository. `on_start` is called whenever Triton has started, and can fail that start.
    """
    security, timeouts = security or Security(), timeouts or Timeouts()
    endpoints = security.restrict(endpoints or Endpoints(), shared_memory).resolve_ports()
    installation, repository = find_server(), Path(repository).absolute()
    if odd := [one.parent.name for one in repository.glob("*/config.pbtxt") if not _is_shell_safe(one.parent.name)]:
        raise InputError(f"a model's name may hold only letters, digits, '.', '_' and '-', unlike {odd[0]!r}")
    # Older servers put paths into a shell command without quoting them, so Triton is given only links of plain name.
    parent = None if _is_shell_safe(tempfile.gettempdir()) else "/tmp"
    with run_folder(parent) as links:
        protection, credentials = security.prepare(links, shared_memory)
        command = [
            str(installation.program),
            *(["--model-control-mode=poll", "--repository-poll-secs=1"] if poll else ["--model-control-mode=none"]),
            "--disable-auto-complete-config",
            f"--exit-timeout-secs={math.ceil(timeouts.drain)}",
            *([f"--grpc-max-connection-age={timeouts.connection * 1000}"] if timeouts.connection else []),
            *protection,
            *installation.arguments(shared_memory),
        ]
        for option, target in {"model-repository": repository, **installation.folders}.items():
            (links / option).symlink_to(target)
            command.append(f"--{option}={links}/{option}")
        environment = {
            **installation.environment,
            HANG_VARIABLE: str(timeouts.hang),
            SHARED_MEMORY_VARIABLE: str(int(shared_memory)),
        }

        def launch(at: Endpoints) -> TritonProcess:
            return TritonProcess([*command, *at.arguments()], environment, timeouts.drain + 5, security.token)

        server = Server(model, timeouts, endpoints, credentials, launch, on_start)
        with public_paths_in_errors(f"{links}/model-repository", repository):
            server.start(cancel or threading.Event())
        try:
            yield server
        finally:
            server.stop(drain=True)


@contextmanager
def public_paths_in_errors(private: PathLike, public: PathLike) -> Iterator[None]:
    """Makes the block's errors name the folder that the user knows, instead of the private copy that Triton ran."""
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(error.message.replace(str(private), str(public)), *error.settings) from None


def _polls(seconds: float, cancel: threading.Event) -> Iterator[None]:
    """Yields at once and then at short intervals, until the time has passed or `cancel` is set."""
    deadline = time.monotonic() + seconds
    yield
    while not cancel.wait(_POLL_SECONDS) and time.monotonic() <= deadline:
        yield


def _is_shell_safe(text: str) -> bool:
    return bool(re.fullmatch(r"[\w./-]+", text))
