"""The teacher, and what CoNAN takes from it."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from conan_engine.data import aggregate_dataset
from conan_engine.training import Settings, train
from conan_engine.training.batch import PackedBatch
from conan_engine.training.data import TrainingData
from conan_engine.training.loss import distillation
from conan_engine.training.teacher import train_teacher
from helpers import learning
from helpers.learning import CPU, QUICK, engine_of, generated

small = learning.small


def teacher_of(dataset, **options):
    settings, data = Settings(**options), TrainingData(dataset, None, seed=0)
    return train_teacher(data, settings, settings.config(dataset.dim), lambda _: None), data.scale


@pytest.mark.parametrize("parts", [1, 4])
def test_distillation_is_the_mean_cosine_distance_from_the_target(parts):
    vectors = F.normalize(torch.tensor([[1.0, 0], [3, 4], [0, 1]]).tile(parts))
    assert float(distillation(vectors, torch.tensor([[1.0, 0]] * 3))) == pytest.approx((0 + 0.4 + 1) / 3)


def test_conan_has_the_teachers_probe_layer(small):
    teacher, scale = teacher_of(small, **QUICK)
    tensors, pooled = train(small, **QUICK).tensors, small.matrix[:5]
    found = pooled @ tensors["probe.weight"].T + tensors["probe.bias"]
    np.testing.assert_allclose(found / scale, teacher.probe(torch.tensor(pooled) / scale - teacher.centre), atol=1e-5)


def test_the_teacher_depends_on_neither_the_mixing_nor_the_length_of_the_run(small):
    changes = {}, {"intruders": 1, "close_ups": 1, "epochs": 3, "patience": 1}
    one, other = (teacher_of(small, **QUICK | change)[0] for change in changes)
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_only_a_new_network_with_a_teacher_loss_has_a_teacher(small):
    def phases(**options):
        seen = []
        train(small, progress=seen.append, **options)
        return list(dict.fromkeys(progress.is_teacher for progress in seen))

    assert phases(**QUICK) == [True, False]
    assert phases(**QUICK, teacher_loss=0) == phases(start=train(small, **QUICK), epochs=1) == [False]


@pytest.mark.slow
def test_a_higher_teacher_loss_brings_new_subjects_vectors_nearer_the_teachers(tmp_path):
    data, test = (generated(tmp_path, seed, people=100, dim=32, seed=seed) for seed in range(2))
    options = {"hidden": [64, 64], "epochs": 10, "device": "cpu"}
    teacher, scale = teacher_of(data, **options)
    weak, strong = (
        distillation(torch.tensor(vectors), teacher(PackedBatch(test, scale, CPU)))
        for checkpoint in (train(data, teacher_loss=weight, **options) for weight in (0.1, 100))
        for vectors in aggregate_dataset(engine_of(checkpoint, tmp_path), test)[:1]
    )
    assert strong < 0.7 * weak
