"""The benchmarks' models and data, and a closing table that sets each row beside the fp32 engine."""

import os
import time
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from conan_engine.config import PRESETS
from support import random_checkpoint

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

ENGINE = "engine fp32"
_TIMINGS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--data", help="a 512-wide X.npy, with X.csv beside it, in place of generated templates")


@pytest.fixture(scope="session")
def mixed(request):
    """Packed float32 rows, lengths and roles. Generated ones have a few photos in a gallery, and a clip in a probe."""
    if path := request.config.getoption("--data"):
        import pandas

        table = pandas.read_csv(path.removesuffix(".npy") + ".csv", dtype=str, keep_default_na=False)
        owners = pandas.factorize(table.template_id)[0]
        order, lengths = np.argsort(owners, kind="stable"), np.bincount(owners)
        roles = table.role.to_numpy()[order[np.cumsum(lengths) - 1]] == "gallery"
        return np.load(path)[order].astype(np.float32), lengths, roles.astype(np.int32)
    rng = np.random.default_rng(0)
    roles = (rng.random(1000) < 0.54).astype(np.int32)
    lengths = np.where(roles, 1 + rng.geometric(0.31, 1000), rng.lognormal(2.9, 0.7, 1000).clip(1, 160).astype(int))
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
def measure(benchmark, request):
    """measure(group, name, templates, call) times `call` for about a second, and returns its result."""

    def run(group, name, templates, call):
        call()
        time.sleep(0.2)  # other libraries' threads spin for a while after their last call
        start = time.perf_counter()
        call()
        rounds = int(np.clip(1 / (time.perf_counter() - start), 3, 3000))
        benchmark.group = group
        benchmark.extra_info.update(name=name, templates=templates)
        result = benchmark.pedantic(call, rounds=rounds)
        if benchmark.stats:
            timings = request.config.stash.setdefault(_TIMINGS, defaultdict(dict))
            timings[group][name] = benchmark.stats.stats.median / templates
        return result

    return run


def pytest_terminal_summary(terminalreporter, config):
    for group, seconds in config.stash.get(_TIMINGS, {}).items():
        terminalreporter.write_line(
            f"\n{group:<48}{'µs/template':>14}{'templates/s':>14}{'time / engine':>15}", bold=True
        )
        for name, each in sorted(seconds.items(), key=lambda pair: pair[1]):
            ratio = f"{each / seconds[ENGINE]:.2f}" if ENGINE in seconds else ""
            terminalreporter.write_line(f"  {name:<46}{each * 1e6:>14,.2f}{1 / each:>14,.1f}{ratio:>15}")
