"""The torch model against the oracle, and its conversion to and from checkpoints."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conan_engine.config import PARTS, PRESETS, Config
from conan_engine.model import CoNAN
from helpers import oracle
from helpers.support import faces, hard_templates, random_checkpoint


def assert_model_matches_oracle(checkpoint, rows, role):
    with torch.no_grad():
        vector, weights = CoNAN.from_checkpoint(checkpoint)(torch.from_numpy(rows), role)
    expected = oracle.aggregate(checkpoint.tensors, json.loads(checkpoint.config.to_json()), rows, role)
    assert np.linalg.norm(vector.numpy() - expected[0]) <= 1e-5
    assert np.abs(weights.numpy() - expected[1]).max() <= 1e-5


@given(
    parts=st.sets(st.sampled_from(PARTS), min_size=1),
    length=st.integers(1, 40),
    role=st.sampled_from(oracle.ROLES),
    hidden=st.lists(st.integers(8, 32), max_size=3),
    slope=st.sampled_from([0, 0.01]),
    unit=st.booleans(),
)
@pytest.mark.slow
def test_any_config_matches_the_oracle(parts, length, role, hidden, slope, unit):
    summary = [part for part in PARTS if part in parts]
    checkpoint = random_checkpoint(dim=24, hidden=hidden, summary=summary, negative_slope=slope, pool_unit_rows=unit)
    assert_model_matches_oracle(checkpoint, faces(np.random.default_rng(length), length, 24), role)


@pytest.mark.parametrize("length", [1, 2, 3, 50])
def test_ties_and_zeros_match_the_oracle(length):
    checkpoint = random_checkpoint(dim=64)
    for rows in hard_templates(np.random.default_rng(0), length, 64).values():
        assert_model_matches_oracle(checkpoint, rows, "probe")


@pytest.mark.parametrize(("preset", "millions"), [("paper", 13.6), ("compact", 1.2)])
def test_presets_have_the_checkpoints_shapes_and_the_documented_size(preset, millions):
    config = Config(hidden=PRESETS[preset])
    with torch.device("meta"):
        model = CoNAN(config)
    assert {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} == config.shapes
    assert round(sum(tensor.numel() for tensor in model.mlp.parameters()) / 1e6, 1) == millions


def test_a_model_shares_no_memory_with_its_checkpoints():
    checkpoint = random_checkpoint(dim=8)
    model = CoNAN.from_checkpoint(checkpoint)
    saved = model.to_checkpoint()
    model.tokens.data += 1
    assert saved.fingerprint == checkpoint.fingerprint == random_checkpoint(dim=8).fingerprint
    assert model.to_checkpoint().fingerprint != saved.fingerprint


def test_the_probe_layer_starts_as_the_identity():
    rows = torch.randn(3, 8)
    torch.testing.assert_close(CoNAN(Config(dim=8, hidden=(4,))).probe(rows), rows)
