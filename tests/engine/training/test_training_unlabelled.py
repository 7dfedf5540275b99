"""Training from tracks alone."""

from dataclasses import replace

import numpy as np
import pytest

from conan_engine import InputError, TemplateError
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.evaluation import AllPairs, MixedTracks, mean_pooling
from conan_engine.training import Settings, train
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import RowPCA
from conan_engine.training.sampling import MAX_ROWS
from conan_engine.training.teacher import Teacher
from conan_engine.training.unlabelled import split_tracks, with_restored_gallery
from helpers import learning
from helpers.learning import QUICK, engine_of, generated
from helpers.support import LFW_FAR, random_checkpoint

small = learning.small


def tracks_of(dataset):
    """Returns the probes alone, with neither subjects nor roles."""
    tracks = dataset.select(dataset.with_role("probe"))
    return replace(tracks, subject_ids=None, roles=np.full(len(tracks), -1, np.int32))


def test_a_track_is_split_into_a_probe_and_a_gallery_of_its_own_rows(small):
    split = split_tracks(small, "the data")
    long = small.select(np.flatnonzero((small.roles == 0) & (small.lengths >= 4)))
    assert sorted(split.row_indices) == sorted(long.row_indices)
    assert split.roles.tolist() == [0, 1] * len(long) and split.lengths.min() >= 2
    tracks = small.template_ids[small.template_of_row[split.row_indices]]
    np.testing.assert_array_equal(split.subject_ids[split.template_of_row], tracks)


def test_conan_sees_whole_tracks_and_a_gallery_of_their_restored_frames(small):
    split, settings = split_tracks(small, "the data"), Settings(**QUICK)
    teacher = Teacher(RowPCA(split, 2), settings, settings.config(16)).requires_grad_(False)
    found = with_restored_gallery(split, teacher, 2, np.random.default_rng(0))
    poor_photos = []
    for index in split.with_role("probe"):
        (far, sharpest), (track, gallery) = (
            [one.select(np.array([at])).rows() for at in (index, index + 1)] for one in (split, found)
        )
        np.testing.assert_array_equal(track, np.vstack([far, sharpest]))
        restored = (sharpest / 2 - teacher.centre.numpy()) @ teacher.probe.weight.numpy().T
        restored *= (np.linalg.norm(sharpest, axis=1) / np.linalg.norm(restored, axis=1))[:, None]
        np.testing.assert_allclose(gallery[: len(sharpest)], restored, atol=1e-5)
        poor_photos.append(len(gallery) - len(sharpest))
        assert all(row in far.tolist() for row in gallery[len(sharpest) :].tolist())
    assert set(poor_photos) == {0, 1}


@pytest.mark.slow
def test_it_beats_mean_pooling_and_keeps_a_bystander_out(tmp_path):
    data, test = (generated(tmp_path, seed, people=200, dim=64, seed=seed) for seed in range(2))
    engine = engine_of(train(tracks_of(data), unlabelled=True, preset="compact", epochs=6, device="cpu"), tmp_path)

    def conan(templates):
        return aggregate_dataset(engine, templates)[0]

    found, mean = (AllPairs(test).score(method(test)).tar[1e-2].value for method in (conan, mean_pooling))
    assert found > mean + 0.4
    assert MixedTracks(test).score(conan).taken["bystander"].value < 0.08


def test_subjects_and_gallery_templates_are_ignored_and_a_run_resumes(small, tmp_path):
    settings = QUICK | {"unlabelled": True, "state": tmp_path / "state", "save_every": 0}
    train(small, **settings)
    resumed = train(tracks_of(small), **settings | {"epochs": 2})
    assert resumed.fingerprint == train(small, **settings | {"epochs": 2, "state": None}).fingerprint


def test_photos_may_have_longer_rows_than_tracks(small, tmp_path):
    engine = engine_of(train(tracks_of(small), unlabelled=True, **QUICK), tmp_path)
    gallery = replace(small, matrix=2 * small.matrix).select(small.with_role("gallery"))
    np.testing.assert_allclose(np.linalg.norm(aggregate_dataset(engine, gallery)[0], axis=1), 1, atol=1e-5)


def test_what_it_cant_learn_from_is_refused(small):
    tracks = tracks_of(small)
    with pytest.raises(InputError, match="the training data needs at least 4 tracks of 4 faces, and has 0"):
        train(replace(tracks, row_indices=tracks.offsets[:-1], lengths=np.ones(len(tracks), int)), unlabelled=True)
    with pytest.raises(InputError, match="fine-tuning needs subject ids"):
        train(tracks, unlabelled=True, start=random_checkpoint(dim=16, hidden=[8]))
    with pytest.raises(InputError, match=r"no subject_id column.*`unlabelled=True`"):
        train(tracks)
    for value in (np.nan, 1e30):
        matrix = small.matrix.copy()
        matrix[tracks.select(np.array([tracks.lengths.argmax()])).row_indices[0], 0] = value
        with pytest.raises(TemplateError, match="NaN, infinity or a magnitude"):
            train(replace(tracks, matrix=matrix), unlabelled=True, **QUICK)


@pytest.mark.slow
@pytest.mark.skipif(not LFW_FAR.exists(), reason="needs the lfw-far embeddings")
def test_on_real_faces_it_matches_well_and_keeps_out_photos_that_it_never_saw(tmp_path):
    data, val = (load_dataset(LFW_FAR / f"{split}.npy") for split in ("train", "val"))
    engine = engine_of(train(tracks_of(data), unlabelled=True, preset="compact", epochs=8), tmp_path)
    assert AllPairs(val).score(aggregate_dataset(engine, val)[0]).tar[1e-2].value >= 0.70
    found = MixedTracks(val).score(lambda templates: aggregate_dataset(engine, templates)[0])
    assert found.taken["bystander"].value <= 0.08


@pytest.mark.parametrize("count", [1, 2])
def test_a_track_with_a_half_of_no_magnitude_is_left_out_whole(small, count):
    tracks, matrix = tracks_of(small), small.matrix.copy()
    spoilt = np.argsort(tracks.lengths)[-count:]
    for index in spoilt:
        matrix[tracks.rows_of(index)[2:]] *= 1e-8
        matrix[tracks.rows_of(index)[:2]] *= 3
    others = tracks.select(np.delete(np.arange(len(tracks)), spoilt))
    found = split_tracks(replace(tracks, matrix=matrix), "the data")
    np.testing.assert_array_equal(found.template_ids, split_tracks(others, "the data").template_ids)
    train(replace(tracks, matrix=matrix), unlabelled=True, **QUICK)


def test_no_batch_is_padded_to_the_length_of_a_long_track(small, monkeypatch):
    tracks, longest, plain = tracks_of(small), [], PackedBatch.__init__
    rows = [np.resize(tracks.rows_of(index), 2000) for index in range(len(tracks))]

    def recording(batch, templates, *others):
        longest.append(templates.lengths.max())
        plain(batch, templates, *others)

    monkeypatch.setattr(PackedBatch, "__init__", recording)
    monkeypatch.setattr("conan_engine.training.teacher._EPOCHS", 1)
    train(tracks.with_rows(np.arange(len(tracks)), rows), unlabelled=True, **QUICK)
    assert MAX_ROWS <= max(longest) < 2 * MAX_ROWS
