"""The CPU engine beside its peers and its limits. Every peer's answer is checked, so all do the same work."""

from functools import cache

import numpy as np
import pytest

import peers
from conan_engine import Engine
from conan_engine.config import PRESETS
from conan_export.onnx import export_onnx
from scoreboard import ENGINES, PEERS, mixed_group

LIBRARIES = ("ONNX Runtime", "PyTorch", "NumPy")
BATCHES = (1, pytest.param(16, marks=pytest.mark.grid), "all")
GRID = [
    (batch, length)
    for length in (1, 8, 32, 128, 1024, 8192, 65_536)
    for batch in (1, 16, 256, 4096)
    if batch * length <= 65_536
]
"""(templates, rows in each), up to 128 MiB at D = 512."""


@pytest.fixture(scope="module")
def contender(preset_file):
    @cache
    def make(name, preset, dim=512):
        path, checkpoint = preset_file(preset, dim)
        if name in ENGINES:
            engine = Engine.load(path, "cpu", name.split()[1])

            def call(rows, lengths, roles):
                # One template comes as users pass it. A batch comes packed, as the peers get it.
                if len(lengths) == 1:
                    result = engine.aggregate([rows], role=int(roles[0]))
                else:
                    result = engine.aggregate(rows, lengths=lengths, role=roles)
                return result.vectors, result.weights.packed

            return call
        if name == "ONNX Runtime":
            return peers.OnnxRuntime(export_onnx(checkpoint, path.with_suffix(".onnx")).path)
        if name == "plain PyTorch":
            return peers.Plain(checkpoint)
        return peers.Batched(checkpoint, compiled=name.endswith("compiled"))

    return make


@cache
def grid_rows(dim):
    return (np.random.default_rng(0).standard_normal((65_536, dim), np.float32) + 1) / 32


def some_of(mixed, batch):
    """The first templates; alone, a probe of the probes' median length."""
    rows, lengths, roles = mixed
    if batch == 1:
        lengths, roles = np.array([int(np.median(lengths[roles == 0]))]), np.zeros(1, np.int32)
    elif batch != "all":
        lengths, roles = lengths[:batch], roles[:batch]
    return rows[: lengths.sum()], lengths, roles


def race(measure, contender, group, name, preset, rows, lengths, roles, **options):
    run = contender(name, preset, rows.shape[1])
    answer = measure(group, name, len(lengths), lambda: run(rows, lengths, roles), **options)
    for found, expected in zip(answer, contender(ENGINES[0], preset, rows.shape[1])(rows, lengths, roles), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=5e-2 if name.endswith("int8") else 1e-4)


@pytest.mark.parametrize("name", ENGINES + PEERS)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("preset", PRESETS)
def test_mixed_lengths(measure, contender, mixed, preset, batch, name):
    is_slow = (name, batch) == ("plain PyTorch", "all")
    race(measure, contender, mixed_group(preset, batch), name, preset, *some_of(mixed, batch), brief=is_slow)


@pytest.mark.parametrize("preset", PRESETS)
def test_list_of_arrays(measure, preset_file, mixed, preset):
    rows, lengths, roles = mixed
    engine, templates = Engine.load(preset_file(preset)[0], "cpu"), np.split(rows, np.cumsum(lengths)[:-1])
    name = "engine fp32, given a list"
    measure(mixed_group(preset, "all"), name, len(lengths), lambda: engine.aggregate(templates, role=roles))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("preset", PRESETS)
def test_dense_layers_alone(measure, preset_file, mixed, preset, batch, library):
    _, lengths, _ = some_of(mixed, batch)
    call = peers.dense_alone(preset_file(preset)[1], library, len(lengths))
    measure(mixed_group(preset, batch), f"limit: the MLP alone, {library}", len(lengths), call)


@pytest.mark.parametrize("preset", PRESETS)
def test_memory_copy(measure, mixed, preset):
    rows, lengths, _ = mixed
    measure(mixed_group(preset, "all"), "limit: a copy of the rows", len(lengths), peers.memory_copy(rows))


@pytest.mark.grid
@pytest.mark.parametrize("name", ENGINES + PEERS)
@pytest.mark.parametrize(("batch", "length"), GRID)
@pytest.mark.parametrize("dim", [128, 512])
@pytest.mark.parametrize("preset", PRESETS)
def test_grid(measure, contender, preset, dim, batch, length, name):
    if name == "plain PyTorch" and batch > 256:
        pytest.skip("its time per template is the same as in a smaller batch")
    templates = grid_rows(dim)[: batch * length], np.full(batch, length), np.arange(batch, dtype=np.int32) % 2
    race(measure, contender, f"{preset}, D = {dim}: {batch:,} of {length:,} rows", name, preset, *templates, brief=True)
