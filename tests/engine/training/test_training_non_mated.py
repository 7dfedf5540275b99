"""The tails of the non-mated scores that `train` measures, and the default threshold that they give."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine.config import Config
from conan_engine.data import aggregate_dataset
from conan_engine.tails import NonMatedTails
from conan_engine.training import train
from conan_engine.training.data import TrainingData
from conan_engine.training.non_mated import measure_tails
from conan_engine.untrained import mean_pooling_checkpoint
from helpers.learning import QUICK, engine_of, generated

DIM = 256


def of_rank(rank, folder, people, seed):
    """Generated data of dimension DIM, from an extractor that uses only `rank` directions."""
    data = generated(folder, f"X{seed}", people=people, dim=rank, seed=seed)
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0][:rank]
    return replace(data, matrix=(data.matrix[:] @ basis).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("rank", [32, DIM])
def test_the_default_threshold_keeps_strangers_out_whatever_the_extractor(tmp_path, rank):
    checkpoint = train(of_rank(rank, tmp_path, 200, 0), **QUICK)
    test = of_rank(rank, tmp_path, 500, 1)
    vectors, probes = aggregate_dataset(engine_of(checkpoint, tmp_path), test)[0], test.with_role("probe")
    for role in ("gallery", "probe"):
        others = test.with_role(role)
        scores, is_mated = vectors[probes] @ vectors[others].T, test.people[probes, None] == test.people[others]
        best = np.where(is_mated, -1, scores).max(1)
        threshold = checkpoint.config.non_mated_tails.threshold(len(others), tracks=role == "probe")
        # Of these 1,000 strangers, an FPIR of 0.001 admits more than 3 in one sample out of fifty.
        assert (best >= threshold).sum() <= 3 and threshold < best.max() + 0.15


def test_only_a_hundred_labelled_subjects_give_tails(tmp_path):
    enough, few = (generated(tmp_path, f"X{people}", people=people, dim=16, seed=0) for people in (100, 99))
    checkpoint = train(enough, **QUICK)
    assert checkpoint.config.non_mated_tails
    for data, options in (
        (few, QUICK),
        (enough, QUICK | {"unlabelled": True}),
        (few, {"start": checkpoint, "epochs": 1}),
    ):
        assert train(data, **options).config.non_mated_tails is None


def test_neither_validation_subjects_nor_single_photos_make_up_for_tracks(tmp_path):
    many, few = (generated(tmp_path, f"X{seed}", people=n, dim=16, seed=seed) for seed, n in enumerate((120, 4)))
    photos = many.with_rows(np.arange(len(many)), [many.rows_of(index)[:1] for index in range(len(many))])
    model = mean_pooling_checkpoint(Config(dim=16, hidden=[8]))
    found = [measure_tails(model, TrainingData(*data, 0), 0) for data in ((many, few), (few, many), (photos, None))]
    assert found[0] and found[1:] == [None, None]


def test_validation_subjects_who_score_higher_stretch_the_tails(tmp_path):
    data, val = (generated(tmp_path, f"X{seed}", people=100, dim=64, seed=seed) for seed in (0, 1))
    data, val = (replace(one, matrix=one.matrix - one.matrix[:].mean(0)) for one in (data, val))
    model = mean_pooling_checkpoint(Config(dim=64, hidden=[8]))
    plain, alike = (
        measure_tails(model, TrainingData(data, replace(val, matrix=val.matrix + shift), 0, check_extractor=False), 0)
        for shift in (0, 0.15)
    )
    assert all(stretched > 1.2 * number for number, stretched in zip(plain, alike, strict=True))


def test_the_threshold_extends_the_tail_to_the_far_that_the_gallery_needs():
    tails = NonMatedTails(0.18, 0.03, 0.3, 0.06)
    found = [[tails.threshold(size, tracks) for size in (1, 1000, 10**6)] for tracks in (False, True)]
    assert found == [[0.427, 0.427, 0.581], [0.758, 0.758, 0.886]]


@given(st.floats(-5, 5), st.floats(0, 1e300), st.integers(1, 10**9), st.integers(0, 10**9))
def test_the_threshold_is_a_cosine_that_never_falls_as_the_gallery_grows(start, scale, size, added):
    tails = NonMatedTails.parse([start, scale] * 2)
    assert -1 <= tails.threshold(size, False) <= tails.threshold(size + added, False) <= 1


@given(st.tuples(*[st.floats(0, 0.5), st.floats(0, 0.1)] * 2), st.integers(1, 10**8))
def test_a_poor_gallery_gets_at_least_the_threshold_of_either_tail(values, size):
    either = [NonMatedTails(*tail, 0, 0).threshold(size, tracks=False) for tail in (values[:2], values[2:])]
    assert NonMatedTails(*values).for_poor_gallery().threshold(size, tracks=False) >= max(either)
