"""A Triton server as a child of this process."""

from __future__ import annotations

import errno
import ipaddress
import json
import logging
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import PathLike
from conan_engine.serving import guard
from conan_engine.serving.install import Installation, find_server, server_on_path
from conan_engine.wire import MODEL_NAME

DRAIN_SECONDS = 5
"""How long a stopping server waits for its requests, and also for idle HTTP connections."""

_LISTENING = "Started Metrics Service"  # the last of the three to start, and all come after the models
_NO_PYTHON = r"((?:error while loading shared libraries|Fatal Python error): .*)"  # after which Triton waits forever
_COMPLAINTS = (
    _NO_PYTHON,
    r"failed to load '.*?' version \d+: (?:[A-Za-z ]+: )?(?:TritonModelException: )?(.*)",
    r'^E\d{4} .*?\] "?(.*)',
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
        """The same with every port chosen, after checking that the host is allowed and each port free."""
        if not self.address.is_loopback and not server_on_path():
            raise InputError(
                "the server in NVIDIA's wheel has published remote-code-execution faults, so it listens on loopback "
                f"only: to listen on {self.host}, run in NVIDIA's current tritonserver container"
            )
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

    def __init__(self, process: subprocess.Popen[str], endpoints: Endpoints) -> None:
        host = "127.0.0.1" if endpoints.address.is_unspecified else endpoints.host
        self.grpc_url = f"{host}:{endpoints.grpc}"
        self.http_url = f"http://{host}:{endpoints.http}"
        self.metrics_url = f"http://{host}:{endpoints.metrics}/metrics"
        self.model = MODEL_NAME
        self.fingerprint: int | None = None  # known once the model has answered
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
        try:
            self.process.wait()
        finally:  # one Ctrl-C just now mustn't let this process end before the server does
            self.process.wait()
        self._reader.join(DRAIN_SECONDS)

    def await_start(self, timeout: float) -> str | None:
        """None once the server listens, or else why it doesn't."""
        # The log, not the health endpoint: on a port that was taken meanwhile, another server would answer.
        if not self._settled.wait(timeout):
            return f"its models were still loading after {timeout:g} s"
        return None if self._listening else self._complaint()

    def _read_log(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in map(str.rstrip, lines):
                self.log.append(line)
                is_news = self._listening and not re.match(r"I\d{4} |Signal \(15\)", line)
                logging.getLogger(__name__).log(logging.WARNING if is_news else logging.DEBUG, "%s", line)
                if _LISTENING in line:
                    self._listening = True
                if self._listening or re.search(_NO_PYTHON, line):
                    self._settled.set()
        self._settled.set()

    def _complaint(self) -> str:
        """The most telling line of the log, without its traceback."""
        lines = list(self.log)
        for pattern in _COMPLAINTS:
            if found := next(filter(None, (re.search(pattern, line) for line in lines)), None):
                return found[1].partition("\\n")[0].rstrip('"')
        return lines[-1] if lines else f"it ended with code {self.process.wait()}"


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
    installation, repository = find_server(), Path(repository).absolute()
    endpoints = (endpoints or Endpoints()).claim()
    if odd := [one.parent.name for one in repository.glob("*/config.pbtxt") if not _is_plain(one.parent.name)]:
        raise InputError(f"a model's name may hold only letters, digits, '.', '_' and '-', unlike {odd[0]!r}")
    prefix = f"conan-{secrets.token_hex(6)}-"
    # Older servers put paths into a shell command without quoting them, so Triton is given only links of plain name.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=None if _is_plain(tempfile.gettempdir()) else "/tmp") as links:
        command = _command(installation, endpoints, prefix, shared_memory)
        for option, target in {"model-repository": repository, **installation.folders}.items():
            Path(links, option).symlink_to(target)
            command.append(f"--{option}={links}/{option}")
        settings = json.dumps([DRAIN_SECONDS + 5, prefix, [links, *([os.fspath(scratch)] if scratch else [])]])
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__, settings, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=installation.environment,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches this process alone, which stops the server in good order
        )
        server = Server(process, endpoints)
        try:
            if complaint := server.await_start(start_timeout):
                complaint = complaint.replace(f"{links}/model-repository", str(repository))
                raise UnavailableError(f"the Triton server didn't start: {complaint}")
            yield server
        finally:
            server.stop()


def _is_plain(text: str) -> bool:
    return bool(re.fullmatch(r"[\w./-]+", text))


def _command(installation: Installation, endpoints: Endpoints, prefix: str, shared_memory: bool) -> list[str]:
    closed = "model-repository,trace,logging" + ("" if shared_memory else ",shared-memory")
    # Triton closes an API only by asking for a header. No header can hold a line break, so not even a user who
    # reads the process list can send this one.
    lock = f"{closed}:closed={secrets.token_hex(8)}\n."
    ports = {"http": endpoints.http, "grpc": endpoints.grpc, "metrics": endpoints.metrics}
    return [
        str(installation.program),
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
