"""A Triton server as a child of this process."""

from __future__ import annotations

import errno
import ipaddress
import logging
import re
import secrets
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import PathLike
from conan_engine.serving import guard
from conan_engine.serving.install import Installation, find_server
from conan_engine.wire import MODEL_NAME

DRAIN_SECONDS = 5
"""How long a stopping server waits for its requests, and also for idle HTTP connections."""

_LISTENING = "Started Metrics Service"  # the last of the three to start, and all come after the models
_COMPLAINTS = (
    r"(error while loading shared libraries: .*)",
    r"failed to load '.*?' version \d+: (?:[A-Za-z ]+: )?(?:TritonModelException: )?(.*)",
    r'^E\d{4} .*?\] "?(.*)',
    r"(.*\S.*)",
)


@dataclass(frozen=True)
class Endpoints:
    """Where a server listens. A port of 0 means any free one."""

    host: str = "127.0.0.1"
    http: int = 0
    grpc: int = 0
    metrics: int = 0

    @property
    def address(self) -> ipaddress.IPv4Address:
        try:
            return ipaddress.IPv4Address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            raise InputError(f"the host must be an IPv4 address such as 127.0.0.1, not {self.host!r}") from None

    def claim(self) -> Endpoints:
        """The same with every port chosen, after checking that each is free."""
        ports = {"HTTP": self.http, "gRPC": self.grpc, "metrics": self.metrics}
        with ExitStack() as held:
            for name, port in sorted(ports.items(), key=lambda item: not item[1]):
                try:
                    listener = held.enter_context(socket.create_server((str(self.address), port)))
                except (OSError, OverflowError) as error:
                    taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
                    reason = "is in use" if taken else f"can't be opened ({error})"
                    raise UnavailableError(
                        f"the {name} port {self.host}:{port} {reason}: choose another with --{name.lower()}-port"
                    ) from None
                ports[name] = listener.getsockname()[1]
        return Endpoints(str(self.address), *ports.values())


class Server:
    """A running server. `run_server` makes one."""

    def __init__(self, process: subprocess.Popen[str], endpoints: Endpoints, prefix: str) -> None:
        host = "127.0.0.1" if endpoints.address.is_unspecified else endpoints.host
        self.grpc_url = f"{host}:{endpoints.grpc}"
        self.http_url = f"http://{host}:{endpoints.http}"
        self.metrics_url = f"http://{host}:{endpoints.metrics}/metrics"
        self.model = MODEL_NAME
        self.fingerprint: int | None = None  # known once the model has answered
        self.shared_memory_prefix = prefix
        self.log: deque[str] = deque(maxlen=1000)
        self.process = process  # the guard, whose child is the server
        self._listening = False
        self._settled = threading.Event()
        self._reader = threading.Thread(target=self._read_log, name="triton log", daemon=True)
        self._reader.start()

    def wait(self) -> int:
        """Blocks until the server ends, and gives its exit code."""
        return self.process.wait()

    def stop(self) -> None:
        """Lets running requests finish. The guard completes the cleaning even if this is interrupted."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError, ValueError), self.process.stdin as pipe:
            pipe.write("." if self._listening else "!")  # closing alone won't do if this process has forked
        self.process.wait()
        self._reader.join(DRAIN_SECONDS)

    def _await_start(self, timeout: float) -> None:
        # The log, not the health endpoint: on a port that was taken meanwhile, another server would answer.
        if not self._settled.wait(timeout):
            raise UnavailableError(f"the Triton server didn't start within {timeout:g} s")
        if not self._listening:
            raise UnavailableError(f"the Triton server didn't start: {self._complaint()}")

    def _read_log(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in map(str.rstrip, lines):
                self.log.append(line)
                is_news = self._listening and not re.match(r"I\d{4} |Signal \(15\)", line)
                logging.getLogger(__name__).log(logging.WARNING if is_news else logging.DEBUG, "%s", line)
                if _LISTENING in line:
                    self._listening = True
                    self._settled.set()
        self._settled.set()

    def _complaint(self) -> str:
        """The most telling line of the log, without its traceback."""
        for pattern in _COMPLAINTS:
            for line in reversed(self.log) if pattern is _COMPLAINTS[-1] else self.log:
                if found := re.search(pattern, line):
                    return found[1].partition("\\n")[0].rstrip('"')
        return f"it ended with code {self.process.wait()}"


@contextmanager
def run_server(
    repository: PathLike,
    endpoints: Endpoints | None = None,
    *,
    shared_memory: bool = False,
    start_timeout: float = 600,
    scratch: PathLike | None = None,
) -> Iterator[Server]:
    """Runs every model of a repository, whatever it computes, until the block ends or this process dies.

    `shared_memory` lets clients register regions. The folder `scratch` is removed with the server.
    """
    endpoints = (endpoints or Endpoints()).claim()
    installation = find_server()
    if installation.from_wheel and not endpoints.address.is_loopback:
        raise InputError(
            "the server in NVIDIA's wheel has published remote-code-execution faults, so it listens on loopback only: "
            f"to listen on {endpoints.host}, run in NVIDIA's current tritonserver container"
        )
    prefix = f"conan-{secrets.token_hex(6)}-"
    command = _command(installation, Path(repository).absolute(), endpoints, prefix, shared_memory)
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", guard.__file__, str(DRAIN_SECONDS + 5), prefix, str(scratch or ""), *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=installation.environment,
        errors="replace",
        start_new_session=True,  # Ctrl-C reaches this process alone, which stops the server in good order
    )
    server = Server(process, endpoints, prefix)
    try:
        server._await_start(start_timeout)
        yield server
    finally:
        server.stop()


def _command(
    installation: Installation, repository: Path, endpoints: Endpoints, prefix: str, shared_memory: bool
) -> list[str]:
    closed = "model-repository,trace,logging" + ("" if shared_memory else ",shared-memory")
    # Triton closes an API only by asking for a header. No header can hold a line break, so not even a user who
    # reads the process list can send this one.
    lock = f"{closed}:closed={secrets.token_hex(8)}\n."
    ports = {"http": endpoints.http, "grpc": endpoints.grpc, "metrics": endpoints.metrics}
    return [
        str(installation.program),
        f"--model-repository={repository}",
        "--model-control-mode=none",
        "--disable-auto-complete-config",
        f"--exit-timeout-secs={DRAIN_SECONDS}",
        f"--backend-config=python,shm-region-prefix-name={prefix}",
        f"--http-restricted-api={lock}",
        f"--grpc-restricted-protocol={lock}",
        *(f"--{name}-address={endpoints.host}" for name in ports),
        *(f"--{name}-port={port}" for name, port in ports.items()),
        *installation.arguments,
    ]
