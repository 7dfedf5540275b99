"""How mixed tracks are built, and their figures against the definitions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine.data import Dataset, load_dataset
from conan_engine.evaluation import MixedMetrics, MixedTracks, mean_pooling, media_pooling, mixtures
from helpers.support import LFW_FAR

DIM = 64


def people(count, seed=0, photos=(4,), frames=(12,), noise=0.5):
    """Each subject has a gallery template, with three rows a photo, and a track. Gallery rows are the longer ones."""
    rng = np.random.default_rng(seed)
    lengths = np.column_stack([3 * rng.choice(photos, count), rng.choice(frames, count)]).ravel()
    templates = np.repeat(np.arange(2 * count), lengths)
    rows = rng.normal(size=(count, DIM))[templates // 2] + noise * rng.normal(size=(len(templates), DIM))
    is_probe = templates % 2 == 1
    media = np.where(is_probe, -templates, np.cumsum(np.cumsum(~is_probe) % 3 == 1))
    ids, roles = np.arange(2 * count).astype(str), np.tile(np.int32([1, 0]), count)
    subjects = np.array([f"subject-{index // 2:03}" for index in range(2 * count)])
    return Dataset.grouped(rows * np.where(is_probe, 1, 2)[:, None], templates, ids, roles, subjects, media=media)


def longest_row(templates):
    """Trusts the sharpest row alone, whoever is in it."""
    parts = np.split(templates.rows(), templates.offsets[1:-1])
    return np.stack([rows[np.linalg.norm(rows, axis=1).argmax()] for rows in parts])


@given(seed=st.integers(0, 1000), count=st.integers(1, 8), has_media=st.booleans())
def test_added_rows_are_a_minority_of_the_right_person_and_never_enrolled(seed, count, has_media):
    dataset = people(count, seed, photos=(1, 2, 3, 5), frames=(1, 7, 8, 30))
    dataset = dataset if has_media else replace(dataset, media=None)
    kinds = mixtures.build_mixtures(dataset, np.random.default_rng(seed))
    photo = dataset.media if has_media else dataset.row_indices
    enrolled = np.concatenate([one.rows for one in kinds["gallery"]])
    unmixed = {one.host: one.rows for one in kinds.pop("gallery") + kinds.pop("clean")}
    for kind, built in kinds.items():
        for host, rows, second in built:
            own, added = np.split(rows, [len(unmixed[host])])
            donors = dataset.template_of_row[added]
            assert (own == unmixed[host]).all() and 0 < 2 * len(added) <= len(own)
            assert (dataset.people[donors] == second).all() and (second == dataset.people[host]) == (kind == "close_up")
            assert (dataset.roles[donors] == (kind != "switch")).all()
            assert dataset.roles[host] == (kind == "wrong_photo") and not np.isin(photo[added], photo[enrolled]).any()
    tracks = MixedTracks(dataset, seed)
    assert list(tracks.score(mean_pooling, draws=2).tar) == list(tracks.counts)[1:]


def test_rows_that_are_off_the_face_are_not_taken_for_sharp_frames():
    dataset, rng = people(30), np.random.default_rng(1)
    is_off = (dataset.roles[dataset.template_of_row] == 1) & (rng.random(len(dataset.matrix)) < 0.2)
    dataset.matrix[is_off] = 2 * rng.normal(size=(is_off.sum(), DIM))
    kinds = mixtures.build_mixtures(dataset, rng)
    assert not any(is_off[one.rows[12:]].any() for one in kinds["bystander"] + kinds["close_up"])


def test_the_figures_equal_their_definitions():
    dataset = people(110, noise=2.5, frames=(5, 8, 8, 9))
    kinds = mixtures.build_mixtures(dataset, np.random.default_rng(3))
    found = MixedTracks(dataset, 3).score(mean_pooling, draws=20)
    vectors = {name: mean_pooling(mixtures.as_dataset(dataset, {name: kind})) for name, kind in kinds.items()}
    subjects = {name: dataset.people[[one.host for one in kind]] for name, kind in kinds.items()}

    def search(kind):
        side = "clean" if kind == "wrong_photo" else "gallery"
        return vectors[kind] @ vectors[side].T, subjects[kind][:, None] == subjects[side]

    def barrier(non_mated):
        return np.sort(non_mated)[-1 - len(non_mated) // 100]

    for kind, tar in found.tar.items():
        scores, is_mated = search(kind)
        assert tar.value == np.mean(scores[is_mated] > barrier(scores[~is_mated]))
        if kind in found.taken:
            assert found.taken[kind].value == np.mean(scores.argmax(1) == [one.second for one in kinds[kind]])
    assert list(found.taken) == ["bystander", "switch", "wrong_photo"]
    assert found.unmixed["wrong_photo"].value == found.tar["clean"].value > found.tar["wrong_photo"].value
    (clean, is_mated), (one_frame, is_own) = search("clean"), search("one_frame")
    lowest = barrier(np.where(is_mated, -1, clean).max(1))
    admitted, identified = found.open_set.values()
    assert 0 < admitted.value == np.mean(np.where(is_own, -1, one_frame).max(1) > lowest)
    assert 0 < identified.value == np.mean((clean.argmax(1) == subjects["clean"]) & (clean.max(1) > lowest))
    assert lowest < admitted.threshold == identified.threshold < lowest + 2e-4
    assert admitted.interval[0] <= admitted.value <= admitted.interval[1]


def test_a_method_that_trusts_any_sharp_frame_is_found_out():
    tracks = MixedTracks(people(100, frames=(30,)))
    gullible, mean = tracks.score(longest_row), tracks.score(mean_pooling)
    assert gullible.tar["clean"].value == gullible.tar["close_up"].value == 1
    assert gullible.open_set["admitted"].value == gullible.taken["bystander"].value == 1
    assert gullible.lets_bystanders_in and not mean.lets_bystanders_in
    both = MixedMetrics.mean([gullible, mean])
    assert both.taken["bystander"].value == (gullible - both).taken["bystander"].value == 0.5
    assert both.tar["clean"].threshold is None


def test_the_seed_fixes_the_tracks_and_large_data_is_sampled(monkeypatch):
    monkeypatch.setattr(mixtures, "MAX_TRACKS", 10)
    monkeypatch.setattr(mixtures, "MAX_SUBJECTS", 15)
    monkeypatch.setattr(mixtures, "MAX_ROWS", 20)
    dataset = people(40, frames=(12, 41))
    first, again, other = (MixedTracks(dataset, seed) for seed in (0, 0, 1))
    assert first.counts == dict.fromkeys(first.counts, 10) | {"gallery": 15} and first.templates.lengths.max() < 30
    assert np.array_equal(first.templates.row_indices, again.templates.row_indices)
    assert not np.array_equal(first.templates.row_indices, other.templates.row_indices)
    assert first.score(mean_pooling).tar["clean"].value == 1


@pytest.mark.parametrize(
    ("dataset", "kinds", "note"),
    [
        (people(5, photos=(1,)), ["switch"], "bystander is left out, as it needs a probe of 8 rows or more, and"),
        (people(5, photos=(2,)), ["close_up", "bystander", "switch"], "wrong photo is left out"),
        (replace(people(5), media=None), ["bystander", "switch", "wrong_photo"], "it needs media ids"),
        (people(5, frames=(7,)), ["wrong_photo"], "switch is left out"),
        (people(5, photos=(1,), frames=(1,)), [], "no mixed tracks"),
        (replace(people(5), matrix=np.zeros((120, DIM))).with_faces(), [], "no mixed tracks"),
    ],
)
def test_a_kind_that_the_data_cant_give_is_left_out_with_a_note(dataset, kinds, note):
    tracks = MixedTracks(dataset)
    assert list(tracks.score(media_pooling, draws=2).tar)[1:] == kinds and note in " ".join(tracks.notes)


def test_a_medium_that_several_templates_share_counts_once_in_each():
    templates = MixedTracks(people(3)).templates
    alone = [media_pooling(templates.select(np.array([index])))[0] for index in range(len(templates))]
    np.testing.assert_allclose(media_pooling(templates), alone, atol=1e-6)


@pytest.mark.skipif(not LFW_FAR.exists(), reason="needs the lfw-far embeddings")
def test_on_real_faces_the_sharp_frames_show_faces():
    dataset = load_dataset(LFW_FAR / "test.npy")
    is_face = np.loadtxt(LFW_FAR / "test.csv", delimiter=",", skiprows=1, usecols=5)
    bystanders = mixtures.build_mixtures(dataset, np.random.default_rng(0))["bystander"]
    assert np.mean([is_face[one.rows[-1]] for one in bystanders]) > 0.99


@pytest.mark.parametrize(("photos", "frames", "is_checked"), [(1, 12, False), (1, 1, False), (2, 12, True)])
def test_the_notes_say_when_bystanders_were_not_checked(photos, frames, is_checked):
    notes = " ".join(MixedTracks(people(5, photos=(photos,), frames=(frames,))).notes)
    assert ("not checked for letting bystanders in" in notes) != is_checked
