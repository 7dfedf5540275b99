"""The intruders and close-ups that training adds, and that the trained model keeps a bystander out."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import Engine
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.evaluation import AllPairs, MixedTracks
from conan_engine.training import Settings, train
from conan_engine.training.loss import intrusion
from conan_engine.training.mixing import mix, mixing_warnings
from helpers import learning
from helpers.learning import engine_of, false_weight, generated
from helpers.support import LFW_FAR

small = learning.small


def with_media(dataset):
    """Makes each probe one video, and each two rows of a gallery template a photo."""
    rows, templates = dataset.row_indices, dataset.template_of_row
    return replace(dataset, media=np.where(dataset.roles[templates] == 1, rows // 2 + 1, 0) * len(dataset) + templates)


def rows_by_template(dataset):
    return np.split(dataset.row_indices, dataset.offsets[1:-1])


@given(seed=st.integers(0, 1000), has_media=st.booleans(), subjects=st.sampled_from([1, 2, 30]))
def test_intruders_are_a_minority_and_close_ups_leave_the_gallery(small, seed, has_media, subjects):
    data = with_media(small) if has_media else small
    batch = data.select(np.flatnonzero(data.people < subjects))
    mixed = mix(batch, batch.people, Settings(intruders=1, close_ups=1), np.ones(16), np.random.default_rng(seed))
    owner, role = data.people[data.template_of_row], data.roles[data.template_of_row]
    originals = rows_by_template(mixed.originals)
    if len(mixed.intruded):
        added = [rows_by_template(mixed.templates)[index][len(originals[index]) :] for index in mixed.intruded]
        assert list(map(list, rows_by_template(mixed.intruders))) == list(map(list, added))
        assert mixed.intruders.roles.all()
    for rows, own, subject in zip(rows_by_template(mixed.templates), originals, mixed.subjects, strict=True):
        added = rows[len(own) :]
        assert (rows[: len(own)] == own).all() and (owner[own] == subject).all()
        assert len(added) <= len(own) / 2 and len(set(owner[added])) <= 1 and subject not in owner[added]
    if subjects == 30:
        assert mixed.intruded.tolist() == np.flatnonzero(mixed.originals.lengths >= 3).tolist()

    rows, is_probe = mixed.originals.row_indices, mixed.originals.roles[mixed.originals.template_of_row] == 0
    close_ups = rows[is_probe & (role[rows] == 1)]
    assert not np.isin(data.media_of(close_ups), data.media_of(rows[~is_probe])).any()
    assert set(mixed.subjects[mixed.originals.roles == 1]) == set(batch.people)
    assert len(close_ups) or subjects < 30


def test_an_intruder_from_a_probe_is_mostly_its_sharpest_frames(small):
    sharpness, is_sharpest = np.eye(16)[0], []
    for seed in range(20):
        mixed = mix(small, small.people, Settings(intruders=1, close_ups=0), sharpness, np.random.default_rng(seed))
        for added in rows_by_template(mixed.intruders):
            donor = small.template_of_row[added[0]]
            if small.roles[donor] == 0 and small.lengths[donor] > 2 * len(added):
                others = np.setdiff1d(small.rows_of(donor), added)
                is_sharpest.append(small.matrix[added, 0].min() > small.matrix[others, 0].max())
    assert 0.6 < np.mean(is_sharpest) < 0.85


def test_only_a_cosine_to_the_intruder_beyond_the_roles_tolerance_costs():
    cosines, roles = torch.tensor([-0.5, 0.05, 0.4, 0.2, 0.45]), np.array([0, 0, 0, 1, 1])
    vectors, intruders = torch.stack([cosines, (1 - cosines**2).sqrt()], 1), torch.tensor([[1.0, 0]] * 5)
    assert float(intrusion(vectors, intruders, roles)) == pytest.approx((0.3 + 0.2) / 5)


def test_data_that_cant_be_mixed_gets_a_warning(small):
    single = replace(small, row_indices=small.offsets[:-1], lengths=np.ones(len(small), np.int64))
    one_photo = replace(small, media=small.template_of_row)
    assert [len(mixing_warnings(data, Settings())) for data in (small, one_photo, single)] == [0, 1, 2]
    assert not mixing_warnings(single, Settings(intruders=0))


def figures(engine, test):
    return MixedTracks(test.with_faces()).score(lambda templates: aggregate_dataset(engine, templates)[0])


@pytest.mark.slow
def test_by_default_a_bystander_is_kept_out_and_a_close_up_still_counts(tmp_path):
    data, test = (with_media(generated(tmp_path, seed, people=200, dim=64, seed=seed)) for seed in range(2))
    naive = figures(engine_of(train(data, hidden=[], intruders=0, close_ups=0, epochs=4, device="cpu"), tmp_path), test)
    engine = engine_of(train(data, preset="compact", epochs=10, device="cpu"), tmp_path)
    found = figures(engine, test)
    assert found.open_set["admitted"].value < 0.05 < naive.open_set["admitted"].value
    assert found.taken["bystander"].value < 0.08 < naive.taken["bystander"].value

    # The same sharp row gets far more weight in its own subject's track than in another's.
    tracks = [test.matrix[test.rows_of(index)] for index in range(1, len(test), 3) if test.lengths[index] >= 8]
    photos = [test.matrix[test.rows_of(index - 1)[:1]] for index in range(1, len(test), 3) if test.lengths[index] >= 8]
    own, other = (
        np.mean(
            [
                weights[-1]
                for weights in engine.aggregate(
                    list(map(np.vstack, zip(tracks, rows, strict=True))), role="probe"
                ).weights
            ]
        )
        for rows in (photos, photos[1:] + photos[:1])
    )
    assert own > 3 * other


@pytest.mark.slow
@pytest.mark.skipif(not LFW_FAR.exists(), reason="needs the lfw-far embeddings")
def test_on_real_faces_it_matches_well_and_ignores_bystanders_and_false_detections(tmp_path):
    data, val = (load_dataset(LFW_FAR / f"{split}.npy") for split in ("train", "val"))
    engine = engine_of(train(data, preset="compact", epochs=12), tmp_path)
    vectors, weights, _ = aggregate_dataset(engine, val)
    assert AllPairs(val).score(vectors).tar[1e-2].value >= 0.70
    assert false_weight(weights, val, LFW_FAR / "val.csv") < 0.1
    found = figures(engine, val)
    assert found.taken["bystander"].value <= 0.08
    assert found.tar["close_up"].value > found.unmixed["close_up"].value + 0.05

    # Three frames of a bystander could vouch for one another. They get less weight than mean pooling would give them.
    gallery, probes = (val.select(val.with_role(role)) for role in ("gallery", "probe"))
    tracks = [
        val.matrix[np.append(probes.rows_of(index), gallery.rows_of(other)[[0, 0, 0]])]
        for index, other in enumerate(np.random.default_rng(0).integers(len(gallery), size=len(probes)))
        if probes.lengths[index] >= 12 and probes.subject_ids[index] != gallery.subject_ids[other]
    ]
    shares = [weights[-3:].mean() * len(weights) for weights in engine.aggregate(tracks, role="probe").weights]
    assert np.quantile(shares, 0.9) < 1

    mixed = MixedTracks(val).templates
    exact, rounded = (
        aggregate_dataset(Engine.load(tmp_path / "model.safetensors", "cpu", precision), mixed)[0]
        for precision in ("fp32", "int8")
    )
    errors = np.linalg.norm(exact - rounded, axis=1)
    assert errors.max() < 5e-2 and np.quantile(errors, 0.99) < 1e-2
