"""An ONNX file that another tool has rewritten loads if it still computes the model, and is refused otherwise."""

import hashlib
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from conan_engine import Cause, CheckpointError, Engine, UnavailableError
from conan_engine.backends import known_answer
from conan_engine.backends.labels import Label, check_export, read_label, seal_onnx
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_export.onnx import export_onnx
from helpers.support import alternating_roles, assert_matches_oracle, faces, hard_templates, random_checkpoint

DIM = 16
CHECKPOINT = random_checkpoint(dim=DIM, hidden=[48, 40], row_norm=[0.01, 1e4])
LEVELS = onnxruntime.GraphOptimizationLevel


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export_onnx(CHECKPOINT, tmp_path_factory.mktemp("onnx") / "model.onnx").path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "rewritten.onnx"


def optimise(source, target, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(target)
    onnxruntime.InferenceSession(source, options)
    return target


def assert_computes_the_model(engine, checkpoint=CHECKPOINT):
    """Checks the engine on templates that the known answer doesn't cover."""
    rng = np.random.default_rng(1)
    templates = [rows for length in (1, 6, 100) for rows in hard_templates(rng, length, DIM).values()]
    templates = [rows for rows in templates if rows.any(axis=1).all()]
    roles = alternating_roles(len(templates))
    assert_matches_oracle(engine.aggregate(templates, role=roles), checkpoint, templates, roles, engine.precision)
    rows = faces(rng, 4, DIM)
    refused = [rows * np.nan, rows * 1e7, rows * 1e-7, rows * 1e-3, rows * 1e5]
    causes = [Cause.MAGNITUDE, Cause.MAGNITUDE, Cause.VANISHING, Cause.ROW_NORM, Cause.ROW_NORM]
    assert engine.aggregate(refused, role="probe", strict=False).status.tolist() == causes


def assert_refused(path, message):
    for check in (Engine.load, read_label, lambda path: check_export(path, path.read_bytes())):
        with pytest.raises(CheckpointError, match=message):
            check(path)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_BASIC, LEVELS.ORT_ENABLE_ALL])
def test_an_optimised_file_loads(tmp_path, target, precision, level):
    source = export_onnx(CHECKPOINT, tmp_path / "model.onnx", precision=precision).path
    assert_computes_the_model(Engine.load(optimise(source, target, level)))


@pytest.mark.slow
def test_an_optimiser_may_drop_zeros_and_ones(tmp_path, target):
    model = random_checkpoint(dim=DIM, hidden=[8], row_norm=[0.01, 1e4], temperature=1, negative_slope=0)
    checkpoint = Checkpoint(model.config, model.tensors | {"probe.bias": np.zeros(DIM, np.float32)})
    source = export_onnx(checkpoint, tmp_path / "model.onnx").path
    assert_computes_the_model(Engine.load(optimise(source, target)), checkpoint)


@pytest.mark.slow
def test_a_file_with_added_metadata_is_accepted_everywhere(exported, target):
    model = onnx.shape_inference.infer_shapes(onnx.load(exported))
    model.metadata_props.add(key="owner", value="the face team")
    onnx.save(model, target)
    check_export(target, target.read_bytes())
    assert read_label(target) == read_label(exported)
    pickled = pickle.dumps(Engine.load(target))
    target.unlink()
    assert_computes_the_model(pickle.loads(pickled))


def test_a_file_that_matches_its_checksum_is_not_run(exported, target, monkeypatch):
    onnx.save(onnx.load(exported), target)
    monkeypatch.delattr(known_answer, "check_known_answer")
    assert_computes_the_model(Engine.load(target))
    # Older versions know only the checksum, and look for it at the end of the file.
    contents = exported.read_bytes()
    assert contents[-64:].decode() == hashlib.sha256(contents[:-64]).hexdigest()


def test_without_onnx_runtime_only_an_unchanged_file_is_accepted(exported, target, monkeypatch):
    contents = optimise(exported, target).read_bytes()
    for module in ("known_answer", "onnx"):
        monkeypatch.delitem(sys.modules, f"conan_engine.backends.{module}")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    check_export(exported, exported.read_bytes())
    with pytest.raises(UnavailableError, match=r"has changed since it was exported.*'export' extra"):
        check_export(target, contents)


