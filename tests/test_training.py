import csv
import json
import math
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from conan_engine import Cause, ConanError, Engine, InputError, TemplateError
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import PARTS
from conan_engine.data import Dataset, aggregate_dataset, load_dataset
from conan_engine.evaluation import AllPairs, mean_pooling
from conan_engine.model import CoNAN
from conan_engine.synthetic import write_dataset
from conan_engine.training import sampling, train
from conan_engine.training.loss import supervised_contrastive
from conan_engine.training.packed import Batch, forward
from conan_engine.training.scaling import for_scaled_rows
from support import LFW_FAR, command, faces, random_checkpoint

QUICK = {"hidden": [16], "epochs": 1, "batch_people": 8, "device": "cpu"}
SUMMARIES = st.sets(st.sampled_from(PARTS), min_size=1).map(lambda parts: [part for part in PARTS if part in parts])


def generated(folder, name, **options):
    write_dataset(folder / f"{name}.npy", **options)
    return load_dataset(folder / f"{name}.npy")


def engine_of(checkpoint, folder, backend="cpu"):
    checkpoint.save(folder / "model.safetensors")
    return Engine.load(folder / "model.safetensors", backend)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return generated(tmp_path_factory.mktemp("small"), "X", people=30, dim=16, seed=0)


@given(
    summary=st.just(list(PARTS)) | SUMMARIES,
    templates=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 1)), min_size=1, max_size=5),
    unit=st.booleans(),
)
def test_the_packed_network_has_the_models_values_and_gradients(summary, templates, unit):
    model = CoNAN.from_checkpoint(random_checkpoint(dim=16, hidden=[24, 24], summary=summary, pool_unit_rows=unit))
    rng, (lengths, roles) = np.random.default_rng(0), np.array(templates).T
    rows = [faces(rng, length, 16) for length in lengths]
    plain = [model(torch.from_numpy(one), oracle.ROLES[role]) for one, role in zip(rows, roles, strict=True)]
    expected = torch.stack([vector for vector, _ in plain]), torch.cat([weights for _, weights in plain])
    found = forward(model, Batch.pack(np.concatenate(rows), lengths, roles, torch.device("cpu")))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

    pull, parameters = torch.from_numpy(faces(rng, len(rows), 16)), list(model.parameters())
    gradients = [
        torch.autograd.grad(vectors, parameters, pull, materialize_grads=True) for vectors, _ in (found, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1)), min_size=1, max_size=10), st.booleans())
def test_the_loss_is_equation_12(labels, across_roles):
    people, roles = torch.tensor(labels).T
    vectors = torch.nn.functional.normalize(torch.from_numpy(faces(np.random.default_rng(0), len(labels), 4)))
    exponentials, terms = (vectors @ vectors.T / 0.1).exp().tolist(), []
    for i, row in enumerate(exponentials):
        others = [a for a in range(len(row)) if a != i and not (across_roles and roles[a] == roles[i])]
        if mates := [p for p in others if people[p] == people[i]]:
            terms.append(-np.mean([math.log(row[p] / sum(row[a] for a in others)) for p in mates]))
    loss = supervised_contrastive(vectors.requires_grad_(), people, 0.1, roles if across_roles else None)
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


def test_a_pass_meets_everyone_once_with_subsets_of_their_own_rows(small):
    batches = list(islice(sampling.Sampler(small, np.random.default_rng(0)).batches(10, 0.3), 3))
    assert sorted(np.concatenate([batch.template_ids for batch in batches])) == sorted(small.template_ids)
    owners = np.repeat(small.template_ids, small.lengths)
    for batch in batches:
        assert np.bincount(batch.people).tolist() == [3] * 10
        assert len(set(batch.places)) == len(batch.places) and batch.lengths.min() >= 1
        np.testing.assert_array_equal(owners[batch.places], np.repeat(batch.template_ids, batch.lengths))
    assert 0.5 < sum(len(batch.places) for batch in batches) / len(small.places) < 0.9


def test_a_draw_is_bounded_however_much_one_person_has():
    ids, roles = np.arange(20).astype(str), np.int32([0, 1] * 10)
    huge = Dataset(np.ones((20_000, 1)), np.arange(20_000), np.full(20, 1000), ids, roles, np.full(20, "one"))
    drawn = sampling.Sampler(huge, np.random.default_rng(0)).draw(np.array([0]))
    assert drawn.lengths.tolist() == [sampling.MAX_ROWS] * 2 * sampling.MAX_TEMPLATES


def test_held_out_people_are_not_trained_on(small):
    kept, held = sampling.hold_out(small, np.random.default_rng(0))
    assert (len(kept), len(held), kept.shared_people(held)) == (60, 30, 0)


