"""The checkpoint that `init` writes, against the plain mean on every backend."""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import Cause, Client, Engine, InputError
from conan_engine.config import PARTS, Config
from conan_engine.folding import fold
from conan_engine.untrained import is_untrained, mean_pooling_checkpoint
from conan_export.repository import write_repository
from conan_export.serving import serve
from helpers import cases
from helpers.support import alternating_roles, faces, hard_templates, random_checkpoint

CONFIG = Config(dim=32, hidden=(40, 24))
CHECKPOINT = mean_pooling_checkpoint(CONFIG)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    CHECKPOINT.save(path := tmp_path_factory.mktemp("untrained") / "model.safetensors")
    return path


def means(templates):
    sums = [rows.sum(0, np.float64) for rows in templates]
    return [(one / np.linalg.norm(one), np.full(len(x), 1 / len(x))) for one, x in zip(sums, templates, strict=True)]


def assert_mean_pooling(aggregator, lengths=(1, 2, 7, 300)):
    """A reduced precision is held to the bound of fp32, at any scale of the rows, and the weights are all equal."""
    rng = np.random.default_rng(0)
    templates = [rows for length in lengths for rows in hard_templates(rng, length, CONFIG.dim).values()]
    templates += [faces(rng, 9, CONFIG.dim) * np.float32(scale) for scale in (1e-5, 1e-5, 30, 30, 5e5, 5e5)]
    result = aggregator.aggregate(templates, role=alternating_roles(len(templates)))
    cases.assert_answers(result, means(templates), 1e-5)
    assert all(np.ptp(weights) == 0 for weights in result.weights) and result.fingerprint == CHECKPOINT.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*cases.BACKENDS, pytest.param(("onnx", "fp16"), id="onnx-fp16")])
def test_every_backend_computes_the_mean(path, backend):
    engine = cases.engine_for(path, *backend)
    assert_mean_pooling(engine)
    opposed = cases.SPOILED["rows that cancel"][0](np.random.default_rng(0), CONFIG.dim)
    assert engine.aggregate([opposed], role="probe", strict=False).status == Cause.CANCELLED


@pytest.mark.slow
@pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="with a GPU, the kernels run on it instead")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the infinite padding
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_interpreted_cuda_kernels_compute_the_mean(precision):
    from helpers.interpreter import interpreted_engine

    templates = [faces(np.random.default_rng(0), 7, CONFIG.dim) * np.float32(scale) for scale in (1, 5e5)]
    result = interpreted_engine(CHECKPOINT, precision).aggregate(templates, role=["probe", "gallery"])
    cases.assert_answers(result, means(templates), 1e-5)


@pytest.mark.server
def test_a_served_repository_computes_the_mean(tmp_path):
    write_repository(CHECKPOINT, tmp_path / "repository", backend="cpu", precision="int8")
    with serve(tmp_path / "repository") as server, Client(server.grpc_url) as client:
        assert_mean_pooling(client)


@given(
    dim=st.integers(1, 40),
    hidden=st.lists(st.integers(1, 20), max_size=3),
    parts=st.sets(st.sampled_from(PARTS), min_size=1),
    precision=st.sampled_from(["fp32", "int8"]),
)
def test_any_network_computes_the_mean(path, dim, hidden, parts, precision):
    config = Config(dim=dim, heads=1, hidden=hidden, summary=[part for part in PARTS if part in parts])
    mean_pooling_checkpoint(config).save(file := path.with_name("any.safetensors"))
    templates = [1 + faces(np.random.default_rng(length), length, dim) ** 2 for length in (3, 10)]
    result = Engine.load(file, "cpu", precision).aggregate(templates, role=["probe", "gallery"])
    cases.assert_answers(result, means(templates), 1e-5)


def test_only_the_last_layer_is_zero():
    folded = fold(CHECKPOINT)
    *hidden, last = folded.layers
    for weights in (folded.attention.queries, folded.attention.values, *(layer.weight for layer in hidden)):
        assert np.count_nonzero(weights) > 0.99 * weights.size
    assert not last.weight.any() and not last.bias.any()


@pytest.mark.slow
def test_onnx_runtime_optimises_no_more_of_it_away_than_of_another_model(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    from conan_export.onnx.graph import build_model

    def operators(checkpoint):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
        onnxruntime.InferenceSession(build_model(fold(checkpoint)).SerializeToString(), options)
        return sorted(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)

    assert operators(CHECKPOINT) == operators(random_checkpoint(dim=CONFIG.dim, hidden=CONFIG.hidden))


def test_the_fingerprint_is_the_same_everywhere_and_marks_it_as_untrained():
    assert CHECKPOINT.fingerprint == 7442409273451492229
    changed = replace(CHECKPOINT, tensors=CHECKPOINT.tensors | {"mlp.2.bias": np.ones(CONFIG.dim, np.float32)})
    assert is_untrained(CONFIG, CHECKPOINT.fingerprint) and not is_untrained(CONFIG, changed.fingerprint)


def test_a_network_too_large_for_memory_is_refused():
    with pytest.raises(InputError, match="parameters, and the limit is"):
        mean_pooling_checkpoint(Config(dim=512_000))
    assert not is_untrained(Config(dim=512_000), 0)
