"""The cases that every backend must get right or refuse, in process and over the wire.

`check(aggregator, checkpoint, name)` runs one of CASES through an Engine or a Client. `SPOILED` holds templates that
are refused for their values, and `MALFORMED` calls that are refused for their form.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from conan_engine import Cause, Engine
from helpers import oracle
from helpers.support import BOUNDS, LFW_FAR, alternating_roles, faces, hard_templates, on_host

VECTOR_BOUNDS = {**BOUNDS, "int8": 5e-2}
INVARIANCE_BOUNDS = {"fp32": 1e-5, "fp16": 1e-3, "int8": 1e-2}

TILE_SIZES = (4, 6, 8, 12, 16, 20, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096)
"""Lengths at which some kernel changes its method."""


def _of_lengths(lengths):
    return lambda rng, dim: [faces(rng, length, dim) for length in lengths]


def _around(sizes):
    return _of_lengths(sorted({size + step for size in sizes for step in (-1, 0, 1)}))


def _hard(kind):
    return lambda rng, dim: [hard_templates(rng, length, dim)[kind] for length in (2, 7, 32, 45, 150, 600)]


def _scaled(rng, dim):
    """Row norms of 0.001 to 100, as other extractors give."""
    return [faces(rng, 9, dim) * np.float32(scale) for scale in (1e-3, 0.1, 30, 100)]


def _real(rng, dim):
    if dim != 512 or not LFW_FAR.is_dir():
        pytest.skip("needs the 512-wide lfw-far rows")
    ids = np.loadtxt(LFW_FAR / "test.csv", str, delimiter=",", skiprows=1, usecols=0)
    rows = np.load(LFW_FAR / "test.npy")
    return [rows[ids == chosen].astype(np.float32) for chosen in rng.choice(np.unique(ids), 24, replace=False)]


CASES = {
    "1, 2 and 3 rows": _of_lengths([1, 1, 2, 2, 3, 3]),
    "around short tiles": _around(TILE_SIZES[:10]),
    "around long tiles": _around(TILE_SIZES[10:]),
    "5,000 rows": _of_lengths([5000, 3, 5000]),
    "65,536 identical rows": lambda rng, dim: [np.repeat(faces(rng, 1, dim), 65_536, axis=0)],
    **{kind: _hard(kind) for kind in ("half precision", "heavy ties", "signed zeros", "faint rows", "large offset")},
    "other scales": _scaled,
    "real rows": _real,
}


def case(name, dim):
    """The case's templates, the same every time, and their roles."""
    templates = CASES[name](np.random.default_rng(0), dim)
    return templates, alternating_roles(len(templates))


def oracle_answers(checkpoint, templates, roles):
    """[(vector, weights), ...]"""
    config = json.loads(checkpoint.config.to_json())
    tensors = {name: tensor.astype(np.float64) for name, tensor in checkpoint.tensors.items()}
    return [oracle.aggregate(tensors, config, rows, role) for rows, role in zip(templates, roles, strict=True)]


@cache
def expected(checkpoint, name):
    return oracle_answers(checkpoint, *case(name, checkpoint.config.dim))


def assert_answers(result, answers, bound):
    """`result` is within `bound` of `answers`, a list of (vector, weights)."""
    assert on_host(result.vectors).dtype == np.float32
    found = zip(on_host(result.vectors), map(on_host, result.weights), answers, strict=True)
    for i, (vector, weights, (expected_vector, expected_weights)) in enumerate(found):
        where = f"template {i}, {len(expected_weights)} rows"
        assert weights.shape == expected_weights.shape, where
        assert np.linalg.norm(vector - expected_vector) <= bound, where
        assert np.abs(weights - expected_weights).max(initial=0) <= bound, where


def check(aggregator, checkpoint, name, precision="fp32"):
    templates, roles = case(name, checkpoint.config.dim)
    result = aggregator.aggregate(templates, role=roles)
    assert result.fingerprint == checkpoint.fingerprint
    assert_answers(result, expected(checkpoint, name), VECTOR_BOUNDS[precision])


def pad(templates, fill=np.nan, extra=3):
    """[B, longest + extra, D] with `fill` past each template's rows, and the lengths."""
    lengths = np.array([len(rows) for rows in templates])
    padded = np.full((len(templates), lengths.max() + extra, templates[0].shape[1]), fill, np.float32)
    for slot, rows in zip(padded, templates, strict=True):
        slot[: len(rows)] = rows
    return padded, lengths


