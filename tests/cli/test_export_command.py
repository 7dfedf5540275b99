"""`conan-engine export`, as a user runs it."""

import json
import os
from importlib.util import find_spec

import numpy as np
import pytest

from conan_engine import Engine
from conan_engine.backends import cuda_is_usable
from conan_export.repository.config import read_config
from helpers.support import assert_matches_oracle, command, faces

pytestmark = pytest.mark.slow
needs_onnx = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs ONNX Runtime")
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx") or cuda_is_usable(), reason="needs TensorRT-RTX, no GPU")


@pytest.fixture
def model(model_file):
    return model_file(dim=32, hidden=[48, 40], row_norm=[0.1, 10])


def with_rtx(use):
    return {**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": str(int(use))}


@needs_onnx
def test_onnx_is_written_with_the_options_and_verified(model, tmp_path):
    (path, checkpoint), target = model, tmp_path / "model.onnx"
    done = command("export", path, "--format", "onnx", "--precision", "fp16", "--no-check-row-norm", "-o", target)
    assert done.returncode == 0 and ": verified, within" in done.stdout, done.stderr
    engine, templates = Engine.load(target), [faces(np.random.default_rng(0), 7, 32) * 100]
    assert engine.precision == "fp16"
    assert_matches_oracle(engine.aggregate(templates, role="probe"), checkpoint, templates, "probe", "fp16")


@needs_rtx
def test_a_plan_built_with_no_gpu_is_called_unverified(model, tmp_path):
    (path, checkpoint), target = model, tmp_path / "model.plan"
    sizes = ["--max-batch", 3, "--max-rows", 20, "--typical-batch", 2, "--typical-rows", 5]
    done = command("export", path, "--format", "tensorrt", *sizes, "--json", "-o", target, env=with_rtx(True))
    assert json.loads(done.stdout) == {
        "path": str(target),
        "format": "tensorrt",
        "precision": "fp32",
        "fingerprint": str(checkpoint.fingerprint),
        "verified": False,
        "error": None,
    }
    assert done.stderr.splitlines() == ["warning: the plan is unverified, as there is no GPU here to run it"]
    assert b'"max_batch": 3, "max_rows": 20' in target.read_bytes()


@pytest.mark.parametrize(
    ("options", "backend", "file"),
    [
        ([], "python", "model.py"),
        pytest.param(["--backend", "onnx"], "onnxruntime", "model.onnx", marks=needs_onnx),
        pytest.param(["--backend", "tensorrt", "--max-batch", 3], "tensorrt", "model.plan", marks=needs_rtx),
    ],
)
def test_a_repository_is_written_for_each_backend(model, tmp_path, options, backend, file):
    line = ["export", model[0], "--format", "repository", "--max-rows", 20, *options, "--json", "-o", tmp_path / "out"]
    done = command(*line, env=with_rtx(True))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["verified"] == (backend != "tensorrt")
    config = read_config(tmp_path / "out" / "conan")
    assert config.backend == backend and (tmp_path / "out" / "conan" / "1" / file).is_file()
    assert config.parameters["max_rows"].string_value == "20"
    assert backend != "tensorrt" or config.max_batch_size == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format onnx -o out.bin", "must end in .onnx"),
        ("--format onnx -o out.onnx --plugin", "--plugin goes only with a TensorRT plan"),
        ("--format onnx -o out.onnx --max-rows 9", "--max-rows goes only with"),
        ("--format onnx -o out.onnx --backend tensorrt", "--backend goes only with"),
        ("--format repository -o out --typical-batch 0", "--typical-batch goes only with"),
        ("--format tensorrt -o out.plan --max-rows 3841", "1 to 3,840 rows"),
        pytest.param("--format onnx -o out.onnx --precision int8", "choose from fp32, fp16", marks=needs_onnx),
        pytest.param("--format onnx -o nowhere/out.onnx", "doesn't exist", marks=needs_onnx),
        pytest.param(
            "--format tensorrt -o out.plan",
            "'tensorrt' extra",
            marks=pytest.mark.skipif(bool(find_spec("tensorrt")), reason="TensorRT is installed"),
        ),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(model, tmp_path, options, message):
    done = command("export", model[0], *options.split(), cwd=tmp_path, env=with_rtx(False))
    assert done.returncode == 1 and not done.stdout and not list(tmp_path.iterdir())
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_the_checkpoint_is_never_overwritten(model, tmp_path):
    (misnamed := tmp_path / "model.onnx").write_bytes(model[0].read_bytes())
    done = command("export", misnamed, "--format", "onnx", "-o", misnamed)
    assert "is the checkpoint itself" in done.stderr and misnamed.read_bytes() == model[0].read_bytes()