@pytest.mark.parametrize(
    ("dim", "norm", "device"), [(64, 1, "cpu"), (50, 30, "cpu"), pytest.param(64, 1, "cuda", marks=pytest.mark.gpu)]
)
def test_it_beats_mean_pooling_on_new_people_at_any_scale(tmp_path, dim, norm, device):
    data, test = (generated(tmp_path, seed, people=100, dim=dim, seed=seed) for seed in (0, 1))
    data, test = (replace(dataset, matrix=dataset.matrix * norm) for dataset in (data, test))
    engine = engine_of(train(data, preset="compact", epochs=6, device=device), tmp_path, device)
    vectors, weights, _ = aggregate_dataset(engine, test)
    conan, mean = (AllPairs(test).score(found).tar_at_far[1e-2] for found in (vectors, mean_pooling(test)))
    assert conan > 0.75 and mean < 0.3

    with (tmp_path / "1.csv").open() as file:
        is_false = np.array([line["is_face"] == "0" for line in csv.DictReader(file)])
    assert weights[is_false].sum() < 0.1 * np.repeat(1 / test.lengths, test.lengths)[is_false].sum()
    for factor in (0.1, 10):
        with pytest.raises(TemplateError) as refusal:
            engine.aggregate([factor * test.matrix[:5]], role="probe")
        assert refusal.value.cause == Cause.ROW_NORM


@pytest.mark.skipif(not LFW_FAR.exists(), reason="needs the lfw-far embeddings")
def test_it_reaches_61_percent_on_real_faces(tmp_path):
    data, test = (load_dataset(LFW_FAR / f"{split}.npy") for split in ("train", "test"))
    vectors, _, _ = aggregate_dataset(engine_of(train(data, preset="compact", epochs=14), tmp_path), test)
    assert AllPairs(test).score(vectors).tar_at_far[1e-2] >= 0.61


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_seed_alone_decides_the_fingerprint(small, device):
    state, settings = torch.get_rng_state(), QUICK | {"device": device}
    first = train(small, seed=1, **settings)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert (
        first.fingerprint
        == train(small, seed=1, **settings).fingerprint
        != train(small, seed=2, **settings).fingerprint
    )


def test_it_stops_early_and_keeps_the_best_epoch(small):
    seen, settings = [], QUICK | {"probe_learning_rate": 0.02, "patience": 2}
    stopped = train(small, progress=seen.append, **settings | {"epochs": 50})
    assert seen[-1].epoch == seen[-1].best_epoch + 2 < 50
    assert stopped.fingerprint == train(small, **settings | {"epochs": seen[-1].best_epoch}).fingerprint


def test_the_probe_layer_has_its_own_rate(small):
    np.testing.assert_array_equal(train(small, probe_learning_rate=0, **QUICK).tensors["probe.weight"], np.eye(16))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "huge"}, "unknown preset 'huge'"),
        ({"summary": ["std"]}, "unknown summary part 'std'"),
        ({"summary": []}, "at least one"),
        ({"heads": 3}, "must divide dim"),
        ({"epochs": 0}, "epochs must be at least 1"),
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
        matrix[small.select(np.array([4])).places] = value
        return replace(small, matrix=matrix)

    for data, val, message in (
        (spoiled(np.nan), None, "template 's0-1-1' holds NaN"),
        (small, spoiled(-1e7), "template 's0-1-1' holds NaN, infinity or a magnitude"),
        (spoiled(0), None, "template 's0-1-1' holds no magnitude"),
        (replace(small, subject_ids=None), None, "no subject_id column"),
        (small.select(np.arange(9)), None, "needs at least 4 subjects .* has 3"),
        (small.select(small.with_role("probe")), small, "the training data needs at least 2 subjects"),
        (small, small.select(np.arange(3)), "the validation data needs at least 2 subjects"),
        (small, replace(small, matrix=small.matrix[:, :8]), "dimension 8"),
        (small, replace(small, matrix=small.matrix * 20), "scaled alike"),
    ):
        with pytest.raises(InputError, match=message):
            train(data, val, progress=lambda _: pytest.fail("it began to train"), **QUICK)


def test_the_command_passes_its_options_on(tmp_path):
    data = generated(tmp_path, "X", people=12, dim=16, seed=0)
    options = "--hidden 16,8 --heads 2 --summary Mean,token --temperature 0.1 --epochs 2 --seed 3 --device cpu --json"
    run = command("train", "X.npy", "--val", "X.npy", "-o", "m", "--extractor", "[b]é", *options.split(), cwd=tmp_path)
    assert "warning: 12 subjects are in both" in run.stderr and "epoch 2 of at most 2" in run.stderr
    settings = {"hidden": [16, 8], "heads": 2, "summary": ["token", "mean"], "temperature": 0.1, "extractor": "[b]é"}
    report = json.loads(run.stdout)
    assert settings.items() <= report["config"].items()
    expected = train(data, data, epochs=2, seed=3, device="cpu", **settings)
    assert report["fingerprint"] == Checkpoint.load(tmp_path / "m").fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("output", "message"),
    [("absent/m", "No such file"), (".", "a folder"), ("X.csv", "one of the inputs"), ("m.onnx", "`export`")],
)
def test_a_bad_output_path_fails_before_training(tmp_path, output, message):
    generated(tmp_path, "X", people=12, dim=16, seed=0)
    run = command("train", "X.npy", "-o", output, cwd=tmp_path)
    assert run.returncode == 1 and message in run.stderr and len(run.stderr.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["X.csv", "X.npy"]
