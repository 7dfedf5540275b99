"""Exported repositories. A native config runs on a real server, with helpers/triton_models/graph.py as its backend."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import DataType, ModelInstanceGroup

from conan_engine import Cause, InputError, TemplateError
from conan_engine.backends import cuda_is_usable
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.protocol import PADDED, SIGNATURES, Limits, fixed_widths
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import SOURCE, bound_batches, new_config, read_config
from helpers import cases
from helpers.servers import SMALL
from helpers.support import command, faces

needs_onnx = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs the export extra")


def declared(config):
    """Returns each tensor's type and shape, with its batch axis, by name."""
    tensors = (*config.input, *config.output)
    return {
        tensor.name: (DataType.Name(tensor.data_type).removeprefix("TYPE_"), (-1, *tensor.dims)) for tensor in tensors
    }


def signature(dim, signatures=(PADDED,)):
    specs = [spec for one in signatures for spec in (*one.inputs, *one.outputs)]
    return {spec.name: (spec.datatype, (-1, *spec.full_shape(-1, -1, dim)[1:])) for spec in specs}


def limits_of(config):
    return Limits.from_config(MessageToDict(config, preserving_proto_field_name=True))


def test_the_source_declares_what_an_export_does():
    config, exported = read_config(SOURCE), new_config(Config(), "auto", "fp32", True, 65_536)
    assert declared(config) == signature(512, SIGNATURES) and config == exported
    bound_batches(exported)
    assert exported.dynamic_batching.preferred_batch_size == [32]
    assert limits_of(config) == Limits(512, 1024, 65_536, True, None, packed=True)


@given(max_rows=st.integers(1, 1 << 20), max_batch=st.integers(1, 4096))
def test_triton_joins_onnx_requests_only_within_a_row_budget(max_rows, max_batch):
    config = new_config(Config(), "onnx", "fp32", True, max_rows)
    Layout(max_batch=max_batch).apply(config)
    bound_batches(config)
    (joined,) = config.dynamic_batching.preferred_batch_size
    assert 1 <= joined <= max_batch and (joined == 1 or joined * max_rows <= 65_536)
    assert joined == max_batch or (joined + 1) * max_rows > 65_536


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "absent"),
    [("conan_export", {"numba", "onnx", "safetensors", "torch"}), ("conan_export.repository", {"onnx", "torch"})],
)
def test_a_package_imports_only_its_own_extra(module, absent):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; assert not {absent} & set(sys.modules)"], check=True)


@pytest.mark.parametrize(
    ("backend", "precision", "engine", "kind"),
    [
        ("auto", "fp32", "auto", "KIND_AUTO"),
        ("auto", "fp16", "cuda", "KIND_GPU"),
        ("auto", "int8", "cpu", "KIND_CPU"),
        ("cpu", "fp32", "cpu", "KIND_CPU"),
        ("cuda", "fp32", "cuda", "KIND_GPU"),
    ],
)
def test_a_python_repository(model_file, tmp_path, backend, precision, engine, kind):
    _, checkpoint = model_file(**SMALL)
    write_repository(checkpoint, tmp_path / "out", backend=backend, precision=precision, check_row_norm=False)
    folder = tmp_path / "out" / "conan"
    config = read_config(folder)
    settings = {key: value.string_value for key, value in config.parameters.items()}
    assert settings.pop("FORCE_CPU_ONLY_INPUT_TENSORS", "yes") == ("no" if engine == "cuda" else "yes")
    assert settings == {"backend": engine, "precision": precision, "check_row_norm": "false", "max_rows": "65536"}
    assert declared(config) == signature(128, SIGNATURES) and config.HasField("dynamic_batching")
    (group,) = config.instance_group  # with no `gpus`, Triton puts `count` instances on every GPU
    assert (ModelInstanceGroup.Kind.Name(group.kind), group.count, list(group.gpus)) == (kind, 1, [])
    assert (folder / "1/model.py").read_text() == (SOURCE / "1/model.py").read_text()
    assert Checkpoint.load(folder / "1/model.safetensors").fingerprint == checkpoint.fingerprint


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "tpu"}, "unknown backend"),
        ({"precision": "fp8"}, "auto backend has no precision 'fp8'"),
        ({"backend": "cpu", "precision": "fp16"}, "cpu backend has no precision 'fp16'"),
        ({"plugin": True}, "tensorrt backend only"),
        ({"max_rows": 0}, "limit is 1 to"),
        ({"backend": "tensorrt", "max_rows": 4000}, "3,840"),
    ],
)
def test_bad_options_write_nothing(model_file, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        write_repository(model_file(**SMALL)[1], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def assert_native(folder, backend, max_batch, max_rows):
    config = read_config(folder)
    assert config.backend == backend and config.HasField("dynamic_batching")
    assert [path.name for path in (folder / "1").iterdir()] == [config.default_model_filename]
    assert declared(config) == signature(128)
    assert limits_of(config) == Limits(128, max_batch, max_rows, False, None)
    assert max(sample.batch_size for sample in config.model_warmup) == max_batch
    for sample in config.model_warmup:
        read = {
            p.name: np.fromfile(folder / "warmup" / sample.inputs[p.name].input_data_file, p.dtype)
            for p in PADDED.inputs
        }
        width = sample.inputs["embeddings"].dims[0]
        assert read["embeddings"].size == width * 128 and read["lengths"].tolist() == [width] and width <= max_rows
    return config


@pytest.mark.slow
@needs_onnx
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_onnx_repository_matches_its_graph(model_file, tmp_path, precision):
    import onnxruntime

    result = write_repository(model_file(**SMALL)[1], tmp_path / "out", backend="onnx", precision=precision)
    config = assert_native(tmp_path / "out/conan", "onnxruntime", 256, 65_536)
    session = onnxruntime.InferenceSession(tmp_path / "out/conan/1/model.onnx")
    types = {"tensor(float)": "FP32", "tensor(int32)": "INT32", "tensor(int64)": "INT64"}
    assert declared(config) == {  # exactly, as Triton's backend compares outputs
        tensor.name: (types[tensor.type], tuple(size if isinstance(size, int) else -1 for size in tensor.shape))
        for tensor in (*session.get_inputs(), *session.get_outputs())
    }
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (cuda.name, dict(cuda.parameters), result.verified) == ("cuda", {"use_tf32": "0"}, True)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("tensorrt_rtx") or cuda_is_usable(), reason="needs TensorRT-RTX, and no GPU")
def test_a_tensorrt_repository_matches_its_network_and_profile(model_file, tmp_path):
    import tensorrt_rtx as trt

    from conan_engine.folding import fold
    from conan_export.onnx.graph import build_model
    from conan_export.profile import Profile

    path, checkpoint = model_file(**SMALL)
    options = ["--format", "repository", "--backend", "tensorrt", "--max-batch", 12, "--max-rows", 20]
    done = command(
        "export", path, *options, "-o", tmp_path / "out", env={**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": "1"}
    )
    assert done.returncode == 0, done.stderr
    config = assert_native(tmp_path / "out/conan", "tensorrt", 12, 20)
    assert config.instance_group[0].kind == ModelInstanceGroup.KIND_GPU
    # Without a GPU a plan can't be opened, so the config is held to the network and the profile that it is built from.
    logger = trt.Logger(trt.Logger.ERROR)
    network = trt.Builder(logger).create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(build_model(fold(checkpoint), "fp32", for_tensorrt=True).SerializeToString())
    tensors = [*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))]
    types = {trt.float32: "FP32", trt.int32: "INT32", trt.int64: "INT64"}
    assert declared(config) == {tensor.name: (types[tensor.dtype], tuple(tensor.shape)) for tensor in tensors}
    smallest, _, largest = Profile(12, 20).shapes(128)["embeddings"]
    assert (smallest, largest) == ((1, 1, 128), (config.max_batch_size, limits_of(config).widths[-1], 128))


