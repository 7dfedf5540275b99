"""Whole processes: how soon they start, and the commands on a data file."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import large_files
from conan_engine.config import PRESETS
from conan_engine.synthetic import write_dataset
from scoreboard import START

PEOPLE = 3000
FIRST_ANSWER = """
import sys, numpy
from conan_engine import Engine
Engine.load(sys.argv[1], "cpu", sys.argv[2]).aggregate([numpy.ones((8, 512))], role="probe")
"""


def python(*arguments, **environment):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, env=os.environ | environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def command(*arguments):
    return python("-m", "conan_cli", *arguments)


def test_help(measure):
    assert "aggregate" in measure(START, "--help", 1, lambda: command("--help"))


def test_importing_the_client(measure):
    measure(START, "importing Client", 1, lambda: python("-c", "from conan_engine import Client"))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("preset", ["paper", pytest.param("compact", marks=pytest.mark.grid)])
def test_first_answer(measure, preset_file, preset, precision):
    path = preset_file(preset)[0]
    measure(START, f"first answer, {preset} {precision}", 1, lambda: python("-c", FIRST_ANSWER, path, precision))


def test_first_answer_with_an_empty_cache(benchmark, scoreboard, preset_file, tmp_path):
    arguments = ("-c", FIRST_ANSWER, preset_file("paper")[0], "fp32")
    benchmark.pedantic(python, arguments, {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert any(tmp_path.rglob("*.kernel"))
    if benchmark.stats:
        scoreboard.seconds[START]["first answer, uncached"] = benchmark.stats.stats.median


@pytest.fixture(scope="module")
def data_file(tmp_path_factory):
    @cache
    def make(dim):
        path = tmp_path_factory.mktemp("data") / "X.npy"
        write_dataset(path, people=PEOPLE, dim=dim, seed=0)
        return path

    return make


@pytest.mark.grid
@pytest.mark.parametrize("name", ["aggregate", "evaluate", "match"])
@pytest.mark.parametrize("dim", [128, 512])
@pytest.mark.parametrize("preset", PRESETS)
def test_command(measure, preset_file, data_file, tmp_path, preset, dim, name):
    model, data, out = preset_file(preset, dim)[0], data_file(dim), tmp_path / "out"
    arguments = {
        "aggregate": (data, "--model", model, "-o", out),
        "evaluate": (model, data, "--bootstrap", 0),
        "match": (data, "--model", model),
    }[name]
    group = f"commands, {preset}, D = {dim}: {3 * PEOPLE:,} templates"
    assert measure(group, name, 3 * PEOPLE, lambda: command(name, *arguments, "--backend", "cpu"), brief=True)
    if name == "aggregate":
        assert np.load(out)["vectors"].shape == (3 * PEOPLE, dim)


@pytest.mark.large
def test_aggregate_on_a_10_gb_file(scoreboard, tmp_path):
    try:
        scoreboard.memory["10 GB file"] = large_files.measure(large_files.aggregate(tmp_path))["own_mb"] / 1000
        assert (tmp_path / "out.npz").is_file()
    finally:  # pytest would keep the folder
        for path in tmp_path.iterdir():
            path.unlink()
