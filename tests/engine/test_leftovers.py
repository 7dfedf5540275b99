"""The removal of a killed run's temporary files, and of nothing else."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import leftovers
from conan_engine.files import atomic, temporary_folder


def start(folder):
    """Makes a run's files. Closing the descriptor that it returns is what a kill does."""
    prefix, descriptor = leftovers.lock_new_prefix(folder)
    (prefix / "model").mkdir(parents=True)
    Path(f"{prefix}-pool").touch()
    return prefix, descriptor


def killed(folder):
    prefix, descriptor = start(folder)
    os.close(descriptor)
    return prefix


def after_sweep(folder):
    leftovers.sweep(folder)
    return {path.name for path in folder.iterdir()}


def names(*prefixes):
    return {prefix.name + ending for prefix in prefixes for ending in ("", "-pool", ".lock")}


@given(st.lists(st.none() | st.integers(0, 9), max_size=20))
def test_only_live_runs_are_left_whatever_the_order_of_starts_and_kills(steps):
    with tempfile.TemporaryDirectory() as name:
        folder, live = Path(name), []
        for step in steps:
            if step is None:
                live.append(start(folder))
                assert {path.name for path in folder.iterdir()} == names(*dict(live))
            elif live:
                os.close(live.pop(step % len(live))[1])
        for _, descriptor in live:
            os.close(descriptor)
        assert not after_sweep(folder)


def test_runs_that_start_together_keep_their_files(tmp_path):
    def run(_):
        with leftovers.locked_folder(tmp_path) as (folder, _):
            leftovers.sweep(tmp_path)
            return folder.stat().st_mode & 0o777 == 0o700 and folder.with_suffix(".lock").exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(100)))
    assert not list(tmp_path.iterdir())


def test_other_programs_files_stay(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    dead = killed(tmp_path)
    (kept / "copy").write_bytes(dead.with_suffix(".lock").read_bytes())
    (dead / "link").symlink_to(kept)
    Path(f"{dead}-link").symlink_to(kept)
    for number in range(5):
        (tmp_path / f"conan-run-{number:016}").mkdir()
    os.mkfifo(tmp_path / f"conan-run-{0:016}.lock")
    (tmp_path / f"conan-run-{1:016}.lock").symlink_to(kept / "copy")
    (tmp_path / f"conan-run-{2:016}.lock").write_text("12345\n")
    (tmp_path / f"conan-run-{3:016}.lock").touch()  # as a run's is until it has the lock
    (tmp_path / "conan-run-.lock").write_bytes((kept / "copy").read_bytes())
    others = {path.name for path in tmp_path.iterdir() if not path.name.startswith(dead.name)}
    assert after_sweep(tmp_path) == others and (kept / "copy").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("ending", [".lock", "-pool"])
def test_even_root_spares_another_users_files(tmp_path, ending):
    dead = killed(tmp_path)
    os.chown(f"{dead}{ending}", 1000, 1000)
    assert after_sweep(tmp_path) == (names(dead) if ending == ".lock" else {f"{dead.name}-pool"})


def test_a_run_removes_its_own_files_where_a_mount_gives_them_another_owner(tmp_path, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: tmp_path.stat().st_uid + 1)
    with leftovers.locked_folder(tmp_path) as (folder, _):
        (folder / "server-key").touch()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("machine", "is_swept"),
    [({b"host a", b"boot 2"}, True), ({b"host b", b"boot 1"}, True), ({b"host b", b"boot 2"}, False)],
    ids=["after a reboot", "in another container", "on another machine"],
)
def test_only_the_same_machine_sweeps(tmp_path, monkeypatch, machine, is_swept):
    monkeypatch.setattr(leftovers, "_machine", lambda: {b"host a", b"boot 1"})
    dead = killed(tmp_path)
    monkeypatch.setattr(leftovers, "_machine", lambda: machine)
    assert after_sweep(tmp_path) == (set() if is_swept else names(dead))


def test_a_run_that_could_not_lock_is_never_swept(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks here")

    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", refuse)
        unlocked = killed(tmp_path)
    assert after_sweep(tmp_path) == names(unlocked)


def test_a_run_is_never_swept_where_every_lock_is_granted(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with leftovers.locked_folder(tmp_path) as (folder, _):
        assert folder.name in after_sweep(tmp_path)


def test_what_could_not_be_removed_is_tried_again(tmp_path, monkeypatch):
    dead = killed(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        assert after_sweep(tmp_path) == {dead.name, f"{dead.name}.lock"}
    assert not after_sweep(tmp_path) and leftovers.sweep(tmp_path / "missing") is None


@pytest.mark.parametrize(("number", "left"), [(signal.SIGKILL, 2), (signal.SIGTERM, 0)])
def test_a_commands_temporary_folder_does_not_outlast_the_next_command(tmp_path, monkeypatch, number, left):
    script = "import signal; from conan_engine.files import temporary_folder\n"
    script += f"with temporary_folder() as folder: (folder / 'rows').touch(); signal.raise_signal({int(number)})"
    done = subprocess.run([sys.executable, "-c", script], env={**os.environ, "TMPDIR": str(tmp_path)}, check=False)
    assert (done.returncode, len(list(tmp_path.iterdir()))) == (-number, left)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with temporary_folder():
        assert not list(tmp_path.glob("*/rows"))
    assert not list(tmp_path.iterdir())


def write(path):
    with atomic(path) as draft:
        draft.write_text("new")


def test_a_killed_runs_draft_is_removed_by_the_next_write_and_a_live_one_is_not(tmp_path):
    script = "import signal, sys; from conan_engine.files import atomic\n"
    script += "with atomic(sys.argv[1]) as draft: draft.touch(); signal.raise_signal(signal.SIGKILL)"
    with atomic(tmp_path / "live") as draft:
        draft.touch()
        subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=False)
        assert list(tmp_path.rglob("killed"))
        write(tmp_path / "next")
        assert not list(tmp_path.rglob("killed"))
    assert {path.name for path in tmp_path.iterdir()} == {"live", "next"}


def test_writes_that_start_together_all_succeed(tmp_path):
    paths = {tmp_path / str(number) for number in range(100)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, paths))
    assert set(tmp_path.iterdir()) == paths


def test_a_write_needs_no_locks_and_never_lists_the_outputs_folder(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks here")

    listed, listdir = [], os.listdir
    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", refuse)
        patch.setattr("os.listdir", lambda folder: listed.append(folder) or listdir(folder))
        write(tmp_path / "out")
    assert listed and tmp_path not in listed and list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("taken_by", ["a file", "a link", "another user"])
def test_a_write_leaves_the_drafts_name_to_whatever_has_it(tmp_path, monkeypatch, taken_by):
    (other := tmp_path / "other").mkdir()
    if taken_by == "another user":
        monkeypatch.setattr("os.geteuid", lambda: tmp_path.stat().st_uid + 1)
    taken = tmp_path / f".conan-drafts-{os.geteuid()}"
    {"a file": taken.touch, "a link": lambda: taken.symlink_to(other), "another user": taken.mkdir}[taken_by]()
    with atomic(tmp_path / "out") as draft:
        draft.touch()
        assert draft.parent.parent == tmp_path
    assert set(tmp_path.iterdir()) == {other, taken, tmp_path / "out"}