@pytest.mark.parametrize(
    ("largest", "widths"), [(1, (1,)), (8, (8,)), (9, (8, 9)), (32, (8, 16, 32)), (40, (8, 16, 32, 40))]
)
def test_fixed_widths(largest, widths):
    assert fixed_widths(largest) == widths


def batches(fleet):
    """[B, N, highest status] of each batch that the graph has run."""
    return [json.loads(line) for line in (fleet.repository / "native/.batches.jsonl").read_text().splitlines()]


@needs_onnx
def test_the_warm_up_runs_templates_that_the_graph_accepts(fleet):
    assert batches(fleet)[:5] == [[1, 8, 0], [1, 16, 0], [1, 32, 0], [1, 64, 0], [256, 64, 0]]


@needs_onnx
def test_the_client_pads_to_fixed_sizes_for_a_native_model(fleet, protocol):
    checkpoint = fleet.checkpoints["native"]
    with fleet.client(protocol, "native") as client:
        for name in ("1, 2 and 3 rows", "heavy ties", "5,000 rows"):
            cases.check(client, checkpoint, name)
        cases.check_padding(client, checkpoint)
        cases.check_threads(client, checkpoint, rounds=2)
        with pytest.raises(TemplateError, match="the limit is 5,000"):
            client.aggregate([np.ones((5001, 128))], role="probe")
    assert {width for _, width, _ in batches(fleet)} <= set(fixed_widths(5000))


@needs_onnx
@pytest.mark.parametrize("name", cases.SPOILED)
def test_the_client_raises_on_a_status(fleet, protocol, name):
    templates, cause = cases.spoiled_batch(name, 128)
    with fleet.client(protocol, "native-strict") as client, pytest.raises(TemplateError) as caught:
        client.aggregate([faces(np.random.default_rng(0), 600, 128), *templates], role="gallery")
    assert (caught.value.template, caught.value.cause) == (3, cause)


@needs_onnx
def test_a_native_model_answers_bad_lengths_and_roles_with_a_status(fleet, protocol):
    rows = np.stack([faces(np.random.default_rng(0), 8, 128)] * 4)
    answer = fleet.infer(protocol, "native", rows, [8, 2**31 - 1, -5, 8], [0, 0, 0, 9])
    assert answer.as_numpy("status")[:, 0].tolist() == [0, Cause.LENGTH, Cause.LENGTH, Cause.ROLE]
    np.testing.assert_allclose(np.linalg.norm(answer.as_numpy("vectors"), axis=1), [1, 0, 0, 0], atol=1e-5)


def test_a_limit_that_disagrees_with_the_profile_is_refused(model_file, tmp_path):
    from conan_export.profile import Profile

    with pytest.raises(InputError, match="max_rows is 20, but the profile's is 64"):
        write_repository(
            model_file(**SMALL)[1], tmp_path / "R", backend="tensorrt", max_rows=20, profile=Profile(max_rows=64)
        )
