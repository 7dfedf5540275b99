"""The whole CUDA backend, host code and kernels, against the oracle in Triton-lang's interpreter."""

import dataclasses
import functools
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import interpreter

from conan_engine import Cause, UnavailableError
from conan_engine.backends import cuda as backend
from conan_engine.backends.cuda import graphs, inputs
from conan_engine.result import refuse_first
from conan_kernels.cuda import multipass, ragged
from helpers import cases, oracle
from helpers.interpreter import InterpretedGpu, as_if_on_gpu, interpreted_engine
from helpers.support import alternating_roles, assert_statistics_match, faces, hard_templates, random_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="with a GPU, the kernels run on it instead"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, for the infinite padding
]

SMALL = {"dim": 32, "hidden": [40, 24]}


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Spares the interpreter work that changes no result, which is nearly half of its time."""
    builder, numpy_type = interpreter.interpreter_builder, functools.cache(interpreter._get_np_dtype)
    # It computes the overflow checks even though it asserts them only in debug mode.
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar),
    )
    # It patches the language again for each call of a device function, though the launch has done so.
    call = interpreter.InterpretedFunction.__call__

    def call_patched(function, *arguments, **options):
        if function.fn.__module__.startswith("conan_kernels"):
            return function.rewrite()(*arguments, **options)
        return call(function, *arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_patched)


def interpreted_statistics(templates, warp=32):
    found, status = backend.statistics_on(InterpretedGpu(warp), as_if_on_gpu([torch.tensor(x) for x in templates]))
    refuse_first(status)
    return found


def check(engine, checkpoint, templates, result=None):
    roles = alternating_roles(len(templates))
    result = result or engine.aggregate(templates, role=roles)
    answers = cases.oracle_answers(checkpoint, templates, roles)
    cases.assert_answers(result, answers, cases.VECTOR_BOUNDS[engine.precision])


def random_templates(lengths, dim=32):
    rng = np.random.default_rng(0)
    return [faces(rng, length, dim) for length in lengths]


@pytest.fixture
def short_tiles(monkeypatch):
    """Templates count as long from 65 rows on, as the real 1,025 takes the interpreter ten seconds."""
    for module in (ragged, backend, graphs):
        monkeypatch.setattr(module, "LARGEST_TILE", 64)
    monkeypatch.setattr(graphs, "LONG_ROWS", 256)
    monkeypatch.setattr(ragged, "SEGMENT", 32)


def test_statistics_around_every_tile_in_one_launch():
    lengths = [1, 2, 3, *(2**power + step for power in range(3, 11) for step in (-1, 0, 1))][:-1]
    rng = np.random.default_rng(0)
    templates = [(rng.integers(0, length, (length, 2)) / 64).astype(np.float32) for length in lengths]
    assert_statistics_match(interpreted_statistics(templates), templates)


@pytest.mark.parametrize(("length", "dim"), [(5, 128), (14, 192), (32, 512), (150, 21)])
def test_statistics_of_hard_values(length, dim):
    templates = list(hard_templates(np.random.default_rng(0), length, dim).values())
    assert_statistics_match(interpreted_statistics(templates, warp=256), templates)


@given(length=st.integers(1, 300), distinct=st.integers(1, 300), seed=st.integers(0, 999))
@settings(max_examples=15)
def test_statistics_of_any_ties(length, distinct, seed):
    rng = np.random.default_rng(seed)
    templates = [rng.choice(rng.normal(size=distinct).astype(np.float32), (length, 16))]
    assert_statistics_match(interpreted_statistics(templates, warp=256), templates)


@given(length=st.integers(33, 40_000), seed=st.integers(0, 999))
def test_the_passes_sort_any_length(length, seed):
    """The schedule and the kernel's indexing, in NumPy, for lengths that the interpreter can't reach."""
    size = 1 << (length - 1).bit_length()
    rows = np.concatenate([np.random.default_rng(seed).random(length), np.full(size - length, np.inf)])
    for gap, mirror in [(1, 0), *multipass.merge_passes(length)]:
        indices = np.arange(size).reshape(-1, 32, gap)
        indices[:, 16:] = indices[:, 16:, :: -1 if mirror else 1]
        rows[indices] = np.sort(rows[indices], axis=1)
    assert (rows[:-1] <= rows[1:]).all()


def test_statistics_of_long_templates(short_tiles):
    rng = np.random.default_rng(0)
    templates = [*hard_templates(rng, 70, 3).values(), faces(rng, 5, 3), hard_templates(rng, 200, 3)["heavy ties"]]
    assert_statistics_match(interpreted_statistics(templates, warp=128), templates)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("lengths", [[1], [3, 40], [1, 2, 9, 17, 70]], ids=["one", "few", "many"])
def test_engine(precision, lengths):
    checkpoint = random_checkpoint(**SMALL)
    check(interpreted_engine(checkpoint, precision), checkpoint, random_templates(lengths))


def test_engine_at_the_paper_preset():
    checkpoint = random_checkpoint(hidden=[2048, 2048])
    check(interpreted_engine(checkpoint), checkpoint, random_templates([2, 32, 11], 512))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_engine_on_hard_values(precision):
    checkpoint = random_checkpoint(**SMALL)
    templates = list(hard_templates(np.random.default_rng(0), 12, 32).values())
    # A variance of 1e10 is far past float16's range, and 1e-10 far below it.
    templates += [templates[0] * np.float32(scale) for scale in (1e6, 1e-4)]
    check(interpreted_engine(checkpoint, precision), checkpoint, templates)


@pytest.mark.parametrize(
    "changes",
    [
        {"dim": 15, "heads": 3, "hidden": [7]},
        {"heads": 8, "hidden": [], "negative_slope": 0.0},
        {"pool_unit_rows": True, "temperature": 0.5},
        {"summary": ["token"]},
        {"summary": ["attention", "var", "median"]},
        {"summary": list(oracle.PARTS[1:])},
    ],
    ids=str,
)
def test_engine_settings(changes):
    checkpoint = random_checkpoint(**{**SMALL, **changes})
    check(interpreted_engine(checkpoint), checkpoint, random_templates([1, 6, 19], checkpoint.config.dim))


def test_engine_past_the_largest_tile():
    checkpoint = random_checkpoint(dim=8, hidden=[16])
    templates = [rows.astype(np.float16).astype(np.float32) for rows in random_templates([1025, 2], 8)]
    check(interpreted_engine(checkpoint, gpu=InterpretedGpu(256, sm_count=2)), checkpoint, templates)


def test_engine_on_long_templates_of_several_buckets(short_tiles):
    checkpoint = random_checkpoint(dim=8, hidden=[16], pool_unit_rows=True)
    check(
        interpreted_engine(checkpoint, gpu=InterpretedGpu(256)), checkpoint, random_templates([200, 3, 65, 270, 128], 8)
    )


def _shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("store", [torch.clone, torch.Tensor.double, _shifted, lambda x: x.mT.contiguous().mT])
def test_tensors_on_the_device_in_every_layout(store):
    checkpoint, templates = random_checkpoint(**SMALL), random_templates([2, 7])
    engine, (padded, lengths) = interpreted_engine(checkpoint), cases.pad(templates)
    for source, counts in [
        ([store(torch.tensor(rows)) for rows in templates], None),
        (store(torch.tensor(padded)), lengths),
        (store(torch.tensor(np.concatenate(templates))), lengths),
    ]:
        read = as_if_on_gpu(source, counts, alternating_roles(2))
        result = engine.run(read).result(read, 0)
        assert isinstance(result.vectors, torch.Tensor)
        check(engine, checkpoint, templates, result)


def test_calls_are_cut_into_batches(monkeypatch):
    monkeypatch.setattr(graphs, "SIZES", (1, 2))
    monkeypatch.setattr(graphs, "LONG_ROWS", 2048)
    monkeypatch.setattr(backend, "HOST_THREADS", 1)  # the interpreter isn't thread-safe
    monkeypatch.setattr(inputs, "STAGED_BYTES", 10 * 32 * 4)
    checkpoint, templates = random_checkpoint(**SMALL), random_templates([3, 1, 2, 25, 4])
    engine = interpreted_engine(checkpoint)
    check(engine, checkpoint, templates)
    read = as_if_on_gpu([torch.tensor(rows) for rows in templates], role=alternating_roles(5))
    check(engine, checkpoint, templates, engine.run(read).result(read, 0))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_pinned_rows_are_staged_only_if_they_need_packing(monkeypatch, dtype):
    monkeypatch.setattr(inputs, "_LARGE_ARRAY_BYTES", 1)
    monkeypatch.setattr(InterpretedGpu, "is_pinned", lambda *_: True)
    staged, stage = [], inputs._staged
    monkeypatch.setattr(inputs, "_staged", lambda *given: staged.append(1) or stage(*given))
    checkpoint, templates = random_checkpoint(**SMALL), [rows.astype(dtype) for rows in random_templates([3, 1])]
    engine, packed = interpreted_engine(checkpoint), np.concatenate(templates)
    packed.flags.writeable = False
    for source, lengths, is_packed in (
        (templates, None, True),
        (packed, [3, 1], True),
        (np.asfortranarray(packed), [3, 1], False),
        (cases.pad(templates)[0].astype(dtype), [3, 1], False),
    ):
        staged.clear()
        check(engine, checkpoint, templates, engine.aggregate(source, lengths=lengths, role=alternating_roles(2)))
        assert bool(staged) == (dtype is np.float64 or not is_packed)


@pytest.mark.parametrize("lengths", [[3], [3, 1, 2]])
def test_each_layer_has_its_own_precision(lengths):
    def error(float32_layers):
        checkpoint = random_checkpoint(dim=32, hidden=[16], float32_layers=float32_layers)
        half, full = (interpreted_engine(checkpoint, one) for one in ("fp16", "fp32"))
        return np.abs(half.aggregate(templates, role=0).vectors - full.aggregate(templates, role=0).vectors).max()

    templates = random_templates(lengths)
    assert 0 < error([0]) < 2e-3 and 0 < error([1]) < 2e-3 and error([0, 1]) == 0


def test_a_graph_forgets_the_call_before():
    checkpoint = random_checkpoint(**SMALL)
    engine = interpreted_engine(checkpoint)
    larger = engine.aggregate(random_templates([4] * 6), role=alternating_roles(6))
    check(engine, checkpoint, random_templates([2, 1, 3]))
    check(engine, checkpoint, random_templates([4] * 6), larger)


def test_bad_values_get_their_status_and_spoil_no_other():
    checkpoint, rng = random_checkpoint(**SMALL, **cases.STRICT), np.random.default_rng(0)
    good = random_templates([5])
    templates = [*good, *(make(rng, 32) for make, _ in cases.SPOILED.values())]
    outputs = interpreted_engine(checkpoint).run(as_if_on_gpu([torch.tensor(rows) for rows in templates]))
    assert outputs.status.tolist() == [Cause.OK, *(cause for _, cause in cases.SPOILED.values())]
    [(vector, _)] = cases.oracle_answers(checkpoint, good, ["probe"])
    assert np.linalg.norm(outputs.vectors[0].numpy() - vector) <= 1e-5


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("length", [3, 64, 70])
def test_statistics_refuse_what_is_not_finite(short_tiles, value, length):
    [rows] = random_templates([length], 2)
    rows[length // 2, 1] = value
    with pytest.raises(ValueError, match="template 0 holds NaN"):
        interpreted_statistics([rows], warp=64)


def test_a_context_that_overflows_is_refused():
    checkpoint = random_checkpoint(**SMALL)
    for name in ("mlp.0.weight", "mlp.1.weight"):
        checkpoint.tensors[name] *= np.float32(1e25)
    for lengths in ([3], [3, 3, 3]):
        outputs = interpreted_engine(checkpoint).run(as_if_on_gpu([torch.tensor(x) for x in random_templates(lengths)]))
        assert set(outputs.status.tolist()) == {Cause.OVERFLOW}


def test_a_zero_row_in_one_segment_of_a_long_template_gets_zeros(short_tiles):
    checkpoint, (long, short) = random_checkpoint(**SMALL), random_templates([100, 3])
    long[70] = 0
    read = as_if_on_gpu([torch.tensor(rows) for rows in (long, short)])
    result = interpreted_engine(checkpoint).run(read).result(read, 0, strict=False)
    assert result.status.tolist() == [Cause.ZERO_ROW, 0]
    cases.assert_answers(
        result, [(np.zeros(32), np.zeros(100)), *cases.oracle_answers(checkpoint, [short], ["probe"])], 1e-5
    )


def test_a_pickle_holds_the_checkpoint_and_no_address(monkeypatch):
    checkpoint = random_checkpoint(**SMALL)
    pickled = pickle.dumps(interpreted_engine(checkpoint, "fp16"))
    with pytest.raises(UnavailableError, match="no NVIDIA GPU"):
        pickle.loads(pickled)
    monkeypatch.setattr(backend, "why_cuda_is_unusable", lambda: None)
    monkeypatch.setattr(backend, "gpu", lambda index: InterpretedGpu(warp=1024))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    engine = pickle.loads(pickled)
    assert engine.precision == "fp16"
    check(engine, checkpoint, random_templates([2, 5]))
