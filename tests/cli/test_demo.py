"""`conan-engine demo`: its result, and that it leaves nothing behind even when it is interrupted."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from helpers.servers import Footprint, eventually

pytest.importorskip("torch")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow


MAIN = """
import sys, time
from conan_cli.commands import demo
from conan_cli.main import main
stage, run_demo = demo._stage, demo._run_demo
{}
main()
"""
PAUSED = 'demo._stage = lambda text: (stage(text), text.startswith("Calling") and sys.stdin.read())'
ENDLESS = "demo._run_demo = lambda *arguments: (run_demo(*arguments), time.sleep(600))"
"""However late the signal is sent, the demo hasn't ended."""
UNTRAINED = """
import conan_engine.training, helpers.support
conan_engine.training.train = lambda *_, **__: helpers.support.random_checkpoint(dim=demo._DIM, hidden=[16])
demo._SUBJECTS = {"train": 20, "test": 20}
"""


@contextmanager
def demo(scratch, changes):
    line = [sys.executable, "-c", MAIN.format(changes), "demo", "--json"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(line, env=environment, process_group=0, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_stage(process, stage):
    assert any(line.startswith(stage) for line in process.stderr)


def assert_clean(footprint, scratch):
    assert not footprint.regions() and not list(scratch.glob("conan*"))
    eventually(lambda: not footprint.alive())


@pytest.mark.server
def test_it_beats_mean_pooling_and_leaves_nothing(tmp_path):
    with demo(tmp_path, PAUSED) as process:
        wait_for_stage(process, "Calling")
        footprint = Footprint(process.pid)
        process.stdin.close()
        report = json.loads(process.stdout.read())
        assert process.wait() == 0 and footprint.prefixes
    assert report["conan"]["tar"] > report["mean_pooling"]["tar"] + 0.3 and report["onnx_distance"] < 2e-5
    assert_clean(footprint, tmp_path)


@pytest.mark.server
@pytest.mark.parametrize("stage", ["Finding", "Training", "Starting", "Shutting"])
def test_ctrl_c_leaves_nothing(tmp_path, stage):
    with demo(tmp_path, ENDLESS + (UNTRAINED if stage in ("Starting", "Shutting") else "")) as process:
        wait_for_stage(process, stage)
        if stage == "Starting":
            eventually(lambda: Footprint(process.pid).regions())
        footprint = Footprint(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130 and "Traceback" not in process.stderr.read()
    assert_clean(footprint, tmp_path)


def test_an_interrupt_that_is_swallowed_comes_again():
    script = """
import os, signal, time
from conan_cli.foreground import interruptible
try:
    with interruptible():
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)
        except KeyboardInterrupt:
            print("swallowed")
        try:
            time.sleep(30)
        finally:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
            print("cleaned")
except KeyboardInterrupt:
    print("stopped")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["swallowed", "cleaned", "stopped"]
