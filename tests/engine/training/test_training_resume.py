"""Resuming an interrupted run, and fine-tuning a checkpoint."""

from dataclasses import replace

import numpy as np
import pytest

from conan_engine import InputError
from conan_engine.config import Config
from conan_engine.data import aggregate_dataset
from conan_engine.evaluation import AllPairs
from conan_engine.training import train
from conan_engine.training.rescaling import with_int8_weights
from conan_engine.untrained import mean_pooling_checkpoint
from helpers import learning
from helpers.learning import DEVICES, QUICK, engine_of, generated
from helpers.support import random_checkpoint

small = learning.small
LONGER = QUICK | {"epochs": 4, "memory": 40, "composed": 0.3}
TUNING = {"epochs": 1, "batch_people": 8, "device": "cpu"}


def interrupt(data, state, batch, **settings):
    def press_ctrl_c(progress):
        if progress.batch == batch and not progress.is_teacher:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(data, progress=press_ctrl_c, state=state, save_every=0, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_gives_the_uninterrupted_checkpoint(small, tmp_path, device):
    settings, seen = LONGER | {"device": device, "val": small}, []
    interrupt(small, tmp_path / "state", 25, **settings)
    resumed = train(small, progress=seen.append, state=tmp_path / "state", **settings)
    seen = [progress for progress in seen if not progress.is_teacher]
    assert (seen[0].batch, seen[0].epoch, seen[-1].best_epoch) == (20, 2, 4)
    assert resumed.fingerprint == train(small, **settings).fingerprint


def test_a_resumed_run_keeps_its_best_epoch_and_may_have_another_end(small, tmp_path):
    interrupt(small, tmp_path / "state", 25, **LONGER)
    settings = LONGER | {"epochs": 2}
    assert train(small, state=tmp_path / "state", **settings).fingerprint == train(small, **settings).fingerprint


def test_another_runs_state_is_refused_and_kept(small, tmp_path):
    interrupt(small, state := tmp_path / "state", 15, **LONGER)
    saved = state.read_bytes()
    for data, change, message in (
        (small, {"seed": 1, "memory": 3}, r"differs in seed \(it was 0\), memory \(it was \d+\), data:"),
        (small, {"hidden": [8]}, "differs in hidden"),
        (small, {"unlabelled": True}, "differs in unlabelled"),
        (replace(small, matrix=small.matrix[::-1]), {}, "differs in data"),
        (replace(small, roles=1 - small.roles), {}, "differs in data"),
    ):
        with pytest.raises(InputError, match=message):
            train(data, state=state, **LONGER | change)
    assert state.read_bytes() == saved
    for damaged in (b"", b"notes", saved[:-100], saved[:100]):
        state.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            train(small, state=state, **LONGER)


def test_fine_tuning_starts_from_the_checkpoint_as_it_is(small, tmp_path):
    data = replace(small, matrix=small.matrix * 8)
    network = {"hidden": [24, 8], "heads": 2, "negative_slope": 0, "pool_unit_rows": True, "extractor": "theirs"}
    start = random_checkpoint(dim=16, row_norm=[1, 9], **network)
    tuned = train(data, start=start, learning_rate=1e-12, probe_learning_rate=0, **TUNING)
    assert replace(tuned.config, row_norm=(1, 9), row_sketch=None, float32_layers=()) == start.config
    assert tuned.config.row_norm[0] == 1 and tuned.config.row_norm[1] > 12
    start = replace(start, config=tuned.config)
    before, after = (aggregate_dataset(engine_of(model, tmp_path), data)[0] for model in (start, tuned))
    np.testing.assert_allclose(after, before, atol=1e-4)


@pytest.mark.slow
def test_fine_tuning_adapts_to_other_probes(tmp_path):
    usual, *others = (generated(tmp_path, seed, people=100, dim=32, seed=seed) for seed in range(4))
    cast = 0.8 * np.eye(32)[0]
    data, test, val = (replace(d, matrix=d.matrix + np.outer(d.roles[d.template_of_row] == 0, cast)) for d in others)
    start = train(usual, hidden=[64], epochs=6, device="cpu")
    before, after = (
        AllPairs(test).score(aggregate_dataset(engine_of(model, tmp_path), test)[0]).tar[1e-2].value
        for model in (start, train(data, val, start=start, epochs=6, device="cpu"))
    )
    assert after > before + 0.05


def test_fine_tuned_weights_are_rounded_for_int8(small):
    seen = []
    tuned = train(small, small, start=train(small, **QUICK), progress=seen.append, **TUNING)
    assert seen[-1].best_epoch
    np.testing.assert_allclose(with_int8_weights(tuned).tensors["mlp.1.weight"], tuned.tensors["mlp.1.weight"], 1e-5)


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        ({"dim": 32}, {}, "dimension 16, and the checkpoint to start from 32"),
        ({"dim": 16, "row_norm": [10, 40]}, {}, "takes 10 to 40"),
        ({"dim": 16}, {"preset": "compact"}, "so preset can't be set"),
        ({"dim": 16}, {"summary": ["mean"]}, "so summary can't be set"),
        ({"dim": 16}, {"teacher_loss": 50}, "fine-tuning has no teacher"),
    ],
)
def test_a_checkpoint_that_doesnt_fit_is_refused(small, network, settings, message):
    with pytest.raises(InputError, match=message):
        train(small, start=random_checkpoint(hidden=[8], **network), **TUNING, **settings)


def test_fine_tuning_a_mean_pooling_checkpoint_trains_a_new_network_of_its_size(small):
    start = mean_pooling_checkpoint(Config(dim=16, hidden=(16,)))
    assert train(small, start=start, **TUNING).fingerprint == train(small, **QUICK).fingerprint


def test_another_checkpoint_with_a_zero_context_is_kept_as_the_start(small):
    start = mean_pooling_checkpoint(Config(dim=16, hidden=(16,)))
    start = replace(start, tensors=start.tensors | {"probe.weight": 2 * start.tensors["probe.weight"]})
    assert train(small, start=start, **TUNING).tensors["probe.weight"].diagonal().min() > 1.5
