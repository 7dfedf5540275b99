"""What every backend refuses, and that a refused template spoils no other."""

import re
from dataclasses import replace

import numpy as np
import pytest

from conan_engine import Cause, CheckpointError, Engine, InputError, TemplateError, statistics
from conan_engine.templates import Templates
from helpers import cases
from helpers.support import alternating_roles, faces, on_host

DIM = 128
every_backend = pytest.mark.parametrize("backend", cases.BACKENDS)


@pytest.fixture
def strict(model_file, backend):
    path, checkpoint = model_file(dim=DIM, **cases.STRICT)
    return cases.engine_for(path, *backend), checkpoint


@pytest.fixture
def edited(model_file, backend, tmp_path):
    """edited({tensor: factor}) -> an Engine. An export can't be verified with such weights, so none is made."""
    if backend[0] == "onnx":
        pytest.skip("export refuses such a checkpoint")

    def make(factors):
        checkpoint = model_file(dim=DIM)[1]
        scaled = {name: checkpoint.tensors[name] * np.float32(factor) for name, factor in factors.items()}
        replace(checkpoint, tensors=checkpoint.tensors | scaled).save(tmp_path / "model.safetensors")
        return Engine.load(tmp_path / "model.safetensors", *backend)

    return make


def status_of(engine, templates, role):
    return engine.run(Templates.read(templates, None, role, DIM)).status.tolist()


def good(length=5):
    return faces(np.random.default_rng(length), length, DIM)


@every_backend
@pytest.mark.parametrize("role", ["probe", "gallery"])
@pytest.mark.parametrize("name", cases.SPOILED)
def test_bad_values_are_refused_by_index_and_cause(strict, name, role):
    templates, cause = cases.spoiled_batch(name, DIM)
    with pytest.raises(ValueError, match=r"^template 2 ") as raised:
        strict[0].aggregate(templates, role=role)
    assert (raised.value.template, raised.value.cause) == (2, cause)
    assert not re.search(r"\d\.\d{3}", str(raised.value)), "no value from a row"


@every_backend
def test_refused_templates_spoil_no_other(strict, backend):
    engine, checkpoint = strict
    rng = np.random.default_rng(0)
    templates = [rows for make, _ in cases.SPOILED.values() for rows in (make(rng, DIM), make(rng, DIM), good())]
    roles = alternating_roles(len(templates))
    read = Templates.read(templates, None, roles, DIM)
    outputs = engine.run(read)
    assert outputs.status.tolist() == [code for _, cause in cases.SPOILED.values() for code in (cause, cause, 0)]
    vectors, weights = on_host(outputs.vectors), on_host(outputs.weights)
    bound = cases.VECTOR_BOUNDS[backend[1]]
    expected = cases.oracle_answers(checkpoint, templates[2::3], roles[2::3])
    for index, (vector, own_weights) in zip(range(2, len(templates), 3), expected, strict=True):
        assert np.linalg.norm(vectors[index] - vector) <= bound
        assert np.abs(weights[read.offsets[index] : read.offsets[index + 1]] - own_weights).max() <= bound


@every_backend
def test_a_call_that_isnt_strict_gives_each_template_its_status(strict, backend):
    cases.check_lenient(*strict, backend[1])


@every_backend
def test_zero_padding_without_lengths_is_refused(strict):
    padded, lengths = cases.pad([good(9), good(2)], fill=0, extra=0)
    with pytest.raises(TemplateError, match=r"template 1 has an all-zero row.*lengths"):
        strict[0].aggregate(padded, role="probe")
    assert not strict[0].aggregate(padded, lengths=lengths, role="probe").status.any()


@every_backend
def test_a_wrong_scale_is_explained(strict):
    rows = 140 * good() / np.linalg.norm(good(), axis=1, keepdims=True)
    with pytest.raises(TemplateError, match=r"the norm is 140, and the range is 0\.1 to 50\. .*check_row_norm=False"):
        strict[0].aggregate([rows], role="probe")
    with pytest.raises(TemplateError, match=r"is int8, .* - zero_point\) \* scale"):
        strict[0].aggregate([rows.astype(np.int8)], role="probe")


@every_backend
@pytest.mark.parametrize("name", cases.MALFORMED)
def test_malformed_calls_are_refused_by_index_and_cause(strict, name):
    call, cause = cases.MALFORMED[name]
    with pytest.raises(TemplateError) as raised:
        strict[0].aggregate(**call(good()))
    assert (raised.value.template, raised.value.cause) == (1, cause)


