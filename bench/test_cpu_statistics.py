"""`statistics` beside the six torch calls and a memory copy, on the same [B, N, D] array."""

import numpy as np
import pytest
import torch

import peers
from conan_engine import statistics
from scoreboard import FP32, LONE_LENGTHS, SIX_CALLS, STATISTICS_LENGTHS, statistics_batch, statistics_group

SHAPES = [*((1, length) for length in LONE_LENGTHS), *((statistics_batch(n), n) for n in STATISTICS_LENGTHS)]
COPY = "limit: a copy of the rows"


@pytest.mark.parametrize("name", [FP32, SIX_CALLS, COPY])
@pytest.mark.parametrize(("batch", "length"), SHAPES)
@pytest.mark.parametrize("dim", [128, 512])
def test_statistics(measure, dim, batch, length, name):
    rows = np.random.default_rng(0).standard_normal((batch, length, dim), np.float32)
    tensor = torch.from_numpy(rows)
    calls = {FP32: lambda: statistics(rows), SIX_CALLS: lambda: peers.six_calls(tensor), COPY: peers.memory_copy(rows)}
    answer = measure(statistics_group(dim, batch, length), name, batch, calls[name], brief=True)
    if name == SIX_CALLS:
        np.testing.assert_allclose(statistics(rows), torch.stack(answer, 1), rtol=1e-4, atol=1e-5)
