"""Every backend against the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import Engine
from conan_engine.templates import Templates
from helpers import cases, oracle
from helpers.support import alternating_roles, faces, on_host

pytestmark = pytest.mark.parametrize("backend", cases.BACKENDS)

SMALL = {"dim": 128}
SETTINGS = {
    "paper": {"hidden": [2048, 2048]},
    "D = 1024": {"dim": 1024, "hidden": [64]},
    "D = 75": {"dim": 75, "heads": 3, "hidden": [50, 33]},
    "D = 5": {"dim": 5, "heads": 1, "hidden": [40]},
    "16 heads": {**SMALL, "heads": 16},
    "no hidden layer": {**SMALL, "hidden": []},
    "four hidden layers": {**SMALL, "hidden": [96, 600, 31, 64]},
    "ReLU": {**SMALL, "negative_slope": 0.0},
    "a steep negative slope": {**SMALL, "negative_slope": 1.5},
    "a layer in float32": {**SMALL, "hidden": [48, 40], "float32_layers": [1]},
    "unit rows": {**SMALL, "pool_unit_rows": True},
    "a high temperature": {**SMALL, "temperature": 2.0},
    "no attention": {**SMALL, "summary": list(oracle.PARTS[1:])},
    "no token": {**SMALL, "summary": ["attention", "mean", "median"]},
    "odd D without attention": {"dim": 75, "heads": 3, "summary": ["min", "var"]},
    **{f"only {part}": {**SMALL, "summary": [part]} for part in oracle.PARTS},
}


@pytest.fixture
def load(model_file, backend):
    """load(**settings) -> (Engine, Checkpoint)"""

    def load(**settings):
        path, checkpoint = model_file(**settings)
        return cases.engine_for(path, *backend), checkpoint

    return load


def mixed(dim, lengths=(1, 2, 3, 8, 17, 33, 33, 140)):
    rng = np.random.default_rng(1)
    return [faces(rng, length, dim) for length in lengths], alternating_roles(len(lengths))


def answers(result):
    return list(zip(on_host(result.vectors), map(on_host, result.weights), strict=True))


@pytest.mark.parametrize("name", [name for name in cases.CASES if name != "real rows"])
def test_case(load, backend, name):
    cases.check(*load(**SMALL), name, backend[1])


@pytest.mark.parametrize("name", ["1, 2 and 3 rows", "around short tiles", "heavy ties", "large offset"])
@pytest.mark.parametrize("dim", [192, 512])
@pytest.mark.slow
def test_case_at_other_dimensions(load, backend, dim, name):
    cases.check(*load(dim=dim), name, backend[1])


@pytest.mark.parametrize("preset", [{"dim": 512}, SETTINGS["paper"]], ids=["compact", "paper"])
@pytest.mark.slow
def test_real_rows(load, backend, preset):
    cases.check(*load(**preset), "real rows", backend[1])


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_settings(load, backend, name):
    engine, checkpoint = load(**SETTINGS[name])
    templates, roles = mixed(checkpoint.config.dim)
    templates[3] = (np.round(templates[3] * 16) / 16).astype(np.float32)  # ties, so that mode isn't min
    templates[4][::2] *= 3
    templates[4][1] *= 1e-9
    expected = cases.oracle_answers(checkpoint, templates, roles)
    cases.assert_answers(engine.aggregate(templates, role=roles), expected, cases.VECTOR_BOUNDS[backend[1]])


@pytest.mark.slow
def test_float32_layers_are_as_exact_at_every_precision(load, backend):
    engine, checkpoint = load(**SMALL, hidden=[48, 40], float32_layers=[0, 1, 2])
    templates, roles = mixed(checkpoint.config.dim)
    cases.assert_answers(
        engine.aggregate(templates, role=roles), cases.oracle_answers(checkpoint, templates, roles), 1e-5
    )


@pytest.mark.parametrize("fill", [np.nan, np.inf, -3e38, 0.0])
def test_padding_is_ignored(load, backend, fill):
    cases.check_padding(*load(**SMALL), backend[1], fill)


def test_eight_threads(load, backend):
    cases.check_threads(*load(**SMALL), backend[1])


def _unaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _tensor(array):
    return pytest.importorskip("torch").tensor(array, requires_grad=True)


STORAGES = {
    "float32": np.copy,
    "float16": lambda array: array.astype(np.float16),
    "float64": lambda array: array.astype(np.float64),
    "big-endian": lambda array: array.astype(">f4"),
    "Fortran order": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "unaligned": _unaligned,
    "read-only": _read_only,
    "torch": _tensor,
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dim", [128, 75])
def test_every_form_of_input_gives_the_same(load, backend, dim, storage):
    engine, _ = load(**(SMALL if dim == 128 else SETTINGS["D = 75"]))
    templates, roles = mixed(dim)
    templates = [rows.astype(np.float16).astype(np.float32) for rows in templates]
    expected, bound = answers(engine.aggregate(templates, role=roles)), cases.INVARIANCE_BOUNDS[backend[1]]
    padded, lengths = cases.pad(templates)
    store = STORAGES[storage]
    codes = np.repeat(np.arange(len(roles)) % 2, 2)[::2]
    for result in (
        engine.aggregate([store(rows) for rows in templates], role=roles),
        engine.aggregate(store(padded), lengths=lengths, role=codes),
        engine.aggregate(store(np.concatenate(templates)), lengths=lengths.tolist(), role=codes[:, None]),
    ):
        cases.assert_answers(result, expected, bound)
    cases.assert_answers(engine.aggregate([store(templates[4])], role="probe"), expected[4:5], bound)
    cases.assert_answers(engine.aggregate(store(np.stack(templates[5:7])), role=roles[5:7]), expected[5:7], bound)


def test_joined_batches_give_the_same(load, backend):
    engine, _ = load(**SMALL)
    templates, roles = mixed(128)
    templates = [rows.astype(np.float16).astype(np.float32) for rows in templates]
    packed = np.concatenate(templates[2:5], dtype=np.float16), [len(rows) for rows in templates[2:5]]
    parts = [(templates[:2], None, roles[:2]), (*packed, roles[2:5]), (*cases.pad(templates[5:]), roles[5:])]
    joined = Templates.join([Templates.read(*part, 128) for part in parts])
    result, expected = engine.run(joined).result(joined, engine.fingerprint), engine.aggregate(templates, role=roles)
    cases.assert_answers(result, answers(expected), cases.INVARIANCE_BOUNDS[backend[1]])


def test_float64_rows_are_rounded_before_the_statistics(load, backend):
    engine, checkpoint = load(**SMALL, summary=["mode"])
    rng = np.random.default_rng(2)
    rows = faces(rng, 12, 128).astype(np.float64)
    rows[:3] = rows.max(0) * (1 + 1e-10 * np.arange(3)[:, None])  # ties only as float32
    expected = cases.oracle_answers(checkpoint, [rows], ["gallery"])
    cases.assert_answers(engine.aggregate([rows], role="gallery"), expected, cases.VECTOR_BOUNDS[backend[1]])


def test_the_input_is_left_as_it_was_and_results_are_kept(load):
    engine, _ = load(**SMALL)
    templates, roles = mixed(128)
    padded, lengths = cases.pad(templates)
    before = padded.copy()
    result = engine.aggregate(padded, lengths=lengths, role=roles)
    kept = result.vectors.copy(), result.weights.packed.copy()
    engine.aggregate(-padded, lengths=lengths, role=roles)
    np.testing.assert_array_equal(padded, before)
    np.testing.assert_array_equal(result.vectors, kept[0])
    np.testing.assert_array_equal(result.weights.packed, kept[1])


@given(lengths=st.lists(st.integers(1, 200), min_size=1, max_size=9), seed=st.integers(0, 99))
def test_row_order_and_batch_mates_change_nothing(load, backend, lengths, seed):
    engine, _ = load(**SMALL)
    rng = np.random.default_rng(seed)
    rows, *mates = (faces(rng, length, 128) for length in lengths)
    role, order = oracle.ROLES[seed % 2], rng.permutation(len(rows))
    [(vector, weights)] = answers(engine.aggregate([rows], role=role))
    # Mates of another scale would show a quantisation scale that templates share.
    batch = [*(mate * np.float32(100) for mate in mates), rows[order]]
    found_vector, found_weights = answers(engine.aggregate(batch, role=[*alternating_roles(len(mates)), role]))[-1]
    assert np.linalg.norm(found_vector - vector) <= cases.INVARIANCE_BOUNDS[backend[1]]
    assert np.abs(found_weights - weights[order]).max() <= cases.INVARIANCE_BOUNDS[backend[1]]


def test_thousands_of_templates_come_back_in_order(load, backend):
    engine, checkpoint = load(**SMALL)
    templates, roles = cases.case("around short tiles", 128)
    expected = cases.expected(checkpoint, "around short tiles")
    chosen = np.random.default_rng(3).integers(0, 18, 5000)
    result = engine.aggregate([templates[i] for i in chosen], role=[roles[i] for i in chosen])
    cases.assert_answers(result, [expected[i] for i in chosen], cases.VECTOR_BOUNDS[backend[1]])


@pytest.mark.parametrize("nothing", [[], np.empty((0, 4, 128), np.float32)], ids=["list", "array"])
def test_no_templates_give_an_empty_result(load, nothing):
    engine, checkpoint = load(**SMALL)
    result = engine.aggregate(nothing, role="probe")
    assert (result.vectors.shape, len(result.weights), result.fingerprint) == ((0, 128), 0, checkpoint.fingerprint)


def test_the_engine_describes_itself(load, backend):
    engine, checkpoint = load(**SMALL)
    assert isinstance(engine, Engine)
    assert (engine.backend, engine.precision) == backend
    assert (engine.config, engine.fingerprint) == (checkpoint.config, checkpoint.fingerprint)