def check_padding(aggregator, checkpoint, precision="fp32", fill=np.nan):
    name = "around short tiles"
    templates, roles = case(name, checkpoint.config.dim)
    padded, lengths = pad(templates, fill)
    result = aggregator.aggregate(padded, lengths=lengths, role=roles)
    assert_answers(result, expected(checkpoint, name), VECTOR_BOUNDS[precision])


def check_threads(aggregator, checkpoint, precision="fp32", threads=8, rounds=5):
    """Each thread sends its own selection of templates, so that an answer given to the wrong one shows."""
    name = "around short tiles"
    templates, roles = case(name, checkpoint.config.dim)
    answers = expected(checkpoint, name)

    def send(seed):
        rng = np.random.default_rng(seed)
        for _ in range(rounds):
            chosen = rng.choice(len(templates), rng.integers(1, 20))
            result = aggregator.aggregate([templates[i] for i in chosen], role=[roles[i] for i in chosen])
            assert_answers(result, [answers[i] for i in chosen], VECTOR_BOUNDS[precision])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(send, range(threads)))


def _holding(value, length=5, place=(-1, -1)):
    def make(rng, dim):
        rows = faces(rng, length, dim)
        rows[place] = value
        return rows

    return make


def _opposed(rng, dim):
    """Two rows and their opposites. In a model with a high temperature they get equal weights, and cancel."""
    rows = faces(rng, 2, dim)
    return np.concatenate([rows, -rows])


STRICT = {"row_norm": [0.1, 50.0], "temperature": 1e6}
"""The settings of a model that refuses all of SPOILED, and accepts `faces`."""

SPOILED = {
    "NaN": (_holding(np.nan), Cause.MAGNITUDE),
    "NaN in the only row": (_holding(np.nan, 1, (0, 0)), Cause.MAGNITUDE),
    "NaN in a long template": (_holding(np.nan, 700, (333, 3)), Cause.MAGNITUDE),
    "infinity": (_holding(np.inf), Cause.MAGNITUDE),
    "minus infinity": (_holding(-np.inf, 33, (0, 0)), Cause.MAGNITUDE),
    "just above 1e6": (_holding(np.nextafter(np.float32(1e6), np.float32(2e6))), Cause.MAGNITUDE),
    "below -1e6": (_holding(-3e38), Cause.MAGNITUDE),
    "all zero": (lambda rng, dim: np.zeros((4, dim), np.float32), Cause.VANISHING),
    "at most 1e-6": (lambda rng, dim: np.full((200, dim), -1e-6, np.float32), Cause.VANISHING),
    "a zero row": (_holding(0, 5, 3), Cause.ZERO_ROW),
    "a row of -0.0 in a long template": (_holding(-0.0, 900, 700), Cause.ZERO_ROW),
    "a row with no direction": (_holding(1e-20, 2, 0), Cause.ZERO_ROW),
    "zero padding that lowers the norm": (_holding(0, 40, slice(1, None)), Cause.ZERO_ROW),
    "norms too small": (lambda rng, dim: faces(rng, 6, dim) / 100, Cause.ROW_NORM),
    "norms too large": (lambda rng, dim: faces(rng, 300, dim) * 100, Cause.ROW_NORM),
    "rows that cancel": (_opposed, Cause.CANCELLED),
}
"""name -> (make(rng, dim) -> one template, its cause)"""


def spoiled_batch(name, dim):
    """Four templates, of which the one at index 2 is refused, and the cause."""
    rng = np.random.default_rng(0)
    make, cause = SPOILED[name]
    return [faces(rng, 5, dim), faces(rng, 1, dim), make(rng, dim), faces(rng, 40, dim)], cause


def _call(templates, role="probe", **options):
    return {"templates": templates, "role": role, **options}