@every_backend
def test_the_cause_listed_first_wins(strict):
    cancelling = np.concatenate([good(), -good()])
    with_nan = np.zeros((3, DIM), np.float32)
    with_nan[1, 1] = np.nan
    found = status_of(strict[0], [with_nan, cancelling * 1e8, cancelling * 1e-8, cancelling * 1e3], "probe")
    assert found == [Cause.MAGNITUDE, Cause.MAGNITUDE, Cause.VANISHING, Cause.ROW_NORM]


@every_backend
def test_float64_beyond_float32_is_refused_without_a_warning(strict, recwarn):
    assert status_of(strict[0], [good(), good().astype(np.float64) * 1e300], "probe") == [0, Cause.MAGNITUDE]
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


@every_backend
def test_the_first_refusal_is_named_by_its_place_in_the_whole_call(strict):
    rows = np.repeat(good(2)[None], 5000, axis=0)
    rows[[4321, 4900], 1, 7] = np.nan
    with pytest.raises(TemplateError, match="template 4321 "):
        strict[0].aggregate(rows, role="gallery")


@every_backend
def test_values_at_the_bounds_are_accepted(model_file, backend):
    path, checkpoint = model_file(dim=DIM)
    engine = cases.engine_for(path, *backend)
    faint = np.zeros((3, DIM), np.float32)
    faint[:, 0] = np.nextafter(np.float32(1e-6), np.float32(1))
    strong = good() / np.abs(good()).max() * np.float32(1e6)
    if backend[1] == "fp16" and status_of(engine, [strong], "probe") == [Cause.OVERFLOW]:
        strong = good()
    templates, roles = [faint, faint, strong, strong], alternating_roles(4)
    expected = cases.oracle_answers(checkpoint, templates, roles)
    cases.assert_answers(engine.aggregate(templates, role=roles), expected, cases.VECTOR_BOUNDS[backend[1]])


@every_backend
def test_the_row_norm_is_a_mean_and_its_check_can_be_turned_off(model_file, strict, backend):
    uneven = good(10)
    uneven[0] *= 100
    uneven[1] /= 1000
    assert status_of(strict[0], [uneven, good() * 100], "gallery") == [0, Cause.ROW_NORM]
    lenient = cases.engine_for(model_file(dim=DIM, **cases.STRICT)[0], *backend, check_row_norm=False)
    assert status_of(lenient, [good() * 100, good() / 100], "gallery") == [0, 0]


@every_backend
def test_an_overflowing_context_is_refused(edited):
    engine = edited({f"mlp.{i}.weight": 1e15 for i in range(3)})
    assert status_of(engine, [good(), good(1)], ["probe", "gallery"]) == [Cause.OVERFLOW] * 2


@every_backend
def test_an_overflowing_vector_is_refused(edited):
    engine = edited({"probe.weight": 1e38})
    assert status_of(engine, [good() * 1e3] * 2, ["probe", "gallery"]) == [Cause.OVERFLOW, 0]


@every_backend
def test_a_probe_layer_that_leaves_nothing_is_refused(edited):
    engine = edited({"probe.weight": 0, "probe.bias": 0})
    assert status_of(engine, [good()] * 2, ["probe", "gallery"]) == [Cause.CANCELLED, 0]


@pytest.mark.parametrize("name", [name for name, (_, cause) in cases.SPOILED.items() if cause == Cause.MAGNITUDE])
def test_statistics_refuses_bad_magnitudes(name):
    with pytest.raises(TemplateError) as raised:
        statistics(cases.spoiled_batch(name, DIM)[0])
    assert (raised.value.template, raised.value.cause) == (2, Cause.MAGNITUDE)


def test_role_has_no_default(model_file):
    with pytest.raises(TypeError, match="role"):
        Engine.load(model_file(dim=DIM)[0], "cpu").aggregate([good()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tpu"}, "unknown backend 'tpu'"),
        ({"backend": "onnx"}, "export the checkpoint as onnx"),
        ({"backend": "cpu", "precision": "fp16"}, "choose from fp32, int8"),
    ],
)
def test_a_choice_that_cant_run_is_an_error(model_file, options, message):
    with pytest.raises(InputError, match=message):
        Engine.load(model_file(dim=DIM)[0], **options)


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(CheckpointError, match="no such file"):
        Engine.load(tmp_path / "model.safetensors")
