"""The benchmarks' models and data, the timing of a call, and the closing tables."""

import os
import time
from functools import cache

import numpy as np
import pytest

from conan_bench.workload import mixed_lengths
from conan_engine.config import PRESETS
from conan_engine.data import load_dataset
from helpers.support import random_checkpoint
from scoreboard import Scoreboard

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_SCOREBOARD = pytest.StashKey[Scoreboard]()


def pytest_configure(config):
    config.addinivalue_line("markers", "grid: a benchmark that no speed target needs")
    config.addinivalue_line("markers", "large: a benchmark that writes a 10 GB file")
    config.stash[_SCOREBOARD] = Scoreboard()


def pytest_addoption(parser):
    parser.addoption("--data", help="a 512-wide X.npy, with X.csv beside it, in place of generated templates")


@pytest.fixture(scope="session")
def mixed(request):
    """Packed float32 rows, lengths and roles. Generated ones have a few photos in a gallery, and a clip in a probe."""
    if path := request.config.getoption("--data"):
        dataset = load_dataset(path)
        return np.array(dataset.rows(), np.float32), dataset.lengths, dataset.roles
    rng = np.random.default_rng(0)
    lengths, roles = mixed_lengths(rng, 1000)
    rows = np.repeat(rng.normal(size=(1000, 512)), lengths, 0) + rng.normal(size=(lengths.sum(), 512))
    return (rows / 32).astype(np.float32), lengths, roles


@pytest.fixture(scope="session")
def preset_file(tmp_path_factory):
    """preset_file("paper", dim=512) -> (path, Checkpoint), with random weights."""

    @cache
    def make(preset, dim=512):
        checkpoint = random_checkpoint(dim=dim, hidden=PRESETS[preset])
        path = tmp_path_factory.mktemp(preset) / "model.safetensors"
        checkpoint.save(path)
        return path, checkpoint

    return make


@pytest.fixture
def scoreboard(request):
    return request.config.stash[_SCOREBOARD]


@pytest.fixture
def measure(benchmark, scoreboard):
    """measure(group, name, templates, call) times `call` for about a second, and returns its result.

    With `brief=True` it takes a fifth of that, and a slow call gets one round in place of three.
    """

    def run(group, name, templates, call, brief=False):
        call()
        time.sleep(0.1 if brief else 0.2)  # other libraries' threads spin for a while after their last call
        start = time.perf_counter()
        call()
        seconds, least = (0.2, 1) if brief else (1, 3)
        rounds = int(np.clip(seconds / (time.perf_counter() - start), least, 3000))
        benchmark.group = group
        benchmark.extra_info.update(name=name, templates=templates)
        result = benchmark.pedantic(call, rounds=rounds)
        if benchmark.stats:
            scoreboard.seconds[group][name] = benchmark.stats.stats.median / templates
        return result

    return run


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(config, output_json):
    output_json.update(config.stash[_SCOREBOARD].as_json())


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash[_SCOREBOARD].lines():
        terminalreporter.write_line(line)