MALFORMED = {
    "no rows": (lambda rows: _call([rows, rows[:0]]), Cause.NO_ROWS),
    "a wrong dimension": (lambda rows: _call([rows, rows[:, :-1]]), Cause.DIMENSION),
    "a bare row": (lambda rows: _call([rows, rows[0]]), Cause.DIMENSION),
    "an unknown role": (lambda rows: _call([rows, rows], ["probe", "query"]), Cause.ROLE),
    "an unknown role code": (lambda rows: _call([rows, rows], np.array([1, 2])), Cause.ROLE),
    "a negative role code": (lambda rows: _call([rows, rows], np.array([0, -1])), Cause.ROLE),
    "length 0": (lambda rows: _call(np.stack([rows, rows]), lengths=[1, 0]), Cause.LENGTH),
    "a negative length": (lambda rows: _call(np.stack([rows, rows]), lengths=[1, -1]), Cause.LENGTH),
    "a length past N": (lambda rows: _call(np.stack([rows, rows]), lengths=[1, len(rows) + 1]), Cause.LENGTH),
    "too many rows": (
        lambda rows: _call([rows, np.broadcast_to(rows[0], ((1 << 20) + 1, rows.shape[1]))]),
        Cause.TOO_LONG,
    ),
}
"""name -> (call(good rows) -> the arguments of `aggregate`, the cause for which template 1 is refused)"""


BACKENDS = [
    pytest.param(("cpu", "fp32"), id="cpu"),
    pytest.param(("cpu", "int8"), id="cpu-int8"),
    pytest.param(("onnx", "fp32"), id="onnx"),
    pytest.param(("cuda", "fp32"), id="cuda", marks=pytest.mark.gpu),
    pytest.param(("cuda", "fp16"), id="cuda-fp16", marks=pytest.mark.gpu),
]
"""(backend, precision)"""


@cache
def engine_for(path, backend, precision, check_row_norm=True):
    """The checkpoint at `path` on a backend, exported first if that one runs a file of its own."""
    if backend == "onnx":
        pytest.importorskip("onnxruntime")
        from conan_engine.checkpoint import Checkpoint
        from conan_export.onnx import export_onnx

        exported = path.with_name(f"{precision}-{check_row_norm}.onnx")
        export_onnx(Checkpoint.load(path), exported, precision=precision, check_row_norm=check_row_norm)
        path = exported
    return Engine.load(path, backend, precision, check_row_norm=check_row_norm)


def check_lenient(aggregator, checkpoint, precision="fp32"):
    """With `strict=False`, every kind of bad template gets its cause and zeros. The model has the STRICT settings."""
    rng, dim = np.random.default_rng(0), checkpoint.config.dim
    rows = faces(rng, 5, dim)
    bad = [(make(rng, dim), "probe", cause) for make, cause in SPOILED.values()]
    bad += [(rows[:0], "probe", Cause.NO_ROWS), (rows[:, 1:], "probe", Cause.DIMENSION), (rows, "query", Cause.ROLE)]
    bad += [(None, "probe", Cause.TYPE), (rows.astype(np.int8), "probe", Cause.TYPE)]
    templates, roles, causes = zip(
        *(one for item in bad for one in (item, (faces(rng, 3, dim), "gallery", 0))), strict=True
    )
    result = aggregator.aggregate(templates, role=roles, strict=False)
    assert result.status.tolist() == list(causes) and result.fingerprint == checkpoint.fingerprint
    assert [(index, error.template, error.cause) for index, error in result.errors.items()] == [
        (index, index, cause) for index, cause in enumerate(causes) if cause
    ]
    answers = [(np.zeros(dim), np.zeros(len(rows) if getattr(rows, "dtype", "") == "f4" else 0)) for rows in templates]
    answers[1::2] = oracle_answers(checkpoint, templates[1::2], roles[1::2])
    assert_answers(result, answers, VECTOR_BOUNDS[precision])
    assert not on_host(result.vectors)[::2].any() and not any(weights.any() for weights in result.weights[::2])

    padded, good = np.stack([rows] * 3), oracle_answers(checkpoint, [rows[:2]], ["probe"])
    blank = (np.zeros(dim), np.zeros(0))
    for array, lengths in ((padded, [0, 2, 6]), (rows[:2], [0, 2, 0])):
        result = aggregator.aggregate(array, lengths=lengths, role="probe", strict=False)
        assert result.status.tolist() == [Cause.LENGTH, 0, Cause.LENGTH]
        assert_answers(result, [blank, *good, blank], VECTOR_BOUNDS[precision])
    for only_bad, cause in (([None], Cause.TYPE), ([rows * 0], Cause.VANISHING)):
        result = aggregator.aggregate(only_bad, role="probe", strict=False)
        assert (result.status.tolist(), result.fingerprint) == ([cause], checkpoint.fingerprint)
    assert aggregator.aggregate(padded, role="probe").status.tolist() == [0, 0, 0]
