"""How the shell scripts end and report, with a short script in the place of Python."""

import os
import subprocess

import pytest

from helpers.support import ROOT


def bash(folder, python, *arguments):
    (folder / "python3").write_text(f"#!/usr/bin/env bash\n{python}\n")
    (folder / "python3").chmod(0o755)
    (folder / "python").symlink_to("python3")
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "FOLDER": str(folder)}
    return subprocess.run(["bash", *arguments], env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("last", "outcome"), [("3 skipped, 2 deselected", "SKIPPED"), ("1 passed, 3 skipped", "ok")])
def test_a_gpu_step_is_ok_only_if_a_test_ran(tmp_path, last, outcome):
    done = bash(tmp_path, f"echo {last}", ROOT / "bench/gpu.sh", tmp_path / "results", "plan_tests")
    assert done.returncode == 0 and f" s: {outcome}: {last}" in done.stdout


def test_a_failure_in_ci_ends_the_image_check_and_waits_for_its_cleanup(tmp_path):
    start, _ = (ROOT / ".ci/run").read_text().split("# Without these tools")
    os.mkfifo(tmp_path / "started")
    check = """trap 'sleep 0.1; touch "$FOLDER/cleaned"; exit 1' TERM
    echo >"$FOLDER/started"
    for _ in {1..300}; do sleep 0.1; done"""
    done = bash(tmp_path, check, "-c", start + 'read <"$FOLDER/started"; exit 7')
    assert done.returncode == 7 and (tmp_path / "cleaned").exists()
