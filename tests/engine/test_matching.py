"""The search, and the threshold that is set from strangers."""

import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import InputError
from conan_engine.data import Dataset, load_dataset
from conan_engine.evaluation import mean_pooling
from conan_engine.matching import calibrate, search
from conan_engine.matching.top_k import top_k
from conan_engine.synthetic import write_dataset
from helpers.support import LFW_FAR


def stored(vectors):
    rows = np.arange(len(vectors))
    return Dataset(vectors, rows, np.ones_like(rows), rows.astype(str), np.zeros(len(rows), np.int32))


def signs(rng, count):
    """Vectors whose cosines are exact in float32, and often equal."""
    return np.sign(rng.normal(size=(count, 16)))


@given(
    seed=st.integers(0, 1000),
    k=st.integers(1, 60),
    tile=st.sampled_from([1, 7, 2048]),
    threshold=st.sampled_from([None, -1, 0, 0.25, 0.3, 1e300]),
    kind=st.sampled_from(["random", "rising", "among themselves"]),
)
def test_the_search_equals_a_full_stable_sort(seed, k, tile, threshold, kind):
    rng = np.random.default_rng(seed)
    probes, gallery = signs(rng, 20), signs(rng, 50)
    gallery = {"random": gallery, "rising": gallery[np.argsort(gallery @ probes[0])]}.get(kind, probes)
    scores = probes @ gallery.T / 16
    probes[3], gallery[5], scores[3], scores[:, 5] = 0, np.nan, -np.inf, -np.inf
    if is_self := gallery is probes:
        scores[5] = scores[:, 3] = scores[np.diag_indices(20)] = -np.inf
    scores[scores < (-np.inf if threshold is None else threshold)] = -np.inf
    scores = np.pad(scores, ((0, 0), (0, k)), constant_values=-np.inf)
    order = np.argsort(-scores, kind="stable")[:, :k]
    expected = np.take_along_axis(scores, order, 1)

    whole = search(probes, None if is_self else 5 * gallery, k=k, threshold=threshold)
    tiled = [best for _, best in top_k(stored(probes), None if is_self else stored(gallery), k, threshold, tile)]
    for parts in ([whole], tiled):
        np.testing.assert_array_equal(np.vstack([part.scores for part in parts]), expected)
        indices = np.vstack([part.indices for part in parts])
        np.testing.assert_array_equal(indices, np.where(expected > -2, order, len(gallery)))
    np.testing.assert_array_equal(whole.found, expected > -2)


def test_neither_the_gallery_nor_the_scores_are_held():
    gallery = np.random.default_rng(0).standard_normal((100_000, 128), np.float32)
    tracemalloc.start()
    found = search(gallery[::1000], gallery, k=5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.indices[:, 0].tolist() == list(range(0, 100_000, 1000)) and peak < gallery.nbytes / 4


def test_lists_integers_and_empty_arrays():
    assert search([[3, 4]], np.eye(2, dtype=np.float16), k=1).scores.tolist() == [[np.float32(0.8)]]
    assert search([], np.eye(2), k=3).indices.shape == (0, 3)
    assert search(np.eye(2), [], k=1).found.tolist() == [[False], [False]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: search([1, 0], np.eye(2)), r"probes must be a \[count, D\] array.*shape \[2\]"),
        (lambda: search(np.eye(2), [[1, 0], [1]]), r"gallery must be a \[count, D\] array"),
        (lambda: search(np.eye(2), [["1", "0"]]), "gallery must be"),
        (lambda: search(np.eye(2), np.eye(3)), "2 wide, but the gallery's 3"),
        (lambda: search(np.eye(2), [[1, 0], [1, np.nan]]), "in the gallery, .* '1' holds NaN"),
        (lambda: search(np.eye(2), k=0), "at least 1"),
        (lambda: search(np.eye(2), k=1.5), "whole number"),
        (lambda: search(np.eye(2), threshold=np.nan), "finite number, not nan"),
        (lambda: search(np.eye(2), threshold=calibrate(np.eye(2), np.eye(2), fpir=0.5)), "not Calibration"),
        (lambda: calibrate(np.eye(2), np.eye(2), fpir=0), "between 0 and 1"),
        (lambda: calibrate(np.eye(2), np.eye(2), fpir=5), "between 0 and 1"),
        (lambda: calibrate(np.eye(2), [], fpir=0.5), "gallery has no template"),
        (lambda: calibrate(np.eye(2), np.zeros((1, 2)), fpir=0.5), "gallery has no template"),
        (lambda: calibrate([], np.eye(2), fpir=0.5), "at least 2 different people .* are 0"),
        (lambda: calibrate(np.ones((99, 2)), np.eye(2), fpir=0.01), "at least 100 different people .* are 99"),
        (lambda: calibrate(np.ones((500, 2)), np.eye(2), fpir=0.1, subjects=[1, 2] * 250), "498 repeat a person"),
        (lambda: calibrate(np.eye(2), np.eye(2), fpir=0.5, subjects=[1]), "2 vectors in the strangers, but 1"),
        (lambda: calibrate(np.eye(2), np.eye(2), fpir=0.5, gallery_subjects=[1, 2]), "give those too"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()


@given(
    seed=st.integers(0, 1000),
    sizes=st.lists(st.integers(1, 4), min_size=20, max_size=60),
    fpir=st.sampled_from(["0.05", "0.1", "0.29", "0.999"]),
)
def test_the_threshold_is_the_lowest_that_keeps_the_rate_despite_ties(seed, sizes, fpir):
    rng = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(len(sizes)), sizes)
    strangers, gallery = signs(rng, len(subjects)), signs(rng, 5)
    threshold = calibrate(strangers, gallery, fpir=float(fpir), subjects=subjects).threshold

    def bound(threshold):
        admitted = subjects[search(strangers, gallery, k=1, threshold=threshold).found[:, 0]]
        return (sum(Fraction(1, sizes[subject]) for subject in admitted) + 1) / Fraction(len(sizes) + 1)

    assert bound(threshold) <= Fraction(fpir) < bound(threshold - 3e-6)


@pytest.mark.parametrize(
    ("count", "fpir", "admitted"), [(100, 0.01, 0), (198, 0.01, 0), (199, 0.01, 1), (99, 0.29, 28)]
)
def test_one_template_each_gives_the_conservative_order_statistic(count, fpir, admitted):
    strangers, gallery = np.split(np.random.default_rng(0).normal(size=(count + 9, 8)), [count])
    threshold = calibrate(strangers, gallery, fpir=np.float64(fpir)).threshold
    assert search(strangers, gallery, k=1, threshold=threshold).found.sum() == admitted


def test_enrolled_people_misses_and_repeats_dont_move_the_threshold():
    strangers, gallery = np.split(np.random.default_rng(0).normal(size=(60, 8)), [50])
    plain = calibrate(strangers, gallery, fpir=0.1)
    vectors = np.vstack([strangers, np.repeat(strangers[:1], 500, 0), gallery[:2], np.zeros((70, 8))])
    subjects = [*range(50), *[0] * 500, "e\u0301", 107, *[None] * 70]
    mixed = calibrate(vectors, gallery, fpir=0.1, subjects=subjects, gallery_subjects=["\xe9", *np.arange(101, 110)])
    assert mixed.threshold == pytest.approx(plain.threshold, abs=1.5e-6)
    assert (mixed.gallery_size, mixed.strangers, mixed.people, mixed.enrolled, mixed.misses) == (10, 550, 50, 2, 70)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["generated", "lfw-far"])
