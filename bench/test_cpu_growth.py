"""How one template's time and memory grow with its rows."""

import tracemalloc

import numpy as np
import pytest

from conan_engine import Engine
from scoreboard import GROWTH, GROWTH_LENGTHS


@pytest.fixture(scope="module")
def longest():
    return np.random.default_rng(0).random((GROWTH_LENGTHS[-1], 512), np.float32)


@pytest.mark.parametrize("length", GROWTH_LENGTHS)
def test_time(measure, preset_file, longest, length):
    engine = Engine.load(preset_file("paper")[0], "cpu")
    measure(GROWTH, f"{length:,} rows", 1, lambda: engine.aggregate([longest[:length]], role="probe"))


@pytest.mark.parametrize("kind", ["float32", "float16"])
def test_memory(scoreboard, preset_file, longest, kind):
    """The kernels allocate nothing, so tracing NumPy sees it all."""
    engine, rows = Engine.load(preset_file("paper")[0], "cpu"), longest.astype(kind, copy=False)
    tracemalloc.start()
    try:
        weights = engine.aggregate([rows], role="probe").weights[0]
        scoreboard.memory[kind] = tracemalloc.get_traced_memory()[1] / rows.nbytes
    finally:
        tracemalloc.stop()
    assert weights.sum() == pytest.approx(1, abs=1e-4)
