"""Requests that are made from a data file."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest

from conan_bench import replay
from conan_bench.replay import Replay
from conan_bench.workload import write_perf_input
from conan_engine import InputError
from conan_engine.data import Dataset


def dataset_of(dtype=np.float16):
    """Ten templates whose rows are interleaved. Template i has the role i % 2, and i + 1 rows that hold i + 1."""
    owners = np.random.default_rng(0).permutation(np.repeat(np.arange(10), np.arange(1, 11)))
    matrix = np.repeat(owners[:, None] + 1, 4, axis=1).astype(dtype)
    return Dataset.grouped(matrix, owners, np.arange(10).astype("T"), np.arange(10, dtype=np.int32) % 2)


def ids_of(workload):
    return [int(name) for request in workload.requests(4, 10, None) for name in request.ids]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("batch", [1, 4, 25])
def test_requests_have_the_files_rows_roles_and_type(dtype, batch):
    workload = Replay.of(dataset_of(dtype), "X.npy", batch)
    for request in workload.requests(4, 10, None):
        assert request.rows.dtype == dtype and len(request.lengths) == batch
        for name, rows, role in zip(request.ids, request.templates(), request.roles, strict=True):
            assert rows.shape == (int(name) + 1, 4) and (rows == len(rows)).all() and role == int(name) % 2
    assert set(ids_of(workload)) == set(range(10))
    facts = {"data": "X.npy", "dtype": np.dtype(dtype).name, "templates": 10, "mean_rows": 5.5}
    assert workload.describe() == {"rows": "1-10", "batch": batch, "seed": 0, **facts}


def test_the_seed_sets_the_order():
    first, again, other = (ids_of(Replay.of(dataset_of(), "X.npy", seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and first != sorted(first)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TEMPLATES", 3), ("MAX_VALUES", 100), ("MAX_VALUES", 1)])
def test_a_large_file_is_sampled(monkeypatch, limit, value):
    monkeypatch.setattr(replay, limit, value)
    sample = Replay.of(dataset_of(), "X.npy").sample
    assert 1 <= len(sample) <= replay.MAX_TEMPLATES and (sample.matrix.size <= replay.MAX_VALUES or len(sample) == 1)


def test_rows_with_no_face_are_left_out():
    dataset = dataset_of()
    dataset.matrix[dataset.row_indices[0]], dataset.matrix[dataset.row_indices[-1]] = np.nan, 0
    sample = Replay.of(dataset, "X.npy").sample
    assert sorted(sample.lengths) == [*range(2, 10), 9] and sample.rows().min() > 0


@pytest.mark.parametrize(
    ("change", "batch", "message"),
    [
        ({"fingerprint": 1}, 1, "aggregated already"),
        ({"matrix": np.zeros((55, 4))}, 1, "no template with a usable face"),
        ({"lengths": np.zeros(10, int)}, 1, "no template with a usable face"),
        ({}, 10**9, "could pass 2 GiB"),
    ],
)
def test_data_that_cannot_be_replayed(change, batch, message):
    with pytest.raises(InputError, match=message):
        Replay.of(replace(dataset_of(), **change), "X.npy", batch).requests(4, 10, None)


def test_the_perf_analyzer_input_is_float32(tmp_path):
    requests = Replay.of(dataset_of(), "X.npy").requests(4, 10, None)
    write_perf_input(requests, (), tmp_path / "input.json")
    content = json.loads((tmp_path / "input.json").read_text())["data"][0]["embeddings"]["content"]
    assert base64.b64decode(content["b64"]) == requests[0].rows.astype(np.float32).tobytes()
