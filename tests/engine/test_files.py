"""Atomic output, private files and temporary folders."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from conan_engine import InputError
from conan_engine.client.health import read_ready_file, write_ready_file
from conan_engine.files import atomic


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "vectors"
    path.touch(0o600)
    with atomic(path) as draft:
        draft.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(InputError, match="device or a pipe"), atomic(path):
        pass
    assert path.is_fifo()


def test_a_ready_file_is_private_whatever_it_replaces(tmp_path):
    (path := tmp_path / "ready").touch()
    path.chmod(0o666)
    write_ready_file(path, {"token": "a secret"})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and read_ready_file(path) == {"token": "a secret"}


WRITER = """
import os, signal, sys, time
from conan_engine.files import atomic
with atomic(sys.argv[1]) as first, atomic(sys.argv[1] + "2") as second:
    first.write_text("new"), second.write_text("new")
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM)
    os.waitpid(child, 0)
    print(first.exists(), flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_no_partial_output(tmp_path, number):
    (path := tmp_path / "out").write_text("old")
    defaults = "import signal; signal.signal(1, signal.SIG_DFL); signal.signal(2, signal.default_int_handler)"
    with subprocess.Popen([sys.executable, "-c", defaults + WRITER, path], stdout=subprocess.PIPE, text=True) as writer:
        said = writer.stdout.readline()
        writer.send_signal(number)
    assert (said, writer.returncode) == ("True\n", -number)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_the_programs_own_handling_of_signals_stays(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    with atomic(tmp_path / "out") as draft:
        draft.touch()
        during = signal.getsignal(signal.SIGTERM)
    assert signal.signal(signal.SIGTERM, before) == handler and handler in (signal.SIG_DFL, during)
