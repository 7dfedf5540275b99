"""`conan-engine train`."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from conan_engine.checkpoint import Checkpoint
from conan_engine.training import train
from helpers.learning import generated
from helpers.support import command, faces

pytestmark = pytest.mark.slow


def test_the_command_passes_its_options_on(tmp_path):
    data = generated(tmp_path, "X", people=12, dim=16, seed=0)
    options = "--hidden 16,8 --heads 2 --summary Mean,token --temperature 0.1 --epochs 2 --seed 3 --device cpu --json"
    options += " --memory 9 --composed 0.5 --all-templates --whitening 2"
    run = command("train", "X.npy", "--val", "X.npy", "-o", "m", "--extractor", "[b]é", *options.split(), cwd=tmp_path)
    assert "warning: 12 subjects are in both" in run.stderr and "epoch 2 of at most 2" in run.stderr
    network = {"hidden": [16, 8], "heads": 2, "summary": ["token", "mean"], "temperature": 0.1, "extractor": "[b]é"}
    report = json.loads(run.stdout)
    assert network.items() <= report["config"].items()
    learning = {"memory": 9, "composed": 0.5, "across_roles": False, "whitening": 2}
    expected = train(data, data, epochs=2, seed=3, device="cpu", **network, **learning)
    assert int(report["fingerprint"]) == Checkpoint.load(tmp_path / "m").fingerprint == expected.fingerprint


def test_a_killed_fine_tuning_resumes(tmp_path):
    data = generated(tmp_path, "X", people=12, dim=16, seed=0)
    (start := train(data, hidden=[8], epochs=1, device="cpu")).save(tmp_path / "start")
    line = ["train", "X.npy", "--from", "start", "-o", "m", "--device", "cpu", "--patience", "1000"]
    endless = [sys.executable, "-m", "conan_cli", *line, "--epochs", "1000"]
    with subprocess.Popen(endless, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr if "epoch 1 of" in text)
        process.send_signal(signal.SIGKILL)
    assert "give --resume" in command(*line, cwd=tmp_path).stderr and not (tmp_path / "m").exists()

    run = command(*line, "--epochs", "3", "--resume", cwd=tmp_path)
    assert run.returncode == 0 and "epoch 0 of" not in run.stderr and not (tmp_path / "m.resume").exists()
    expected = train(data, start=start, epochs=3, patience=1000, device="cpu")
    assert Checkpoint.load(tmp_path / "m").fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("output", "message"),
    [("absent/m", "No such file"), (".", "a folder"), ("X.csv", "one of the inputs"), ("m.onnx", "`export`")],
)
def test_a_bad_output_path_fails_before_training(tmp_path, output, message):
    generated(tmp_path, "X", people=12, dim=16, seed=0)
    run = command("train", "X.npy", "-o", output, cwd=tmp_path)
    assert run.returncode == 1 and message in run.stderr and len(run.stderr.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["X.csv", "X.npy"]


def test_unlabelled_ignores_subjects_and_counts_what_it_leaves_out(tmp_path):
    lines = [f"t{i},probe" for i, length in enumerate([6] * 8 + [3, 1]) for _ in range(length)] + ["g,gallery"]
    np.save(tmp_path / "X.npy", faces(np.random.default_rng(0), len(lines), 16))
    table = "".join(f"{line},subject-{row}\n" for row, line in enumerate(lines))
    (tmp_path / "X.csv").write_text("template_id,role,subject_id\n" + table)
    run = command("train", "X.npy", "--unlabelled", "--hidden", 8, "--epochs", 1, "-o", "m", cwd=tmp_path)
    assert "Teacher: epoch 24 of at most 24" in run.stderr and "CoNAN: epoch 1 of at most 1," in run.stderr
    assert run.returncode == 0 and "X.npy: tracks left out, as they have fewer than 4 faces: 2 of 10" in run.stderr
    assert "their role is gallery: 1" in run.stderr and "With only 8 tracks" in run.stderr


@pytest.mark.parametrize("table", ["template_id\na\nb\n", "template_id,subject_id\na,\nb,\n"])
def test_missing_subjects_point_to_unlabelled_unless_fine_tuning(tmp_path, model_file, table):
    np.save(tmp_path / "X.npy", np.ones((2, 16)))
    (tmp_path / "X.csv").write_text(table)
    assert command("train", "X.npy", "-o", "m", cwd=tmp_path).stderr.endswith("--unlabelled)\n")
    tuning = command("train", "X.npy", "-o", "m", "--from", model_file(dim=16)[0], cwd=tmp_path).stderr
    assert "subject_id" in tuning and "--unlabelled" not in tuning
