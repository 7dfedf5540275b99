"""The CPU kernels' results. This file also runs with each other instruction set: see test_cpu_runtime.py."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from conan_engine import Cause, Engine, TemplateError, statistics
from conan_engine.templates import Templates
from conan_kernels.cpu import program, schedule
from conan_kernels.cpu.records import JOB
from conan_kernels.cpu.sorting import merge_exchange
from helpers import cases
from helpers.support import assert_statistics_match, faces, hard_templates


@pytest.mark.parametrize("size", range(2, 17))
def test_the_network_sorts_every_input_of_zeros_and_ones(size):
    wires = [np.arange(1 << size) >> bit & 1 for bit in range(size)]
    for low, high in merge_exchange(size):
        wires[low], wires[high] = wires[low] & wires[high], wires[low] | wires[high]
    assert (np.diff(wires, axis=0) >= 0).all()


def test_statistics_at_every_length_to_300():
    rng = np.random.default_rng(0)
    templates = [rng.integers(0, 2 * length, (length, 17)).astype(np.float32) for length in range(1, 301)]
    assert_statistics_match(statistics(templates), templates)


@pytest.mark.parametrize("length", [511, 513, 1025, 2047, 4097, 5000, 12_345, 32_769, 65_536])
def test_statistics_of_long_templates(length):
    rng = np.random.default_rng(length)
    shuffled = rng.integers(0, length, (length, 17)).astype(np.float32)
    shuffled[:, 1], shuffled[:, 2] = np.sort(shuffled[:, 1]), np.sort(shuffled[:, 2])[::-1]
    assert_statistics_match(statistics([shuffled]), [shuffled])


@pytest.mark.parametrize("length", [1, 2, 15, 32, 33, 1000, 20_000])
def test_statistics_of_hard_values(length):
    templates = list(hard_templates(np.random.default_rng(0), length, 32).values())
    assert_statistics_match(statistics(templates), templates)


@pytest.mark.parametrize("dim", [1, 3, 8, 31, 128, 192, 513])
def test_statistics_at_any_dimension(dim):
    templates = [faces(np.random.default_rng(dim), length, dim) for length in (1, 6, 40, 300)]
    padded, lengths = cases.pad(templates)
    assert_statistics_match(statistics(padded, lengths=lengths), templates)


@given(arrays.arrays(np.float32, st.tuples(st.integers(1, 150), st.just(5)), elements=st.floats(-1e6, 1e6, width=32)))
def test_statistics_of_any_values(rows):
    rows[np.abs(rows) < 1e-30] = 0  # a subnormal mean has no relative accuracy
    assert_statistics_match(statistics([rows]), [rows])


def test_statistics_of_nothing_and_of_zeros():
    assert statistics([]).shape[:2] == (0, 6)
    np.testing.assert_array_equal(statistics(np.zeros((2, 3, 4))), np.zeros((2, 6, 4)))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("settings", [{"dim": 128}, {"dim": 75, "heads": 3, "hidden": [700, 33]}], ids=["128", "75"])
def test_a_result_is_bit_for_bit_the_same_in_any_batch(model_file, settings, precision):
    path, checkpoint = model_file(**settings)
    engine = Engine.load(path, "cpu", precision)
    templates, roles = cases.case("around short tiles", checkpoint.config.dim)
    whole = engine.aggregate(templates, role=roles)
    cases.assert_answers(whole, cases.expected(checkpoint, "around short tiles"), cases.VECTOR_BOUNDS[precision])
    for count in range(1, 8):  # each height of tile
        last = engine.aggregate(templates[-count:], role=roles[-count:])
        np.testing.assert_array_equal(last.vectors, whole.vectors[-count:])
        np.testing.assert_array_equal(last.weights[-1], whole.weights[-1])


def run_and_count_shards(engine, templates, threads):
    """The outputs of a batch that is one job, and the number of its shards."""
    shards, run_job = set(), schedule.run_job

    def watch(job, worker):
        shards.add(ctypes.c_int64.from_address(job + JOB.fields["shards"][1]).value)
        run_job(job, worker)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "run_job", watch)
        patch.setattr(program, "THREADS", threads)
        patch.setattr(program, "_WORK_PER_THREAD", 1)
        return engine.run(templates), *shards


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(400, 700), st.integers(1, 3), st.sampled_from(["fp32", "int8"]))
def test_shards_give_the_bits_of_small_batches(model_file, seed, count, threads, precision):
    engine, rng = Engine.load(model_file(dim=32, **cases.STRICT)[0], "cpu", precision), np.random.default_rng(seed)
    templates = [faces(rng, rng.integers(1, 20), 32).astype(rng.choice(["f2", "f4"])) for _ in range(count)]
    odd = [faces(rng, 130, 32), *(make(rng, 32) for make, _ in cases.SPOILED.values())]  # the first has two segments
    for index, rows in zip(rng.permutation(count), odd, strict=False):
        templates[index] = rows
    batch = Templates.read(templates, None, rng.integers(0, 2, count), 32)
    found, shards = run_and_count_shards(engine, batch, threads)
    parts = [engine.run(part) for _, part in batch.chunks(10_000, 20)]
    assert shards and found.status.any()
    for name in ("vectors", "weights", "status"):
        np.testing.assert_array_equal(getattr(found, name), np.concatenate([getattr(one, name) for one in parts]))


def test_a_batch_with_one_very_long_template_has_no_shards(model_file):
    """As a shard, it would be left to one thread."""
    engine, rng = Engine.load(model_file(dim=32)[0], "cpu"), np.random.default_rng(0)
    templates = [faces(rng, length, 32) for length in [*[2] * 200, 100_000]]
    assert run_and_count_shards(engine, Templates.read(templates, None, "probe", 32), 2)[1] == 0
    assert run_and_count_shards(engine, Templates.read(templates[:-1], None, "probe", 32), 2)[1] == 8


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_refused_template_gets_its_status_and_zeros(model_file, precision):
    engine = Engine.load(model_file(dim=32, **cases.STRICT)[0], "cpu", precision)
    rng = np.random.default_rng(0)
    outputs = engine.run(Templates.read([make(rng, 32) for make, _ in cases.SPOILED.values()], None, "probe", 32))
    assert list(map(Cause, outputs.status)) == [cause for _, cause in cases.SPOILED.values()]
    assert not outputs.vectors.any() and not outputs.weights.any()


def test_every_float16_value_is_widened_exactly():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = values[np.isfinite(values)].reshape(-1, 1, 64)
    np.testing.assert_array_equal(statistics(finite)[:, 0], finite[:, 0])
    for bad in (np.inf, -np.inf, np.nan):
        with pytest.raises(TemplateError, match="NaN, infinity"):
            statistics(np.full((1, 2, 16), bad, np.float16))


@pytest.mark.parametrize("settings", [{"dim": 128}, {"dim": 75, "heads": 3, "hidden": [700, 33]}], ids=["128", "75"])
def test_float16_rows_give_the_same_bits_as_their_float32_copy(model_file, settings):
    engine, rng = Engine.load(model_file(**settings)[0], "cpu"), np.random.default_rng(0)
    halves = [faces(rng, length, settings["dim"]).astype(np.float16) for length in (1, 33, 128, 129, 1000)]
    misaligned = np.append(np.float16(0), halves[3])[1:].reshape(halves[3].shape)
    mixed_types = [halves[1], faces(rng, 5, settings["dim"])]
    for templates in (halves, halves[-1:], [np.asfortranarray(halves[3])], [misaligned], mixed_types):
        padded, lengths = cases.pad(templates)
        expected = engine.aggregate([rows.astype(np.float32) for rows in templates], role="probe")
        found = [engine.aggregate(templates, role="probe")]
        if templates is not mixed_types:
            found.append(engine.aggregate(padded.astype(np.float16), lengths=lengths, role="probe"))
        for result in found:
            np.testing.assert_array_equal(result.vectors, expected.vectors)
            np.testing.assert_array_equal(result.weights.packed, expected.weights.packed)