def test_a_threshold_from_half_of_the_people_holds_for_the_other_half(data, tmp_path):
    path = LFW_FAR / "test.npy"
    if data == "generated":
        write_dataset(path := tmp_path / "X.npy", people=520, dim=32, seed=0)
    elif not path.exists():
        pytest.skip("needs the lfw-far embeddings")
    dataset, rng, rates = load_dataset(path), np.random.default_rng(0), []
    vectors, subjects, probes = mean_pooling(dataset), dataset.subject_ids, dataset.with_role("probe")
    people = np.unique(subjects[probes])[:320]
    gallery = vectors[~np.isin(subjects, people) & (dataset.roles == 1)]
    probes = probes[np.isin(subjects[probes], people)]
    scores = search(vectors[probes], gallery, k=1).scores[:, 0]
    for _ in range(100):
        is_used = np.isin(subjects[probes], rng.permutation(people)[:160])
        used = probes[is_used]
        rates.append(
            np.mean(scores[~is_used] >= calibrate(vectors[used], gallery, fpir=0.05, subjects=subjects[used]).threshold)
        )
    # One half's rate has a standard deviation of about 0.02, and so the mean of these one of 0.002.
    assert 0.04 <= np.mean(rates) <= 0.055
    assert np.mean((np.array(rates) >= 0.02) & (np.array(rates) <= 0.09)) >= 0.8


@pytest.mark.slow
def test_it_needs_only_numpy():
    script = "import sys; before = set(sys.modules)\nfrom conan_engine.matching import calibrate, search\n"
    script += "search([[1, 0]], [[1, 1]], threshold=calibrate([[1, 0], [0, 1]], [[1, 1]], fpir=0.5).threshold)\n"
    script += "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in loaded if not name.startswith("_")} == {"conan_engine", "conan_kernels", "numpy"}


def test_calibrate_takes_ids_as_a_table_does():
    vectors = np.random.default_rng(0).normal(size=(8, 4))
    subjects = [240, 241, np.nan, np.float32("nan"), None, ""]
    found = calibrate(vectors[:6], vectors[6:], fpir=0.5, subjects=subjects, gallery_subjects=np.array([240, np.nan]))
    assert (found.enrolled, found.people) == (1, 5)
    with pytest.raises(InputError, match=r"not '0\.01'"):
        calibrate(vectors[:6], vectors[6:], fpir="0.01")


@pytest.mark.parametrize("dtype", ["string", "Int64"])
def test_each_of_pandas_missing_ids_is_a_person_of_its_own(dtype):
    vectors = np.random.default_rng(0).normal(size=(6, 4))
    subjects, enrolled = pd.Series([1, None, None, None], dtype=dtype), pd.Series([2, None], dtype=dtype)
    found = calibrate(vectors[:4], vectors[4:], fpir=0.5, subjects=subjects, gallery_subjects=enrolled)
    assert (found.enrolled, found.people) == (0, 4)
