"""Each method against its equations, written out for one template at a time."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from conan_engine import InputError, TemplateError, baselines
from conan_engine.baselines import nan, proxy_fusion
from conan_engine.baselines.comparison import build, run
from conan_engine.baselines.whitened import WhitenedMean
from conan_engine.data import aggregate_dataset
from conan_engine.evaluation import AllPairs, mean_pooling, media_pooling
from conan_engine.training import Settings, train
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import RowPCA
from helpers import learning
from helpers.learning import CPU, DEVICES, QUICK, engine_of, generated

small = learning.small


def scrambled(name, dataset):
    torch.manual_seed(0)
    method = build(baselines.METHODS[name], RowPCA(dataset, 1), Settings(hidden=[8]))
    for tensor in method.requires_grad_(False).eval().parameters():
        tensor += 0.1 * torch.randn_like(tensor)
    return method


def plain_nan(method, rows, role):
    scale = nan.GAIN * method.preconditioner
    first = (rows @ scale @ method.query).softmax(0) @ rows
    return (rows @ scale @ torch.tanh(method.transfer(first - method.centre))).softmax(0) @ rows


def plain_mcn(method, rows, role):
    visual, content, of_mean = method.directions @ method.preconditioner
    alpha = torch.sigmoid((rows - method.centre) @ visual + method.biases[0])
    mean = alpha @ rows / alpha.sum()
    beta = torch.sigmoid((mean - method.centre) @ of_mean + (rows - method.centre) @ content + method.biases[1])
    return (alpha * beta) @ rows / (alpha * beta).sum()


def plain_proxy_fusion(method, rows, role):
    proxies = method.proxies[role]
    relevance = F.cosine_similarity(method.routing(rows)[:, None], method.routing(proxies), dim=2).sum(0)
    moments = (torch.cat([rows.mean(0), rows.var(0, correction=0)]) - method.summary_centre) * proxy_fusion.MOMENT_GAIN
    scored = rows @ method.probe_scoring.T if role == 0 else rows
    parts = []
    for expert in relevance.argsort(descending=True)[:4]:
        context = method.experts[expert](torch.cat([moments, proxies[expert]]) * 16**0.5)
        parts.append((proxy_fusion.GAIN * scored @ method.preconditioner @ context).softmax(0) @ F.normalize(rows))
    return torch.stack(parts)


@pytest.mark.parametrize("layer", ["", "+probe"])
@pytest.mark.parametrize(
    ("name", "plain"), [("nan", plain_nan), ("mcn", plain_mcn), ("proxyfusion", plain_proxy_fusion)]
)
def test_a_method_computes_its_equations(small, name, plain, layer):
    method, batch = scrambled(name + layer, small), PackedBatch(small, 1, CPU)
    for vector, rows, role in zip(method(batch), batch.rows.split(small.lengths.tolist()), small.roles, strict=True):
        pooled = plain(method, rows, role)
        expected = method.probe(pooled - method.centre) if layer and role == 0 else pooled
        torch.testing.assert_close(vector, F.normalize(expected.flatten(), dim=0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "untrained"), [("mean", mean_pooling), ("ijb", media_pooling)])
def test_a_probe_layer_is_trained_behind_the_same_pooling_that_is_scored_without(small, name, untrained):
    scores = np.random.default_rng(0).random(len(small.row_indices), np.float32)
    data = replace(small, media=2 * small.template_of_row + (small.row_indices % 3 == 0), scores=scores)
    np.testing.assert_allclose(scrambled(name, data)(PackedBatch(data, 1, CPU)), untrained(data), atol=1e-6)


def test_the_whitened_mean_computes_its_equations(small):
    rows = small.rows().astype(np.float64)
    covariance = np.cov(rows.T)
    precision = np.linalg.inv(covariance + np.trace(covariance) / small.dim * np.eye(small.dim))
    means = np.stack([part.mean(0) for part in np.split(rows, small.offsets[1:-1])]) - rows.mean(0)
    products, vectors = means @ precision @ means.T, WhitenedMean(small)(small)
    norms = np.sqrt(products.diagonal())
    np.testing.assert_allclose(vectors @ vectors.T, products / np.outer(norms, norms), atol=1e-5)


def test_the_proxy_loss_draws_proxies_to_the_corners_of_a_regular_simplex(small):
    method = scrambled("proxyfusion", small)
    torch.testing.assert_close(method.corners @ method.corners.T, 1.1 * torch.eye(11) - 0.1)
    expected = 0
    for proxies in F.normalize(method.routing(method.proxies), dim=2):
        for i, cosines in enumerate((method.corners @ proxies.T).tolist()):
            expected += math.log1p(math.exp(-5 * (cosines.pop(i) - 0.1))) / 5
            expected += math.log1p(sum(math.exp(40 * (cosine - 0.1)) for cosine in cosines)) / 40
    assert method.penalty().item() == pytest.approx(0.01 * expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_trained_method_beats_mean_pooling_on_new_subjects(tmp_path, device):
    data, test = (generated(tmp_path, seed, people=60, dim=32, seed=seed) for seed in (0, 1))
    found = run(baselines.choose(None, test), data, test, Settings(hidden=[32], epochs=4, device=device))
    tars = {variant.name: AllPairs(test).score(pool(test)).tar[1e-1].value for variant, pool in found}
    assert list(tars) == [name for name in baselines.METHODS if "ijb" not in name]
    mean = tars.pop("mean")
    assert min(tars.values()) > mean + 0.1, (mean, tars)


@pytest.mark.slow
def test_the_conan_compared_is_the_one_that_train_writes(small, tmp_path):
    data = replace(small, matrix=small.matrix * 30)
    variants = [baselines.METHODS["conan"], baselines.ABLATION[1]]
    found = iter(run(variants, data, data, Settings(seed=5, **QUICK), seeds=2))
    for seed in (5, 6):
        for change in ({}, {"summary": ["mean", "var"]}):
            engine = engine_of(train(data, seed=seed, **QUICK | change), tmp_path)
            np.testing.assert_allclose(next(found)[1](data), aggregate_dataset(engine, data)[0], atol=1e-4)


@pytest.mark.slow
def test_a_template_with_no_face_gets_zeros_from_every_method(small):
    matrix = small.matrix.copy()
    matrix[small.select(np.array([4])).row_indices] = np.nan
    test = replace(small, matrix=matrix).with_faces()
    for _, pool in run(baselines.choose(None, small), small, test, Settings(**QUICK)):
        np.testing.assert_allclose(np.linalg.norm(pool(test), axis=1), np.arange(len(small)) != 4, atol=1e-5)


def test_test_data_that_doesnt_fit_is_refused_before_training(small):
    spoilt = small.matrix.copy()
    spoilt[0, 0] = np.inf
    for matrix, error, message in (
        (small.matrix[:, :8], InputError, "test rows have dimension 8"),
        (small.matrix * 20, InputError, "scaled alike"),
        (small.matrix * np.nan, InputError, "no template has a usable face"),
        (spoilt, TemplateError, "template 's0-0-0' holds NaN, infinity"),
    ):
        test = replace(small, matrix=matrix).with_faces()
        with pytest.raises(error, match=message):
            next(run(baselines.ABLATION, small, test, Settings(), progress=pytest.fail))


@pytest.mark.parametrize(
    ("names", "message"), [(["nan", "caface"], "unknown method 'caface'"), ([], "choose from"), (["ijb"], "media_id")]
)
def test_a_method_that_cant_run_is_refused(small, names, message):
    with pytest.raises(InputError, match=message):
        baselines.choose(names, small)