@pytest.mark.slow
def test_the_lowest_bit_of_every_float_constant_is_checked(exported, target):
    model = onnx.load(optimise(exported, target))
    floats = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    assert len(floats) > 15
    for tensor in floats:
        original = numpy_helper.to_array(tensor)
        flipped = original.copy()
        flipped.reshape(-1).view(np.uint32)[-1] ^= 1
        tensor.CopyFrom(numpy_helper.from_array(flipped, tensor.name))
        with pytest.raises(CheckpointError, match="weights, constants or metadata have changed"):
            check_export(target, model.SerializeToString())
        tensor.CopyFrom(numpy_helper.from_array(original, tensor.name))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"0.067", b"0.068"),
        (b"fp32", b"fp16"),
        (b"true", b"tru3"),
        (str(CHECKPOINT.fingerprint).encode()[:9], b"1" * 9),
    ],
)
def test_an_edited_label_is_refused(exported, target, old, new):
    target.write_bytes(exported.read_bytes().replace(old, new))
    assert_refused(target, "metadata have changed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op_type", "index", "replacement"),
    [
        ("LeakyRelu", 0, "Elu"),
        ("ReduceMin", 0, "ReduceMax"),  # the largest value wins a tie for the mode
        ("Less", -2, "Greater"),  # the roles are swapped
        ("LessOrEqual", 2, "Greater"),  # only vanishing rows are accepted
        ("Or", -1, "And"),  # rows that cancel are accepted
    ],
)
def test_a_changed_node_is_refused(exported, target, op_type, index, replacement):
    model = onnx.load(exported)
    [node for node in model.graph.node if node.op_type == op_type][index].op_type = replacement
    with pytest.raises(CheckpointError, match="fails its known-answer test"):
        check_export(target, model.SerializeToString())


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [(2048, 0), (2047, 2**35)])
def test_a_graph_that_divides_by_zero_or_fills_memory_is_refused(exported, target, old, new):
    model = onnx.load(exported)
    for tensor in model.graph.initializer:
        if numpy_helper.to_array(tensor).tolist() == old:
            tensor.CopyFrom(numpy_helper.from_array(np.array(new), tensor.name))
    with pytest.raises(CheckpointError, match="fails its known-answer test"):
        check_export(target, model.SerializeToString())


@pytest.mark.slow
@pytest.mark.parametrize("is_optimised", [False, True])
def test_a_flipped_bit_anywhere_is_refused_or_harmless(exported, target, is_optimised):
    contents = (optimise(exported, target) if is_optimised else exported).read_bytes()
    offsets = np.linspace(0, len(contents) - 1, 80, dtype=int)
    refusals = 0
    for offset in offsets:
        damaged = bytearray(contents)
        damaged[offset] ^= 1 << offset % 8
        target.write_bytes(damaged)
        try:
            engine = Engine.load(target)
        except CheckpointError:
            refusals += 1
        else:
            assert_computes_the_model(engine)
    assert refusals > 0.8 * len(offsets)


def test_external_data_is_never_read(exported, target, monkeypatch):
    monkeypatch.chdir(target.parent)
    onnx.save(onnx.load(exported), target, save_as_external_data=True, location="weights.bin")
    monkeypatch.delattr(subprocess, "run")
    assert_refused(target, "keeps weights in another file")
    # With a matching checksum it reaches ONNX Runtime, which would find the weights in the working directory.
    target.write_bytes(seal_onnx(target.read_bytes()))
    with pytest.raises(Exception, match=r"weights\.bin|/dev/null"):
        Engine.load(target)


def test_the_digest_never_changes():
    model = onnx.ModelProto()
    model.graph.initializer.append(numpy_helper.from_array(np.float32([3, -2])))
    assert known_answer._values_digest(model, Label(Config(), 1, "fp32", False), "answer")[:16] == "8c966c6b8fe52c89"


def test_the_requests_never_change():
    """Files that have been exported hold the answers to exactly these."""
    digest = hashlib.sha256()
    for request in known_answer._requests(Config(dim=8, row_norm=(0.3, 7))):
        for array in request.values():
            digest.update(np.nan_to_num(array, nan=-1).tobytes())
    assert digest.hexdigest()[:16] == "849d63423dc8840e"
