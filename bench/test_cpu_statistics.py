"""`statistics` beside the six torch calls and a memory copy, on the same [B, N, D] array."""

import numpy as np
import pytest
import torch

import peers
from conan_engine import statistics

LENGTHS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 8192, 65_536)
SHAPES = [(1, 8), (1, 32), *((min(max(8192 // length, 1), 256), length) for length in LENGTHS)]
CALLS = {
    "engine fp32": lambda rows: lambda: statistics(rows),
    "the six torch calls": lambda rows: lambda: peers.six_calls(torch.from_numpy(rows)),
    "limit: a copy of the rows": peers.memory_copy,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("batch", "length"), SHAPES)
@pytest.mark.parametrize("dim", [128, 512])
def test_statistics(measure, dim, batch, length, name):
    rows = np.random.default_rng(0).standard_normal((batch, length, dim), np.float32)
    measure(f"statistics, D = {dim}: {batch:,} of {length:,} rows", name, batch, CALLS[name](rows))
