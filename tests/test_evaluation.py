import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve, top_k_accuracy_score

from conan_engine import Engine, InputError
from conan_engine.data import Dataset, aggregate_dataset, load_dataset
from conan_engine.evaluation import AllPairs, mean_pooling
from conan_engine.synthetic import write_dataset
from conan_export.serving import serve
from support import LFW_FAR, command


def labelled(probes, gallery):
    """One-row templates of these subjects, probes first."""
    subjects = np.array([*probes, *gallery]).astype(str)
    count, roles = len(subjects), np.repeat(np.int32([0, 1]), [len(probes), len(gallery)])
    return Dataset(np.ones((count, 1)), np.arange(count), np.ones(count, np.int64), subjects, roles, subjects)


def near(rng, subjects, noise, dim=8):
    vectors = rng.normal(size=(subjects.max() + 1, dim))[subjects] + noise * rng.normal(size=(len(subjects), dim))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@given(seed=st.integers(0, 1000), tied=st.booleans(), tile=st.sampled_from([7, 16, 2048]))
def test_tar_equals_scikit_learns(seed, tied, tile):
    rng = np.random.default_rng(seed)
    probes, gallery = rng.integers(12, size=40), rng.integers(3, 15, size=30)
    vectors = near(rng, np.concatenate([probes, gallery]), 0.7, dim=16)
    if tied:
        vectors = np.sign(vectors) / 4
    scores = (vectors[:40].astype(np.float64) @ vectors[40:].T).astype(np.float32)
    fpr, tpr, _ = roc_curve((probes[:, None] == gallery).ravel(), scores.ravel(), drop_intermediate=False)
    fars = [0.5, 0.1, 0.01, 0.001, *fpr[fpr > 0][:5]]
    found = AllPairs(labelled(probes, gallery), tile).score(vectors, fars).tar_at_far
    assert found == {far: pytest.approx(tpr[fpr <= far].max()) for far in fars}


@pytest.mark.parametrize("tile", [7, 2048])
def test_rank_1_equals_scikit_learns_over_the_mated_probes(tile):
    rng = np.random.default_rng(0)
    probes, gallery = rng.integers(25, size=100), np.arange(20)
    vectors = near(rng, np.concatenate([probes, gallery]), 0.8)
    scores = (vectors[:100] @ vectors[100:].T)[probes < 20]
    expected = top_k_accuracy_score(probes[probes < 20], scores, k=1, labels=gallery)
    assert 0.2 < expected < 0.9
    assert AllPairs(labelled(probes, gallery), tile).score(vectors).rank_1 == pytest.approx(expected)


def test_equal_vectors_earn_nothing_and_rare_rates_are_not_guessed():
    vectors = np.tile(near(np.random.default_rng(0), np.array([0]), 0, dim=515), (22, 1))
    metrics = AllPairs(labelled(range(11), range(11))).score(vectors)
    assert metrics.rank_1 == 0 and metrics.tar_at_far == {1e-1: 0, 1e-2: 0, 1e-3: None, 1e-4: None}


def test_the_score_matrix_is_never_held():
    subjects = np.arange(3000)
    pairs, vectors = (
        AllPairs(labelled(subjects, subjects), 256),
        near(np.random.default_rng(0), np.tile(subjects, 2), 0),
    )
    tracemalloc.start()
    metrics = pairs.score(vectors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics.rank_1 == 1 and peak < 3000 * 3000 * 4 / 10


@pytest.mark.parametrize(
    ("probes", "gallery", "message"),
    [("ab", "cd", "no subject has both"), ("ab", "", "no subject has both"), ("aa", "a", "of one subject")],
)
def test_data_with_nothing_to_measure(probes, gallery, message):
    with pytest.raises(InputError, match=message):
        AllPairs(labelled(probes, gallery))


def test_mean_pooling_is_the_direction_of_the_mean():
    matrix = np.float16([[60000, 0], [1, 1], [60000, 0], [-1, -1], [0, 44800], [0, 44800]])
    dataset = Dataset(matrix, np.array([0, 2, 4, 5, 1, 3]), np.array([4, 2]), np.array(["a", "b"]), np.int32([0, 1]))
    np.testing.assert_allclose(mean_pooling(dataset), [np.divide([75, 56], np.hypot(75, 56)), [0, 0]], rtol=1e-6)


@pytest.mark.skipif(not LFW_FAR.exists(), reason="needs the lfw-far embeddings")
def test_mean_pooling_on_real_faces_gives_the_known_figures():
    dataset = load_dataset(LFW_FAR / "test.npy")
    metrics = AllPairs(dataset).score(mean_pooling(dataset), [1e-1, 1e-2, 1e-3])
    assert [round(100 * share, 1) for share in (*metrics.tar_at_far.values(), metrics.rank_1)] == [43.9, 7.8, 0.7, 9.8]


@pytest.fixture(scope="module")
def data_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "X.npy"
    write_dataset(path, people=20, dim=16, seed=0)
    return path


def test_the_command_reports_both_methods_without_torch(data_file, model_file):
    path, checkpoint = model_file(dim=16)
    dataset = load_dataset(data_file)
    pairs = AllPairs(dataset)
    conan, mean = pairs.score(aggregate_dataset(Engine.load(path), dataset)[0]), pairs.score(mean_pooling(dataset))

    script = "import sys; sys.modules['torch'] = None; from conan_cli.main import main; main()"
    line = [sys.executable, "-c", script, "evaluate", path, data_file, "--backend", "cpu", "--json"]
    report = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    assert (report["fingerprint"], report["mated_pairs"], report["non_mated_pairs"]) == (
        checkpoint.fingerprint,
        40,
        760,
    )
    for name, metrics in (("conan", conan), ("mean_pooling", mean)):
        rates = dict(zip(["1e-1", "1e-2", "1e-3", "1e-4"], metrics.tar_at_far.values(), strict=True))
        assert report[name] == {"tar_at_far": rates, "rank_1": metrics.rank_1}

    shown = command("evaluate", path, data_file).stdout.splitlines()[2].split()
    assert shown[3:] == [f"{100 * mean.tar_at_far[1e-2]:.1f}", "-", "-", f"{100 * mean.rank_1:.1f}"]


def test_a_server_scores_as_its_checkpoint(data_file, model_file):
    path, _ = model_file(dim=16)
    expected = json.loads(command("evaluate", path, data_file, "--json").stdout)
    with serve(path, backend="cpu") as server:
        for url in (server.grpc_url, server.http_url):
            assert json.loads(command("evaluate", "--url", url, data_file, "--json").stdout) == expected


def test_the_command_refuses_in_one_line(data_file, model_file):
    for arguments, message in (
        ([data_file], "give either MODEL and DATA, or --url and DATA"),
        ([model_file(dim=8)[0], data_file], "template 's0-0-0' has the wrong dimension: 16, not 8"),
    ):
        run = command("evaluate", *arguments)
        assert (run.returncode, run.stdout, run.stderr) == (1, "", f"error: {message}\n")
