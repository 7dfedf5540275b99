"""The batches that the sampler draws, and the subjects that are held out."""

from dataclasses import replace

import numpy as np
import pytest

from conan_engine.data import Dataset
from conan_engine.training import Settings, sampling, train
from helpers import learning
from helpers.learning import QUICK

small = learning.small


def test_a_pass_meets_everyone_once_with_subsets_of_their_own_rows(small):
    sampler, settings = sampling.Sampler(small), Settings(batch_people=10)
    rng = np.random.default_rng(0)
    drawn = (sampler.draw(sampler.subjects(number, settings), rng, settings.least_kept) for number in range(3))
    batches, subjects = zip(*drawn, strict=True)
    assert sorted(np.concatenate([batch.template_ids for batch in batches])) == sorted(small.template_ids)
    assert np.bincount(np.concatenate(subjects)).tolist() == [3] * 30
    for batch, numbers in zip(batches, subjects, strict=True):
        assert len(set(batch.row_indices)) == len(batch.row_indices) and batch.lengths.min() >= 1
        np.testing.assert_array_equal(
            small.template_ids[small.template_of_row[batch.row_indices]], batch.template_ids[batch.template_of_row]
        )
        np.testing.assert_array_equal(np.unique(small.subject_ids)[numbers], batch.subject_ids)
    assert 0.5 < sum(len(batch.row_indices) for batch in batches) / len(small.row_indices) < 0.9
    assert set(sampler.subjects(3, settings)) != set(subjects[0])


@pytest.mark.parametrize("has_media", [True, False])
def test_a_composed_template_is_whole_media_of_one_person_and_role(small, has_media):
    media = 2 * small.template_of_row + (small.row_indices % 2 if has_media else 0)
    sampler = sampling.Sampler(replace(small, media=media if has_media else None))
    batch, subjects = sampler.draw(np.arange(30), np.random.default_rng(0), composed=1)
    sources = small.template_of_row[batch.row_indices]
    np.testing.assert_array_equal(small.people[sources], subjects[batch.template_of_row])
    np.testing.assert_array_equal(small.roles[sources], batch.roles[batch.template_of_row])
    templates = np.split(batch.row_indices, batch.offsets[1:-1])
    for indices in templates:
        assert sorted(indices) == np.flatnonzero(np.isin(media, media[indices])).tolist()
    assert {len(set(small.template_of_row[indices])) for indices in templates} == {1, 2}
    assert any(len(indices) < small.lengths[small.template_of_row[indices[0]]] for indices in templates) == has_media


@pytest.mark.parametrize("composed", [0, 1])
def test_a_draw_is_bounded_however_much_one_person_has(composed):
    ids, roles = np.arange(20).astype(str), np.int32([0, 1] * 10)
    huge = Dataset(np.ones((20_000, 1)), np.arange(20_000), np.full(20, 1000), ids, roles, np.full(20, "one"))
    drawn, _ = sampling.Sampler(huge).draw(np.array([0]), np.random.default_rng(0), composed=composed)
    assert drawn.lengths.tolist() == [sampling.MAX_ROWS] * 2 * sampling.MAX_TEMPLATES


def test_held_out_subjects_are_not_trained_on(small):
    kept, held = sampling.hold_out(small, np.random.default_rng(0))
    assert (len(kept), len(held), kept.shared_subjects(held)) == (60, 30, 0)


class RecordingMatrix:
    """A matrix that notes the most rows read at once."""

    def __init__(self, rows):
        self.rows, self.shape, self.most = rows, rows.shape, 0

    def __getitem__(self, indices):
        self.most = max(self.most, len(self.rows[indices]))
        return self.rows[indices]


@pytest.mark.slow
def test_100_000_subjects_train_in_short_epochs_from_pieces_of_the_matrix():
    rng, templates = np.random.default_rng(0), np.arange(200_000)
    rows = np.repeat(rng.standard_normal((100_000, 64), np.float32), 4, axis=0)
    rows[:, :8] += 5 * rng.standard_normal((len(rows), 8), np.float32)
    labels = templates.astype(str), np.int32(templates % 2), (templates // 2).astype(str)
    data, seen = Dataset(RecordingMatrix(rows), np.arange(len(rows)), np.full(len(templates), 2), *labels), []
    train(data, progress=seen.append, **QUICK | {"summary": ["mean"]})
    assert seen[-1].batch == 250 and seen[-1].best_loss < seen[0].best_loss
    assert data.matrix.most < len(rows) * 0.7
