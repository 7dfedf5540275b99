"""`init`, and the errors that point to it."""

import json
import subprocess
import sys

import pytest

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import PRESETS, Config
from conan_engine.synthetic import write_dataset
from conan_engine.untrained import mean_pooling_checkpoint
from helpers.support import RELEASED, command, random_checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("options", "config"),
    [
        (["--dim", 6, "--preset", "compact"], Config(dim=6, heads=2, hidden=PRESETS["compact"])),
        (
            ["--dim", 8, "--hidden", "5,7", "--heads", 8, "--extractor", "x"],
            Config(dim=8, heads=8, hidden=(5, 7), extractor="x"),
        ),
    ],
)
def test_it_takes_the_network_options_of_train(tmp_path, options, config):
    printed = json.loads(command("init", *options, "-o", tmp_path / "m", "--json").stdout)
    written = Checkpoint.load(tmp_path / "m")
    assert written.config == config
    assert int(printed["fingerprint"]) == written.fingerprint == mean_pooling_checkpoint(config).fingerprint


def test_it_needs_no_torch_and_info_knows_it_and_its_exports(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from conan_cli.main import main; main()"
    line = [sys.executable, "-c", script, "init", "--dim", "8", "--hidden", "8", "-o", "m"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("mean pooling (untrained)\n")
    assert command("export", "m", "--format", "onnx", "-o", "m.onnx", cwd=tmp_path).returncode == 0
    for name in ("m", "m.onnx"):
        assert "method: mean pooling (untrained)\n" in command("info", tmp_path / name).stdout
    assert "method: CoNAN\n" in command("info", RELEASED / "model.safetensors").stdout


def test_evaluate_says_that_the_model_is_untrained(tmp_path):
    write_dataset(tmp_path / "X.npy", people=10, dim=8, seed=0)
    command("init", "--dim", 8, "--hidden", 8, "-o", "untrained", cwd=tmp_path)
    random_checkpoint(dim=8, hidden=[8]).save(tmp_path / "other")
    outputs = [command("evaluate", name, "X.npy", cwd=tmp_path).stdout for name in ("untrained", "other")]
    assert [("CoNAN" in text, "The model is untrained" in text) for text in outputs] == [(True, True), (True, False)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dim 6 --heads 4 -o m", "must divide"),
        ("--dim 8 --hidden wide -o m", "--hidden takes whole numbers"),
        ("--dim 512000 -o m", "(see --dim, --hidden)"),
        ("--dim 8 -o m.onnx", "`export`"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(tmp_path, line, message):
    done = command("init", *line.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["aggregate", RELEASED / "X.npy", "-o", "out.npz"],
        ["aggregate", RELEASED / "X.npy", "--model", "absent", "-o", "out.npz"],
        ["match", RELEASED / "X.npy"],
        ["bench"],
        ["export", "absent", "--format", "repository", "-o", "out"],
    ],
)
def test_a_missing_model_points_to_init_and_none_is_made(tmp_path, arguments):
    done = command(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "`conan-engine init`" in done.stderr
    assert not list(tmp_path.iterdir())


def test_it_replaces_only_an_untrained_checkpoint(tmp_path):
    path = tmp_path / "m"
    for content in ((RELEASED / "model.safetensors").read_bytes(), b"notes"):
        path.write_bytes(content)
        done = command("init", "--dim", 8, "--hidden", 8, "-o", path)
        assert done.returncode == 1 and "isn't an untrained checkpoint" in done.stderr
        assert path.read_bytes() == content
    mean_pooling_checkpoint(Config(dim=4, hidden=(4,))).save(path)
    assert command("init", "--dim", 8, "--hidden", 8, "-o", path).returncode == 0
    assert Checkpoint.load(path).config.dim == 8
