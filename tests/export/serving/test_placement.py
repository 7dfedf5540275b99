"""A server that should use a GPU never turns to the CPU without a word."""

import json
import threading
from pathlib import Path

import pytest
import torch
from google.protobuf.json_format import MessageToDict

from conan_engine import UnavailableError, backends
from conan_engine.serving.model import ServedModel
from conan_export.repository import write_repository
from conan_export.repository.config import new_config, read_config
from conan_export.serving import launch, placement, serve
from helpers.servers import ANY_PORTS, SMALL, skip_draining
from helpers.support import command

without_gpu = pytest.mark.skipif(backends.gpu_is_visible(), reason="needs a machine with no GPU")


@pytest.fixture
def card(monkeypatch):
    """A machine whose second GPU has the compute capability that the test sets."""
    capabilities = {0: (9, 0), None: (9, 0)}
    for module in (backends, placement):
        monkeypatch.setattr(module, "gpu_is_visible", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.get)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    return lambda *capability: capabilities.update({1: capability})


def load_instance(checkpoint, folder, backend, kind):
    """Loads a model with the arguments that Triton gives an instance of this kind on device 1."""
    write_repository(checkpoint, folder / "out", backend=backend)
    config = MessageToDict(read_config(folder / "out/conan"), preserving_proto_field_name=True)
    where = {"model_repository": str(folder / "out/conan"), "model_version": "1", "model_instance_device_id": "1"}
    return ServedModel.load({"model_config": json.dumps(config), "model_instance_kind": kind, **where})


@pytest.mark.parametrize(
    ("backend", "missing", "words"),
    [
        ("auto", "torch", "on GPU 1 can't use it.* 'gpu' extra"),
        ("auto", None, "Tesla V100 is older than Turing"),
        ("cuda", None, "Tesla V100 is older than Turing"),
        ("cpu", None, "set kind to KIND_CPU"),
    ],
)
def test_a_gpu_instance_that_cannot_use_its_gpu_fails(model_file, tmp_path, monkeypatch, card, backend, missing, words):
    card(7, 0)
    monkeypatch.setattr(backends, "find_spec", lambda name: name != missing)
    with pytest.raises(UnavailableError, match=words):
        load_instance(model_file(**SMALL)[1], tmp_path, backend, "GPU")


def test_a_cpu_instance_of_auto_stays_on_the_cpu(model_file, tmp_path, card):
    assert load_instance(model_file(**SMALL)[1], tmp_path, "auto", "CPU").engine.backend == "cpu"


def test_a_t4_is_usable(card, monkeypatch):
    card(7, 5)
    monkeypatch.setattr(backends.shutil, "which", Path)
    assert backends.why_cuda_is_unusable(1) is None


@pytest.mark.parametrize(
    ("backend", "gpus", "expected"),
    [
        ("auto", [0, 1], ("cuda", "cuda:0+cuda:1")),
        ("onnx", [1], ("onnx", "cuda:1")),
        ("tensorrt", [0], ("tensorrt", "cuda:0")),
        ("auto", [], ("cpu", "cpu")),
        ("onnx", [], ("onnx", "cpu")),
        ("cpu", [], ("cpu", "cpu")),
    ],
)
def test_the_placement_is_read_from_the_completed_config(model_file, card, caplog, backend, gpus, expected):
    config = new_config(model_file(**SMALL)[1].config, backend, "fp32", True, 256)
    config.instance_group[0].kind, config.instance_group[0].gpus[:] = "KIND_GPU" if gpus else "KIND_CPU", gpus
    config = MessageToDict(config, preserving_proto_field_name=True)
    assert placement.check_placement(config, require_gpu=bool(gpus)) == expected
    assert ("though there is a GPU" in caplog.text) == (backend != "cpu" and not gpus)
    if not gpus:
        with pytest.raises(UnavailableError, match="a GPU is required"):
            placement.check_placement(config, require_gpu=True)


def test_a_checkpoint_that_passes_over_a_gpu_says_why(model_file, tmp_path, monkeypatch, card, caplog):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    launch._write(model_file(**SMALL)[0], tmp_path / "out", "auto", "fp32", require_gpu=False)
    assert "though there is a GPU: torch or Triton-lang is missing" in caplog.text


@without_gpu
@pytest.mark.parametrize(("backend", "words"), [("auto", "no NVIDIA GPU"), ("cpu", "the backend is cpu")])
def test_a_checkpoint_without_its_required_gpu_names_the_requirement(model_file, tmp_path, backend, words):
    with pytest.raises(UnavailableError, match=f"a GPU is required, but {words}.*see `require_gpu`"):
        launch._write(model_file(**SMALL)[0], tmp_path / "out", backend, "fp32", require_gpu=True)


@without_gpu
@pytest.mark.server
def test_serve_fails_in_one_line_where_a_gpu_is_required(model_file, tmp_path, monkeypatch):
    path, checkpoint = model_file(**SMALL)
    write_repository(checkpoint, tmp_path / "out")
    monkeypatch.setenv("CONAN_REQUIRE_GPU", "1")
    for model, words in ((path, "no NVIDIA GPU is visible"), (tmp_path / "out", "Triton sees no GPU")):
        done = command("serve", model, *ANY_PORTS, "--ready-file", tmp_path / "ready", timeout=120)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and words in done.stderr
        assert not (tmp_path / "ready").exists()


@pytest.mark.server
def test_the_placement_is_checked_at_every_start(model_file, monkeypatch):
    skip_draining(monkeypatch)
    monkeypatch.setattr(launch.Supervisor, "run", lambda *_: None)
    with serve(model_file(**SMALL)[0], backend="cpu") as server:
        server.stop(drain=False)
        monkeypatch.setattr(launch, "check_placement", lambda config, _: placement.check_placement(config, True))
        with pytest.raises(UnavailableError, match="a GPU is required"):
            server.restart(threading.Event())
