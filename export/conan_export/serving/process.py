"""One run of the Triton program, under its guard."""

from __future__ import annotations

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from conan_engine.files import PathLike
from conan_export.serving import guard

_NO_PYTHON = r"((?:error while loading shared libraries|Fatal Python error): .*)"  # after which Triton waits forever
_COMPLAINTS = (
    _NO_PYTHON,
    r"failed to load '.*?' version \d+: (?:[A-Za-z ]+: )?(?:TritonModelException: )?(.*)",
    r'^E\d{4} .*?\] "?(.*)',
)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    command: Sequence[str] = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    prefix: str  # of its files in /dev/shm
    grace: float  # seconds from SIGTERM to SIGKILL
    last_service: str  # Triton starts gRPC, HTTP and metrics in that order, and all after the models
    token: str | None = field(default=None, repr=False)


class Run:
    """`on_line` gets each line of the log, from a thread."""

    def __init__(self, launch: Launch, on_line: Callable[[str], None]) -> None:
        self.pid: int | None = None  # Triton's own
        self._launch, self._on_line = launch, on_line
        self._startup: deque[str] = deque(maxlen=1000)
        self._listening = False
        self._settled = threading.Event()
        self.guard = _start_guard(launch.grace, launch.prefix, [], launch.command, launch.environment)
        self._reader = threading.Thread(target=self._read_log, name="triton log", daemon=True)
        self._reader.start()

    def await_start(self, timeout: float, cancel: threading.Event) -> str | None:
        """None once the server listens, or else why it doesn't."""
        # The log, not the health endpoint: on a port that was taken meanwhile, another server would answer.
        deadline = time.monotonic() + timeout
        while not self._settled.wait(0.1):
            if cancel.is_set() or time.monotonic() > deadline:
                return "it was stopped" if cancel.is_set() else f"its models were still loading after {timeout:g} s"
        return None if self._listening else self._complaint()

    def stop(self, *, drain: bool) -> None:
        """The guard completes the cleaning even if this is interrupted."""
        _dismiss(self.guard, "." if drain and self._listening else "!")
        if self.guard.returncode < 0 and self.pid:  # the guard was killed, so its work is left
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.pid = None
            guard.remove(self._launch.prefix, [])
        self._reader.join(5)

    def dead_children(self) -> set[int]:
        """The model processes that have ended without Triton taking notice."""
        found = set()
        for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208  # as text, which is cheaper
            with suppress(OSError, ValueError):
                status = _status(pid)
                # With threads left it is still ending, which takes seconds on a GPU, and Triton can't yet reap it.
                if status[0] == "Z" and int(status[1]) == self.pid and int(status[17]) <= 1:
                    found.add(int(pid))
        return found

    def _read_log(self) -> None:
        assert self.guard.stdout is not None
        token = self._launch.token
        is_exposed = bool(token)
        with self.guard.stdout as lines:
            for line in map(str.rstrip, lines):
                if self.pid is None and line.startswith(guard.STARTED):
                    self.pid = int(line.removeprefix(guard.STARTED))
                    continue
                if token and is_exposed and re.match(r"[IWE]\d{4} ", line):  # it has read its arguments by now
                    is_exposed = False
                    self._hide(token)
                is_last = f"Started {self._launch.last_service}" in line
                self._note(line.replace(token, "[token]") if token else line, is_last)
        self._settled.set()

    def _note(self, line: str, is_last: bool) -> None:
        is_news = self._listening and not re.match(r"I\d{4} |Signal \(15\)", line)
        _logger.log(logging.WARNING if is_news else logging.DEBUG, "%s", line)
        self._on_line(line)
        if not self._listening:
            self._startup.append(line)
            self._listening = is_last
            if is_last or re.search(_NO_PYTHON, line):
                self._settled.set()

    def _hide(self, token: str) -> None:
        """Triton takes a token only as an argument. A process list reads arguments from the process's memory."""
        try:
            start, stop = map(int, _status(self.pid)[45:47])
            with Path(f"/proc/{self.pid}/mem").open("r+b", buffering=0) as memory:
                arguments = os.pread(memory.fileno(), stop - start, start)
                place = arguments.index(f":token={token}\0".encode()) + len(":token=")
                os.pwrite(memory.fileno(), b"*" * len(token), start + place)
        except (OSError, ValueError):
            _logger.warning("the token can't be removed from Triton's arguments, so this machine's users can read it")

    def _complaint(self) -> str:
        """The most telling line of the log, without its traceback."""
        lines = list(self._startup)
        for pattern in _COMPLAINTS:
            if found := next(filter(None, (re.search(pattern, line) for line in lines)), None):
                return found[1].partition("\\n")[0].rstrip('"')
        return lines[-1] if lines else f"it ended with code {self.guard.wait()}"


@contextmanager
def removing(folders: Sequence[PathLike]) -> Iterator[None]:
    """Removes the folders when the block ends, or when this process dies."""
    with _start_guard(0, "", [os.fspath(folder) for folder in folders], [], os.environ) as process:
        try:
            yield
        finally:
            _dismiss(process, ".")


def _start_guard(
    grace: float, prefix: str, folders: list[str], command: Sequence[str], environment: Mapping[str, str]
) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", guard.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        errors="replace",
        start_new_session=True,  # Ctrl-C reaches this process alone, which stops the server in good order
    )
    print(json.dumps([grace, prefix, folders, command]), file=process.stdin, flush=True)
    return process


def _dismiss(process: subprocess.Popen[str], word: str) -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError, ValueError), process.stdin as pipe:
        pipe.write(word)  # closing alone won't do if this process has forked
    try:
        process.wait()
    finally:  # one Ctrl-C just now mustn't let this process end before the guard does
        process.wait()


def _status(pid: object) -> list[str]:
    """The fields of /proc/PID/stat from the third on."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
