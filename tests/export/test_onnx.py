"""The ONNX file as other programs see it: its graph, and what it answers on the raw signature."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import Cause, CheckpointError, Engine, InputError, TemplateError, protocol
from conan_engine.checkpoint import Checkpoint
from conan_engine.folding import fold
from conan_export import onnx as exporter
from conan_export.onnx import export_onnx
from conan_export.onnx.graph import build_model
from conan_export.onnx.inputs import GraphInputs
from conan_export.onnx.nodes import OPSET, Graph
from conan_export.onnx.statistics import standard_statistics
from conan_export.onnx.verification import VerificationError
from helpers import oracle
from helpers.support import (
    alternating_roles,
    assert_matches_oracle,
    assert_statistics_match,
    faces,
    hard_templates,
    random_checkpoint,
)

DIM = 32
SMALL = {"dim": DIM, "hidden": [48, 40]}


@pytest.fixture(scope="module")
def checkpoint():
    return random_checkpoint(**SMALL)


@pytest.fixture(scope="module")
def path(checkpoint, tmp_path_factory):
    return export_onnx(checkpoint, tmp_path_factory.mktemp("onnx") / "model.onnx").path


@pytest.fixture(scope="module")
def session(path):
    return onnxruntime.InferenceSession(path)


def session_of(checkpoint, *arguments, **options):
    return onnxruntime.InferenceSession(build_model(fold(checkpoint), *arguments, **options).SerializeToString())


def feed(rows, lengths=None, roles=None):
    return {
        "embeddings": np.asarray(rows, np.float32),
        "lengths": np.array(lengths or [len(one) for one in rows], np.int32)[:, None],
        "role": np.array(roles or [0] * len(rows), np.int32)[:, None],
    }


def infer(session, *arguments):
    return dict(
        zip([tensor.name for tensor in protocol.PADDED.outputs], session.run(None, feed(*arguments)), strict=True)
    )


def exported_engine(checkpoint, folder, **options):
    return Engine.load(export_onnx(checkpoint, folder / "model.onnx", **options).path)


def test_the_file_has_the_padded_signature_and_standard_operators_only(path, session, checkpoint):
    def signature(tensors):
        return [(tensor.name, tensor.type, tensor.shape) for tensor in tensors]

    assert signature(session.get_inputs()) == [
        ("embeddings", "tensor(float)", ["B", "N", DIM]),
        ("lengths", "tensor(int32)", ["B", 1]),
        ("role", "tensor(int32)", ["B", 1]),
    ]
    assert signature(session.get_outputs()) == [
        ("vectors", "tensor(float)", ["B", DIM]),
        ("weights", "tensor(float)", ["B", "N"]),
        ("status", "tensor(int32)", ["B", 1]),
        ("fingerprint", "tensor(int64)", ["B", 1]),
    ]
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", OPSET)]
    assert onnx.TensorProto.DOUBLE not in {value.type.tensor_type.elem_type for value in model.graph.value_info}
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["config"], metadata["fingerprint"]) == (checkpoint.config.to_json(), str(checkpoint.fingerprint))


@pytest.mark.parametrize("width", [20, 3000])
def test_no_tensor_grows_faster_than_the_input(path, width):
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output if "." in name]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    rows = faces(np.random.default_rng(0), width, DIM)[None]
    tensors = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed(rows))
    assert max(tensor.size for tensor in tensors) <= 2 * rows.size


@pytest.fixture(scope="module")
def statistics_session():
    graph = Graph()
    graph.output("statistics", standard_statistics(GraphInputs(graph, DIM), range(6)))
    inputs = build_model(fold(random_checkpoint(**SMALL))).graph.input
    body = onnx.helper.make_graph(
        graph.nodes, "statistics", inputs, [onnx.ValueInfoProto(name="statistics")], graph.constants
    )
    model = onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.slow
@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.integers(0, 70), st.integers(0, 2**32 - 1))
def test_statistics_match_the_oracle(statistics_session, lengths, padding, seed):
    rng = np.random.default_rng(seed)
    templates = [rows for length in lengths for rows in hard_templates(rng, length, DIM).values()]
    padded = np.full((len(templates), max(lengths) + padding, DIM), np.nan, np.float32)
    for slot, rows in zip(padded, templates, strict=True):
        slot[: len(rows)] = rows
    (statistics,) = statistics_session.run(None, feed(padded, [len(rows) for rows in templates]))
    assert_statistics_match(statistics, templates)


@pytest.mark.parametrize("length", [1, 2, 3, 63, 64, 65, 2047, 2048, 2049, 5000])
def test_sizes_around_the_blocks_match_the_oracle(path, checkpoint, length):
    templates = list(hard_templates(np.random.default_rng(length), length, DIM).values())
    roles = alternating_roles(len(templates))
    assert_matches_oracle(Engine.load(path).aggregate(templates, role=roles), checkpoint, templates, roles)


@pytest.mark.slow
def test_sums_over_the_longest_template_keep_their_precision(path, checkpoint):
    two = faces(np.random.default_rng(0), 2, DIM)
    templates = [np.repeat(two, counts, axis=0) for counts in ([65_536, 0], [30_000, 35_536], [1, 65_535])]
    engine = Engine.load(path)
    assert_matches_oracle(engine.aggregate(templates, role="probe"), checkpoint, templates, "probe")
    with pytest.raises(TemplateError, match=r"template 0 .* the limit is 65,536"):
        engine.aggregate([np.ones((65_537, DIM), np.float32)], role="probe")


@pytest.mark.parametrize("padding", [np.nan, np.inf, -np.inf, 3e38, -7.0])
def test_padding_is_ignored_whatever_it_holds(session, padding):
    rows = faces(np.random.default_rng(0), 5, DIM)
    alone = infer(session, [rows])
    padded = infer(session, [np.vstack([rows, np.full((70, DIM), padding)])], [5])
    assert padded["status"].item() == 0 and not padded["weights"][0, 5:].any()
    np.testing.assert_allclose(padded["vectors"], alone["vectors"], atol=1e-6)
    np.testing.assert_allclose(padded["weights"][:, :5], alone["weights"], atol=1e-6)


def with_value(rows, value):
    rows = rows.copy()
    rows[2, 7] = value
    return rows


GOOD = faces(np.random.default_rng(0), 4, DIM)
BAD = [
    *((GOOD, length, 0, Cause.LENGTH) for length in (0, -1, 5, 2**31 - 1, -(2**31))),
    *((GOOD, 4, role, Cause.ROLE) for role in (2, -1, 2**31 - 1, -(2**31))),
    *((with_value(GOOD, value), 4, 0, Cause.MAGNITUDE) for value in (np.nan, np.inf, -np.inf, 1.01e6, -3e38)),
    (GOOD * np.nan, 4, 1, Cause.MAGNITUDE),
    (GOOD * 0, 4, 0, Cause.VANISHING),
    (np.full_like(GOOD, 1e-6), 4, 1, Cause.VANISHING),
    (GOOD * np.nan, 9, 2, Cause.LENGTH),
    (GOOD * np.nan, 4, 2, Cause.ROLE),
]


@pytest.mark.parametrize(("rows", "length", "role", "cause"), BAD)
def test_a_bad_template_gets_zeros_and_a_status_and_spoils_no_other(session, checkpoint, rows, length, role, cause):
    found = infer(session, [GOOD, rows, with_value(GOOD, -1e6)], [4, length, 4], [1, role, 0])
    assert found["status"].ravel().tolist() == [0, cause, 0]
    assert not found["vectors"][1].any() and not found["weights"][1].any()
    assert (found["fingerprint"] == checkpoint.fingerprint).all()
    np.testing.assert_allclose(found["vectors"][:1], infer(session, [GOOD], [4], [1])["vectors"], atol=1e-6)


def test_a_batch_with_no_rows_gets_a_status(session):
    found = infer(session, np.zeros((2, 0, DIM)))
    assert found["status"].ravel().tolist() == [Cause.NO_ROWS] * 2
    assert found["weights"].shape == (2, 0) and not found["vectors"].any()


def with_tensors(checkpoint, factors):
    return Checkpoint(checkpoint.config, {name: t * factors.get(name, 1) for name, t in checkpoint.tensors.items()})


def test_cancelled_rows_and_an_overflowing_model_get_a_status(checkpoint):
    flat = with_tensors(checkpoint, {"mlp.2.weight": 0, "mlp.2.bias": 0})
    opposed = np.vstack([GOOD[:2], -GOOD[:2]])
    found = infer(session_of(flat), [opposed, opposed, GOOD], None, [0, 1, 1])
    assert found["status"].ravel().tolist() == [Cause.CANCELLED, Cause.CANCELLED, 0]
    found = infer(
        session_of(with_tensors(checkpoint, {"probe.weight": 0, "probe.bias": 0})), [GOOD, GOOD], None, [0, 1]
    )
    assert found["status"].ravel().tolist() == [Cause.CANCELLED, 0]
    found = infer(session_of(with_tensors(checkpoint, {"mlp.0.weight": 1e30, "mlp.1.weight": 1e30})), [GOOD])
    assert found["status"].item() == Cause.OVERFLOW and not found["vectors"].any() and not found["weights"].any()


@pytest.mark.parametrize(
    "settings",
    [
        {"summary": ["token"]},
        {"summary": ["attention"], "heads": 1},
        {"summary": ["var", "mode"], "hidden": []},
        {"negative_slope": 0, "pool_unit_rows": True, "temperature": 0.02},
        {"dim": 6, "heads": 3, "hidden": [5]},
    ],
    ids=str,
)
def test_other_configs_match_the_oracle(tmp_path, settings):
    checkpoint = random_checkpoint(**{**SMALL, **settings})
    templates = list(hard_templates(np.random.default_rng(0), 9, checkpoint.config.dim).values())
    roles = alternating_roles(len(templates))
    result = exported_engine(checkpoint, tmp_path).aggregate(templates, role=roles)
    assert_matches_oracle(result, checkpoint, templates, roles)


@pytest.mark.parametrize("for_tensorrt", [False, True])
def test_fp16_neither_overflows_nor_underflows(checkpoint, for_tensorrt):
    extreme = with_tensors(checkpoint, {"mlp.0.weight": 1e6, "mlp.1.weight": 1e-9})
    templates = [GOOD * np.float32(scale) for scale in (1e-5, 1, 30, 5e5)]
    for model in (checkpoint, extreme):
        found = infer(session_of(model, "fp16", for_tensorrt=for_tensorrt), templates)
        for rows, vector in zip(templates, found["vectors"], strict=True):
            expected, _ = oracle.aggregate(model.tensors, json.loads(model.config.to_json()), rows, "probe")
            assert np.linalg.norm(vector - expected) <= 2e-3


def test_only_the_mlp_is_in_fp16(checkpoint, tmp_path):
    assert exported_engine(checkpoint, tmp_path, precision="fp16").precision == "fp16"
    constants = onnx.load(tmp_path / "model.onnx").graph.initializer
    halves = [list(constant.dims) for constant in constants if constant.data_type == onnx.TensorProto.FLOAT16]
    assert halves == [[7 * DIM, 48], [48, 40], [40, DIM]]


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(0.5, 3), (10, 90), (0, 0.01)])
def test_the_row_norm_check_is_built_in_or_left_out(tmp_path, bounds):
    checkpoint = random_checkpoint(**SMALL, row_norm=bounds)
    unit = GOOD / np.linalg.norm(GOOD, axis=1, keepdims=True)
    engine = exported_engine(checkpoint, tmp_path)
    for norm in filter(None, (bounds[0] * 0.99, bounds[1] * 1.01)):
        with pytest.raises(TemplateError, match="template 1 has a mean row norm"):
            engine.aggregate([unit * bounds[1] * 0.99, unit * norm], role="probe")
    with pytest.raises(InputError, match="check_row_norm=False"):
        Engine.load(tmp_path / "model.onnx", check_row_norm=False)
    result = exported_engine(checkpoint, tmp_path, check_row_norm=False).aggregate([unit * 100], role="probe")
    assert_matches_oracle(result, checkpoint, [unit * 100], "probe")


def test_foreign_damaged_and_newer_files_are_refused(path, tmp_path, checkpoint, monkeypatch):
    good, bad = path.read_bytes(), tmp_path / "bad.onnx"
    flipped = bytearray(good)
    flipped[len(good) // 2] ^= 1
    foreign = onnx.helper.make_model(onnx.GraphProto()).SerializeToString()
    monkeypatch.setattr("conan_engine.backends.labels.FORMAT", "conan-engine-export/2")
    newer = export_onnx(checkpoint, bad).path.read_bytes()
    monkeypatch.undo()
    for contents, message in [
        (b"", "not written by"),
        (foreign, "not written by"),
        (good[:-1000], "damaged"),
        (flipped, "damaged"),
        (newer, "upgrade"),
    ]:
        bad.write_bytes(contents)
        with pytest.raises(CheckpointError, match=message):
            Engine.load(bad)
    with pytest.raises(InputError, match="has fp32 built in"):
        Engine.load(path, precision="fp16")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda folded: {"probe_bias": folded.probe_bias * np.float32(1.01)},
        lambda folded: {"statistics": (0, 1, 2, 3, 1, 5)},
        lambda folded: {"attention": dataclasses.replace(folded.attention, queries=folded.attention.queries[::-1])},
        lambda folded: {"fingerprint": 1},
        lambda folded: {"row_norm": (5.0, 6.0)},
    ],
    ids=["probe bias", "min for mode", "roles swapped", "fingerprint", "refuses"],
)
def test_a_wrong_graph_never_replaces_the_file(checkpoint, tmp_path, monkeypatch, mistake):
    folded = fold(checkpoint)
    monkeypatch.setattr(exporter, "fold", lambda *_, **__: dataclasses.replace(folded, **mistake(folded)))
    (target := tmp_path / "model.onnx").write_text("before")
    with pytest.raises(VerificationError):
        export_onnx(checkpoint, target)
    assert target.read_text() == "before" and list(tmp_path.iterdir()) == [target]


@pytest.mark.slow
def test_onnx_runtime_is_loaded_with_its_telemetry_off():
    watch = (
        "import os, sys\n"
        "def hook(event, args):\n"
        "    if event == 'import' and args[0].startswith('onnxruntime'):\n"
        "        print(os.environ.get('ORT_DISABLE_TELEMETRY'), flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(hook)\n"
        "import conan_export.onnx, conan_engine.backends.onnx"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", watch], env=environment, text=True) == "1\n"
