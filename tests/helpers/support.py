"""Models, templates and the comparison with the oracle, for every test."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from helpers import forked, oracle

ROOT = Path(__file__).parents[2]
HELPERS = Path(__file__).parent
RELEASED = ROOT / "tests" / "released"
LFW_FAR = ROOT.parent / "shared" / "data" / "lfw-far"
"""Real embeddings. They are no part of the project, so tests that use them skip where they are absent."""

BOUNDS = {"fp32": 1e-5, "fp16": 2e-3}


def random_checkpoint(seed=0, **settings):
    config = {**oracle.COMPACT, **settings}
    return Checkpoint(Config(**config), oracle.random_tensors(config, seed))


def faces(rng, length, dim):
    """Rows that share a direction, as one person's do, so that they don't nearly cancel."""
    return (rng.normal(size=dim) + rng.normal(size=(length, dim))).astype(np.float32) / np.float32(dim**0.5)


def hard_templates(rng, length, dim):
    """The kinds of values that break a careless kernel, by name."""
    plain = faces(rng, length, dim)
    signed_zeros = np.where(rng.random(plain.shape) < 0.6, np.copysign(np.float32(0), plain), plain)
    signed_zeros[:, 0] = 1
    faint_rows = plain.copy()
    faint_rows[1::3] *= np.float32(1e-9)
    return {
        "half precision": plain.astype(np.float16).astype(np.float32),
        "heavy ties": (rng.integers(-1, 4, plain.shape) / 8).astype(np.float32),
        "identical rows": np.repeat(plain[:1], length, axis=0),
        "signed zeros": signed_zeros,
        "faint rows": faint_rows,
        "large offset": plain + np.float32(1000),
    }


def alternating_roles(count):
    return [oracle.ROLES[i % 2] for i in range(count)]


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def assert_statistics_match(found, templates):
    for i, (six, rows) in enumerate(zip(on_host(found), templates, strict=True)):
        for values, (name, expected) in zip(six, oracle.statistics(rows).items(), strict=True):
            where = f"{name} of template {i}, {len(rows)} rows"
            if name == "mean":
                np.testing.assert_allclose(values, expected, rtol=0, atol=5e-7 * np.abs(rows).max(), err_msg=where)
            elif name == "var":
                np.testing.assert_allclose(values, expected, rtol=2e-6, atol=1e-30, err_msg=where)
            else:
                np.testing.assert_array_equal(values, expected, err_msg=where)


def assert_matches_oracle(result, checkpoint, templates, roles, precision="fp32"):
    config = json.loads(checkpoint.config.to_json())
    tensors = {name: tensor.astype(np.float64) for name, tensor in checkpoint.tensors.items()}
    roles = [roles] * len(templates) if isinstance(roles, str) else roles
    assert result.fingerprint == checkpoint.fingerprint
    answers = zip(templates, roles, on_host(result.vectors), result.weights, strict=True)
    for i, (rows, role, vector, weights) in enumerate(answers):
        expected_vector, expected_weights = oracle.aggregate(tensors, config, rows, role)
        where = f"template {i}, {len(rows)} rows, {role}"
        assert vector.dtype == np.float32 and weights.shape == (len(rows),), where
        assert np.linalg.norm(vector - expected_vector) <= BOUNDS[precision], where
        assert np.abs(on_host(weights) - expected_weights).max() <= BOUNDS[precision], where


def command(*arguments, **options):
    """Runs `conan-engine` in a process of its own. With options of `subprocess.run` but `cwd`, that is a new Python."""
    if set(options) <= {"cwd"}:
        return forked.command([*map(str, arguments)], **options)
    line = [sys.executable, "-m", "conan_cli", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)
