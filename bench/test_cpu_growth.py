"""How one template's time grows with its rows, and how soon a new process gives its first answer."""

import os
import subprocess
import sys

import numpy as np
import pytest

from conan_engine import Engine
from conan_engine.config import PRESETS

FIRST_ANSWER = """
import sys, numpy
from conan_engine import Engine
Engine.load(sys.argv[1], "cpu", sys.argv[2]).aggregate([numpy.ones((8, 512))], role="probe")
"""


@pytest.mark.parametrize("length", [10, 105, 1049, 10_486, 104_858, 1_048_576])
def test_growth(measure, preset_file, length):
    engine = Engine.load(preset_file("paper")[0], "cpu")
    rows = np.random.default_rng(0).random((1, length, 512), np.float32)
    measure("paper: one long template", f"{length:,} rows", 1, lambda: engine.aggregate(rows, role="probe"))


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "uncached"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("preset", PRESETS)
def test_start(measure, preset_file, tmp_path_factory, preset, precision, cached):
    line = [sys.executable, "-c", FIRST_ANSWER, preset_file(preset)[0], precision]

    def start():
        cache = {} if cached else {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
        subprocess.run(line, env=os.environ | cache, check=True)

    measure("a new process's first answer", f"{preset} {precision}, {'cached' if cached else 'uncached'}", 1, start)
