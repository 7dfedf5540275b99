"""What version 0.1.0 wrote still opens, serves and gives the same answers."""

import json
import shutil

import numpy as np
import onnx
import pytest

from conan_engine import Cause, Client, Engine, InputError, TemplateError
from conan_engine.checkpoint import Checkpoint
from conan_engine.data import aggregate_dataset, load_dataset
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config, write_config
from conan_export.serving import serve
from helpers.servers import skip_draining
from helpers.support import HELPERS, RELEASED, assert_matches_oracle, command

FINGERPRINT = 1241764293375209660
CHECKPOINT = Checkpoint.load(RELEASED / "model.safetensors")
STORED = dict(np.load(RELEASED / "vectors.npz"))


def assert_works_as_released(aggregator):
    dataset = load_dataset(RELEASED / "X.npy")
    vectors, weights, fingerprint = aggregate_dataset(aggregator, dataset)
    assert fingerprint == FINGERPRINT == STORED["fingerprint"]
    np.testing.assert_allclose(vectors, STORED["vectors"], atol=1e-5)
    np.testing.assert_allclose(weights, STORED["weights"], atol=1e-5)

    rows = dataset.rows()[:6]
    assert_matches_oracle(aggregator.aggregate([rows], role="probe"), CHECKPOINT, [rows], "probe")
    # The graphs of that version accept a zero row.
    gapped = rows * (np.arange(6) != 2)[:, None]
    with pytest.raises(TemplateError, match=r"template 1 has an all-zero row.*lengths"):
        aggregator.aggregate([rows, gapped], role="probe")
    lenient = aggregator.aggregate(np.stack([gapped, rows, 0 * rows]), role="probe", strict=False)
    assert lenient.status.tolist() == [Cause.ZERO_ROW, 0, Cause.VANISHING]
    assert lenient.vectors.any(1).tolist() == [weights.any() for weights in lenient.weights] == [False, True, False]


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_the_model_files(name):
    assert_works_as_released(Engine.load(RELEASED / name))


def test_a_rewritten_graph_is_refused_as_it_has_no_known_answer(tmp_path):
    model = onnx.load(RELEASED / "model.onnx")
    model.doc_string = "rewritten"
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="damaged or edited"):
        Engine.load(tmp_path / "model.onnx")


@pytest.mark.slow
def test_the_checkpoint_exports_again(tmp_path):
    assert not command(
        "export", RELEASED / "model.safetensors", "--format", "onnx", "-o", tmp_path / "m.onnx"
    ).returncode
    assert_works_as_released(Engine.load(tmp_path / "m.onnx"))


@pytest.mark.server
def test_the_repositories_are_served(tmp_path, monkeypatch):
    skip_draining(monkeypatch)
    repository = shutil.copytree(RELEASED / "repository", tmp_path / "repository")
    # The wheel's server lacks Triton's onnxruntime backend, so a python model runs that repository's graph.
    native = shutil.copytree(RELEASED / "onnx-repository" / "conan", repository / "native")
    config = read_config(native)
    config.name, config.backend, config.default_model_filename = "native", "python", ""
    config.parameters["notes"].string_value, config.parameters["max_rows"].string_value = str(tmp_path), "32"
    write_config(config, native)
    shutil.copy(HELPERS / "triton_models" / "graph.py", native / "1" / "model.py")
    with serve(repository) as server:
        for url, model in ((server.grpc_url, "conan"), (server.http_url, "conan"), (server.grpc_url, "native")):
            with Client(url, model=model) as client:
                assert_works_as_released(client)


@pytest.mark.parametrize(
    ("change", "setting"), [({"precision": "fp16"}, "precision"), ({"check_row_norm": False}, "check_row_norm")]
)
@pytest.mark.slow
def test_a_native_repository_takes_only_versions_with_its_options(tmp_path, change, setting):
    repository = shutil.copytree(RELEASED / "onnx-repository", tmp_path / "repository")
    options = {"backend": "onnx", "max_rows": 8, "layout": Layout(version=2)}
    with pytest.raises(InputError, match=f"differs in its {setting}"):
        write_repository(CHECKPOINT, repository, **options, **change)
    assert sorted(path.name for path in (repository / "conan").iterdir()) == ["1", "config.pbtxt", "warmup"]
    assert write_repository(CHECKPOINT, repository, **options).verified


def test_a_damaged_graph_in_a_repository_is_never_served(tmp_path):
    graph = shutil.copytree(RELEASED / "onnx-repository", tmp_path / "repository") / "conan/1/model.onnx"
    contents = bytearray(graph.read_bytes())
    contents[len(contents) // 2] ^= 1
    graph.write_bytes(contents)
    with pytest.raises(InputError, match=f"{graph}: damaged"), serve(tmp_path / "repository"):
        pass


@pytest.mark.slow
def test_the_vectors_file_is_searched_and_written_alike(tmp_path):
    found = json.loads(command("match", RELEASED / "vectors.npz", "-k", 1, "--json").stdout)
    is_probe = STORED["role"] == "probe"
    best = (STORED["vectors"][is_probe] @ STORED["vectors"][~is_probe].T).argmax(1)
    assert [one["matches"][0]["subject_id"] for one in found["probes"]] == STORED["subject_id"][~is_probe][
        best
    ].tolist()

    command("aggregate", RELEASED / "X.npy", "--model", RELEASED / "model.safetensors", "-o", tmp_path / "new.npz")
    new = dict(np.load(tmp_path / "new.npz"))
    assert {name: (array.dtype, array.shape) for name, array in new.items()} == {
        name: (array.dtype, array.shape) for name, array in STORED.items()
    }
    assert all((new[name] == STORED[name]).all() for name in ("template_id", "role", "subject_id", "fingerprint"))
