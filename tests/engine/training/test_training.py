"""The packed network, the loss, and what `train` learns and refuses."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import Cause, ConanError, Engine, InputError, TemplateError
from conan_engine.config import PARTS, Config
from conan_engine.data import Dataset, aggregate_dataset
from conan_engine.evaluation import AllPairs, mean_pooling
from conan_engine.folding import fold
from conan_engine.model import CoNAN
from conan_engine.training import Settings, train
from conan_engine.training.agreement import Agreement
from conan_engine.training.batch import PackedBatch
from conan_engine.training.calibration import with_float32_layers
from conan_engine.training.conan import PackedCoNAN
from conan_engine.training.loss import LabelledVectors, supervised_contrastive
from conan_engine.training.method import RowPCA
from conan_engine.training.rescaling import equalised, for_scaled_rows, with_int8_weights
from helpers import learning, oracle
from helpers.learning import CPU, DEVICES, QUICK, engine_of, false_weight, generated
from helpers.support import faces, random_checkpoint

small = learning.small
SUMMARIES = st.sets(st.sampled_from(PARTS), min_size=1).map(lambda parts: [part for part in PARTS if part in parts])


@pytest.mark.slow
@given(
    summary=st.just(list(PARTS)) | SUMMARIES,
    hidden=st.sampled_from([[24, 24], [64, 12, 20], [4, 4], [8], []]),
    templates=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 1)), min_size=1, max_size=5),
    heads=st.sampled_from([1, 4, 16]),
    unit=st.booleans(),
    is_new=st.booleans(),
)
def test_the_packed_network_is_the_model_and_folds_back_into_it(small, summary, hidden, templates, heads, unit, is_new):
    checkpoint = random_checkpoint(dim=16, hidden=hidden, heads=heads, summary=summary, pool_unit_rows=unit)
    packed = PackedCoNAN(RowPCA(small, 1), Settings(), checkpoint.config, start=None if is_new else checkpoint).eval()
    rng, (lengths, roles) = np.random.default_rng(0), np.array(templates).T
    rows = [faces(rng, length, 16) for length in lengths]
    batch = PackedBatch(
        Dataset(np.concatenate(rows), np.arange(lengths.sum()), lengths, lengths.astype(str), roles), 1, CPU
    )

    def plainly(checkpoint):
        model, pairs = CoNAN.from_checkpoint(checkpoint), zip(rows, roles, strict=True)
        return torch.stack([model(torch.from_numpy(one), oracle.ROLES[role])[0] for one, role in pairs])

    if not is_new:
        torch.testing.assert_close(packed(batch), plainly(checkpoint), atol=2e-5, rtol=0)
    with torch.no_grad():
        for tensor in packed.parameters():
            tensor += torch.from_numpy(rng.normal(0, 0.05, tensor.shape))
    torch.testing.assert_close(plainly(packed.to_checkpoint()), packed(batch), atol=2e-5, rtol=0)


@given(
    labels=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1)), min_size=1, max_size=10),
    across_roles=st.booleans(),
    fresh=st.integers(1, 10),
)
def test_the_loss_is_equation_12_over_the_batch_and_the_memory(labels, across_roles, fresh):
    subjects, roles = torch.tensor(labels).T
    vectors = torch.nn.functional.normalize(torch.from_numpy(faces(np.random.default_rng(0), len(labels), 4)))
    exponentials, terms = (vectors @ vectors.T / 0.1).exp().tolist(), []
    for i, row in enumerate(exponentials[:fresh]):
        others = [a for a in range(len(row)) if a != i and not (across_roles and roles[a] == roles[i])]
        if mates := [p for p in others if subjects[p] == subjects[i]]:
            terms.append(-np.mean([math.log(row[p] / sum(row[a] for a in others)) for p in mates]))
    vectors.requires_grad_()
    batch, memory = (LabelledVectors(vectors[at], subjects[at], roles[at]) for at in (slice(fresh), slice(fresh, None)))
    loss = supervised_contrastive(batch, 0.1, across_roles=across_roles, memory=memory)
    assert loss.item() == pytest.approx(np.mean(terms or [0]), abs=1e-4)
    assert torch.autograd.grad(loss, vectors)[0].isfinite().all()


@given(summary=st.just(list(PARTS)) | SUMMARIES, scale=st.sampled_from([1 / 64, 32]), unit=st.booleans())
def test_a_scale_folds_into_the_weights(summary, scale, unit):
    checkpoint = random_checkpoint(dim=16, hidden=[24], summary=summary, pool_unit_rows=unit)
    rows, config = faces(np.random.default_rng(0), 6, 16), json.loads(checkpoint.config.to_json())
    for role in oracle.ROLES:
        found = oracle.aggregate(for_scaled_rows(checkpoint, scale).tensors, config, scale * rows, role)
        expected = oracle.aggregate(checkpoint.tensors, config, rows, role)
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-9)


@given(summary=st.just(list(PARTS)) | SUMMARIES, hidden=st.sampled_from([[24, 8], []]))
def test_equalising_changes_no_vector(small, summary, hidden):
    checkpoint = random_checkpoint(dim=16, hidden=hidden, summary=summary)
    rows, config = faces(np.random.default_rng(0), 6, 16), json.loads(checkpoint.config.to_json())
    found, expected = (
        oracle.aggregate(one.tensors, config, rows, "probe") for one in (equalised(checkpoint, small), checkpoint)
    )
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-5)


@pytest.mark.parametrize("summary", [list(PARTS), ["mean"]])
def test_rounded_weights_are_what_int8_makes_of_them(summary):
    checkpoint = random_checkpoint(dim=16, hidden=[32], summary=summary)
    for exact, rounded in zip(fold(checkpoint).layers, fold(with_int8_weights(checkpoint)).layers, strict=True):
        blocks = rounded.weight.reshape(len(rounded.weight), -1, 16 if len(rounded.weight) == 32 else 32)
        levels = 127 * blocks / abs(blocks).max(2, keepdims=True)
        np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
        np.testing.assert_allclose(rounded.weight, exact.weight, atol=abs(exact.weight).max() / 250)
        np.testing.assert_allclose(rounded.bias, exact.bias, atol=0.02 * abs(exact.bias).max())


def test_equalising_mends_units_that_int8_would_round_away(small, tmp_path):
    checkpoint, scales = random_checkpoint(dim=16, hidden=[32]), np.float32([300] + [1] * 31)
    tensors = {name: checkpoint.tensors[name] for name in ("mlp.0.weight", "mlp.0.bias", "mlp.1.weight")}
    factors = scales[:, None], scales, 1 / scales
    skewed = {name: tensor * factor for (name, tensor), factor in zip(tensors.items(), factors, strict=True)}
    skewed = replace(checkpoint, tensors=checkpoint.tensors | skewed)
    exact, errors = aggregate_dataset(engine_of(checkpoint, tmp_path), small)[0], []
    for one in (skewed, equalised(skewed, small)):
        one.save(tmp_path / "one.safetensors")
        rounded = aggregate_dataset(Engine.load(tmp_path / "one.safetensors", "cpu", "int8"), small)[0]
        errors.append(np.linalg.norm(rounded - exact, axis=1).mean())
    assert errors[1] < errors[0] / 1.5


@pytest.mark.parametrize(("spoiled", "kept"), [(None, ()), (2, (2,)), (1, (1, 2))])
def test_calibration_keeps_the_layers_that_int8_would_spoil_in_float32(small, tmp_path, spoiled, kept):
    checkpoint = random_checkpoint(dim=16, hidden=[64, 32], temperature=1, float32_layers=[0])
    if spoiled:  # by one huge input, beside which the others lose their digits
        tensors = {name: tensor.copy() for name, tensor in checkpoint.tensors.items()}
        tensors[f"mlp.{spoiled - 1}.bias"][0], tensors[f"mlp.{spoiled}.weight"][:, 0] = 1e4, 0
        checkpoint = replace(checkpoint, tensors=tensors)
    calibrated = with_float32_layers(checkpoint, [small])
    assert calibrated.config.float32_layers == kept
    calibrated.save(path := tmp_path / "model.safetensors")
    exact, rounded = (aggregate_dataset(Engine.load(path, "cpu", one), small)[0] for one in ("fp32", "int8"))
    assert 0 < np.quantile(np.linalg.norm(rounded - exact, axis=1), 0.99) <= 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("people", "dim", "norm", "device"),
    [
        (100, 64, 1, "cpu"),
        (100, 50, 30, "cpu"),
        (30, 128, 1, "cpu"),
        pytest.param(100, 64, 1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_it_beats_mean_pooling_on_new_subjects_at_any_scale(tmp_path, people, dim, norm, device):
    data, test = (
        generated(tmp_path, seed, people=count, dim=dim, seed=seed) for seed, count in enumerate([people, 100])
    )
    data, test = (replace(dataset, matrix=dataset.matrix * norm) for dataset in (data, test))
    engine = engine_of(train(data, preset="compact", epochs=8, device=device), tmp_path, device)
    vectors, weights, _ = aggregate_dataset(engine, test)
    conan, mean = (AllPairs(test).score(found).tar[1e-2].value for found in (vectors, mean_pooling(test)))
    assert conan > 0.75 and conan > mean + 0.4
    assert false_weight(weights, test, tmp_path / "1.csv") < 0.2
    for factor in (0.1, 10):
        with pytest.raises(TemplateError) as refusal:
            engine.aggregate([factor * test.matrix[:5]], role="probe")
        assert refusal.value.cause == Cause.ROW_NORM


@pytest.mark.parametrize("device", DEVICES)
def test_the_seed_alone_decides_the_fingerprint(small, device):
    state, settings = torch.get_rng_state(), QUICK | {"device": device, "memory": 50, "composed": 0.5}
    first = train(small, seed=1, **settings)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    again, other = (train(small, seed=seed, **settings) for seed in (1, 2))
    assert first.fingerprint == again.fingerprint != other.fingerprint


@pytest.mark.slow
def test_each_training_option_changes_the_result(small):
    changes = [{}, {"memory": 8}, {"memory": 80}, {"composed": 1}, {"least_kept": 1}, {"across_roles": False}]
    changes += [{"dropout": 0.5}, {"pooled_loss": 0}, {"intruders": 0}, {"close_ups": 0}, {"intruder_loss": 0}]
    changes += [{"teacher_loss": 0}, {"teacher_loss": 1}]
    assert len({train(small, **QUICK | change).fingerprint for change in changes}) == len(changes)


def test_templates_with_no_face_are_left_out(small):
    matrix = small.matrix.copy()
    matrix[small.select(np.array([4])).row_indices], matrix[small.select(np.array([7])).row_indices] = np.nan, 0
    without = small.select(np.delete(np.arange(len(small)), [4, 7]))
    assert train(replace(small, matrix=matrix), **QUICK).fingerprint == train(without, **QUICK).fingerprint


def test_templates_of_one_row_train_the_probe_layer(small):
    single = replace(small, row_indices=small.row_indices[small.offsets[:-1]], lengths=np.ones(len(small), np.int64))
    seen = []
    train(single, single, progress=seen.append, **QUICK)
    losses = [progress.best_loss for progress in seen if progress.is_teacher]
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_it_stops_early_and_keeps_the_best_epoch(small):
    seen, settings = [], QUICK | {"probe_learning_rate": 0.02, "patience": 2}
    stopped = train(small, progress=seen.append, **settings | {"epochs": 50})
    assert seen[-1].epoch == seen[-1].best_epoch + 2 < 50
    assert stopped.fingerprint == train(small, **settings | {"epochs": seen[-1].best_epoch}).fingerprint


def test_the_probe_layer_has_its_own_rate(small):
    checkpoint = train(small, probe_learning_rate=0, whitening=0, **QUICK)
    np.testing.assert_array_equal(checkpoint.tensors["probe.weight"], np.eye(16))


def test_the_probe_layer_starts_by_shrinking_what_varies_within_a_template(small):
    matrix = small.matrix.copy()
    matrix[:, 3] += np.random.default_rng(0).normal(size=len(matrix))
    start = train(replace(small, matrix=matrix), probe_learning_rate=0, **QUICK).tensors["probe.weight"].diagonal()
    assert start[3] < 0.6 * np.delete(start, 3).min()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "huge"}, "unknown preset 'huge'"),
        ({"summary": ["std"]}, "unknown summary part 'std'"),
        ({"summary": []}, "at least one"),
        ({"heads": 3}, "must divide dim"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"memory": -1}, "memory must be"),
        ({"composed": 2}, "composed must be"),
        ({"intruders": 2}, "intruders must be"),
        ({"close_ups": -1}, "close_ups must be"),
        ({"intruder_loss": math.nan}, "intruder_loss must be"),
        ({"teacher_loss": -1}, "teacher_loss must be"),
        ({"teacher_loss": 0, "unlabelled": True}, "needs a teacher loss above 0"),
        ({"whitening": math.inf}, "whitening must be"),
        ({"seed": -1}, "seed must be"),
        ({"learning_rate": math.nan}, "learning_rate must be"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, "can't train on cuda:99"),
        ({"loss_temperature": 1e-44}, "diverged"),
    ],
)
def test_bad_settings_are_refused(small, settings, message):
    with pytest.raises(ConanError, match=message):
        train(small, **QUICK | settings)


def test_bad_data_is_refused_before_the_first_batch(small):
    def spoiled(value):
        matrix = small.matrix.copy()
        matrix[small.select(np.array([4])).row_indices, 0] = value
        return replace(small, matrix=matrix)

    for data, val, message in (
        (spoiled(np.nan), None, "template 's0-1-1' holds NaN"),
        (small, spoiled(-1e7), "template 's0-1-1' holds NaN, infinity or a magnitude"),
        (replace(small, fingerprint=1), None, "aggregated already"),
        (replace(small, subject_ids=None), None, "no subject_id column"),
        (small.select(np.arange(9)), None, "needs at least 4 subjects .* has 3"),
        (small.select(small.with_role("probe")), small, "the training data needs at least 2 subjects"),
        (small, small.select(np.arange(3)), "the validation data needs at least 2 subjects"),
        (small, replace(small, matrix=small.matrix[:, :8]), "dimension 8"),
        (small, replace(small, matrix=small.matrix * 20), "scaled alike"),
    ):
        with pytest.raises(InputError, match=message):
            train(data, val, progress=lambda _: pytest.fail("it began to train"), **QUICK)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_autograd_mode_changes_nothing(small, mode):
    with mode():
        checkpoint = train(small, **QUICK)
    assert checkpoint.fingerprint == train(small, **QUICK).fingerprint


@pytest.mark.parametrize("summary", [("mean",), ("median",), ("attention",), PARTS])
def test_every_sum_of_the_pools_learns(small, summary):
    config = Config(dim=16, hidden=(32, 32), summary=summary)
    agreement = Agreement(RowPCA(small, 1), config, 1, sample := torch.randn(8, 16 * len(summary)))
    agreement(sample)[1].square().sum().backward()
    assert len(agreement.gains) == 2 and agreement.gains.grad.any(1).all()
