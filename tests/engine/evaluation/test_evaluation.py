"""The metrics against scikit-learn and their definitions, the bootstrap, and the reading of pair lists."""

import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve, top_k_accuracy_score

from conan_engine import InputError
from conan_engine.data import Dataset, load_dataset
from conan_engine.evaluation import AllPairs, Metrics, PairList, mean_pooling, media_pooling
from conan_engine.evaluation.roc import Bootstrap, Roc
from conan_engine.evaluation.vectors import unit_vectors
from helpers.support import LFW_FAR


def labelled(probes, gallery):
    """One-row templates of these subjects, probes first."""
    subjects = np.array([*probes, *gallery]).astype(str)
    count, roles = len(subjects), np.repeat(np.int32([0, 1]), [len(probes), len(gallery)])
    return Dataset(np.ones((count, 1)), np.arange(count), np.ones(count, np.int64), subjects, roles, subjects)


def listed(dataset):
    """Every probe with every gallery template, as a list."""
    pairs = np.reshape(np.meshgrid(dataset.with_role("probe"), dataset.with_role("gallery"), indexing="ij"), (2, -1))
    return PairList(dataset, pairs, np.equal(*dataset.people[pairs]))


def tars(metrics):
    return {far: estimate.value for far, estimate in metrics.tar.items()}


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
    dataset = labelled(probes, gallery)
    for protocol in (AllPairs(dataset, tile), listed(dataset)):
        found = tars(protocol.score(vectors, fars))
        assert found == {far: pytest.approx(tpr[fpr <= far].max()) for far in fars}


@pytest.mark.parametrize("tile", [7, 2048])
def test_rank_k_equals_scikit_learns_over_the_mated_probes(tile):
    rng = np.random.default_rng(0)
    probes, gallery = rng.integers(25, size=100), np.arange(20)
    vectors = near(rng, np.concatenate([probes, gallery]), 0.8)
    scores = (vectors[:100] @ vectors[100:].T)[probes < 20]
    expected = [top_k_accuracy_score(probes[probes < 20], scores, k=k, labels=gallery) for k in range(1, 20)]
    found = AllPairs(labelled(probes, gallery), tile).score(vectors)
    assert 0.2 < expected[0] < 0.9 and found.cmc == pytest.approx([*expected, 1])
    assert [found.rank[k].value for k in (1, 5, 10)] == pytest.approx([expected[0], expected[4], expected[9]])


@given(seed=st.integers(0, 1000), tied=st.booleans(), subjects=st.sampled_from([20, 40]))
@patch("conan_engine.evaluation.all_pairs.FPIRS", [0.3, 0.1])
def test_ranks_and_fnir_equal_their_definitions(seed, tied, subjects):
    rng = np.random.default_rng(seed)
    probes, gallery = rng.integers(subjects, size=120), np.arange(30) % 20
    vectors = near(rng, np.concatenate([probes, gallery]), 0.6, dim=16)
    vectors = np.sign(vectors) / 4 if tied else vectors
    scores, is_mate = vectors[:120].astype(np.float64) @ vectors[120:].T, probes[:, None] == gallery
    mate, other = (np.where(among, scores, -2).max(1) for among in (is_mate, ~is_mate))
    mated = probes < 20
    non_mated = other if mated.all() else other[~mated]
    found = AllPairs(labelled(probes, gallery), 16).score(vectors)
    for fpir, estimate in found.fnir.items():
        thresholds = [t for t in (*mate, 2) if np.mean(non_mated >= t) <= fpir]
        assert estimate.value == pytest.approx(min(np.mean(((mate < t) | (mate <= other))[mated]) for t in thresholds))
    ahead = ((scores >= mate[:, None]) & ~is_mate).sum(1)[mated]
    assert found.cmc == pytest.approx([np.mean(ahead < k) for k in range(1, 31)])


@given(seed=st.integers(0, 1000), tied=st.booleans(), noise=st.sampled_from([0.002, 0.8]))
@patch("conan_engine.evaluation.all_pairs.FPIRS", [0.3, 0.1])
def test_a_threshold_as_printed_gives_the_stated_rates(seed, tied, noise):
    rng = np.random.default_rng(seed)
    probes, gallery = rng.integers(40, size=120), np.arange(20)
    subjects = np.concatenate([probes, gallery])
    vectors = near(rng, subjects * (noise > 0.1), noise, dim=16)  # with little noise, all scores crowd below 1
    vectors = np.sign(vectors) / 4 if tied else unit_vectors(vectors, subjects)[0]
    found = AllPairs(labelled(probes, gallery), 64).score(vectors, [1, 0.1, 0.01, 0.001])
    units, is_mate = unit_vectors(vectors, subjects)[0].astype(np.float64), probes[:, None] == gallery
    scores = (units[:120] @ units[120:].T).astype(np.float32)
    mate, other = (np.where(among, scores, -2).max(1) for among in (is_mate, ~is_mate))
    for precision in (np.float32, np.float64):
        for far, tar in found.tar.items():
            is_accepted = scores >= precision(tar.threshold_text())
            assert is_accepted[is_mate].mean() == tar.value and is_accepted[~is_mate].mean() <= far
            assert far == 1 or np.mean(scores[~is_mate] >= tar.threshold - 2e-4) > far
        for fpir, fnir in found.fnir.items():
            threshold = precision(fnir.threshold_text())
            assert np.mean(((mate < threshold) | (mate <= other))[probes < 20]) == pytest.approx(fnir.value)
            assert np.mean(other[probes >= 20] >= threshold) <= fpir


@pytest.mark.parametrize("tile", [7, 2048])
def test_the_breakdowns_equal_their_definitions(tile):
    rng = np.random.default_rng(0)
    probes, gallery = np.arange(60) % 30, np.arange(25)
    lengths = np.append(rng.choice([1, 3, 12, 700], 60, p=[0.05, 0.4, 0.5, 0.05]), np.ones(25, int))
    dataset = replace(labelled(probes, gallery), lengths=lengths)
    vectors = near(rng, np.concatenate([probes, gallery]), 0.8)
    scores, is_mate = vectors[:60] @ vectors[60:].T, probes[:, None] == gallery
    found = AllPairs(dataset, tile).score(vectors, draws=5)
    groups = {"1-4": (lengths[:60] < 5) & (probes < 25), "5+": (lengths[:60] >= 5) & (probes < 25)}
    assert found.length_counts == {label: group.sum() for label, group in groups.items()}
    for label, group in groups.items():
        assert found.by_length["rank-1"][label].value == np.mean((scores.argmax(1) == probes)[group])
        accepted = scores[group][is_mate[group]] >= found.tar[1e-2].threshold
        assert found.by_length["TAR@1e-2"][label].value == accepted.mean()
    assert found.open_set[:, 0] == pytest.approx([0.1, found.fnir[0.1].value])
    assert found.open_set[:, -1] == pytest.approx([1, 1 - found.rank[1].value], abs=0.05)
    for worst in (found.false_accepts, listed(dataset).score(vectors).false_accepts):
        highest, first, second = map(np.array, zip(*worst, strict=True))
        assert highest == pytest.approx(scores[first, second - 60]) and (np.diff(highest) <= 0).all()
        assert highest[0] == pytest.approx(scores[~is_mate].max()) and not is_mate[first, second - 60].any()
        assert len({frozenset(pair) for pair in zip(probes[first], second - 60, strict=True)}) == 10


def test_a_mean_has_no_threshold():
    one = AllPairs(labelled("abcd", "abcd")).score(np.tile(np.eye(4), (2, 1)))
    found = [Metrics.mean(runs).to_json() for runs in ([one], [one, one])]
    assert [(each["TAR@1e-1"]["threshold"], each["gallery_size"]) for each in found] == [(0.0001, 4), (None, 4)]
    assert found[0]["TAR@1e-2"]["threshold"] is None


def test_equal_vectors_earn_nothing_and_rare_rates_are_not_guessed():
    vectors = np.tile(near(np.random.default_rng(0), np.array([0]), 0, dim=515), (22, 1))
    metrics = AllPairs(labelled(range(11), range(11))).score(vectors)
    assert metrics.rank[1].value == 0 and [tar.percent() for tar in metrics.tar.values()] == [
        "0.0*",
        "0.0*",
        "-",
        "-",
        "-",
        "-",
    ]


@pytest.mark.parametrize("nothing", [0, np.nan])
def test_a_template_with_no_vector_is_a_miss_at_any_threshold(nothing):
    dataset, vectors = labelled("abcd", "abcd"), np.tile(7 * np.eye(4) - 1, (2, 1))
    vectors[[0, 5]] = nothing
    for protocol in (listed(dataset), AllPairs(dataset)):
        metrics = protocol.score(vectors, [0.1, 1.0], draws=10)
        assert (metrics.misses, tars(metrics)) == (2, {0.1: 0.5, 1.0: 0.5})
    assert metrics.rank[20].value == metrics.cmc[-1] == 0.5
    vectors[2, 0] = np.nan
    with pytest.raises(InputError, match="the vector of template 'c' holds NaN"):
        protocol.score(vectors)


@given(seed=st.integers(0, 1000), tied=st.booleans())
def test_each_resample_equals_scikit_learns_with_subjects_as_weights(seed, tied):
    rng = np.random.default_rng(seed)
    probes, gallery = np.arange(45) % 15, np.arange(15)
    vectors = near(rng, np.concatenate([probes, gallery]), 0.9, dim=16)
    vectors = np.sign(vectors) / 4 if tied else vectors
    dataset, scores, is_mate = labelled(probes, gallery), vectors[:45] @ vectors[45:].T, probes[:, None] == gallery
    for protocol in (listed(dataset), AllPairs(dataset, 8)):
        found = protocol.score(vectors, [0.1, 0.01], draws=3, seed=seed)
        for index, counts in enumerate(Bootstrap(15, 3, seed)):
            weights = counts[dataset.people[:45], None] * np.where(is_mate, 1, counts[dataset.people[45:]])
            fpr, tpr, _ = roc_curve(
                is_mate.ravel(), scores.ravel(), sample_weight=weights.ravel(), drop_intermediate=False
            )
            for far, estimate in found.tar.items():
                assert estimate.replicates[index] == pytest.approx(tpr[fpr <= far].max())


def test_a_sample_of_many_pairs_resamples_as_all_of_them_would():
    rng = np.random.default_rng(0)
    mated, others = rng.normal(2.5, 1, 3000).astype(np.float32), rng.normal(size=600_000).astype(np.float32)
    mated_subjects, subjects, bootstrap = (
        np.arange(3000) % 100,
        rng.integers(100, size=(2, len(others))),
        Bootstrap(100, 2, 0),
    )
    roc = Roc(mated, mated_subjects, bootstrap)
    for block in np.split(np.arange(len(others)), 40):
        roc.add(others[block], lambda indices, block=block: subjects[:, block[indices]])
    found = roc.tar_at([0.1, 1e-2, 1e-3])
    for index, counts in enumerate(bootstrap):
        weights = np.concatenate([counts[mated_subjects], counts[subjects].prod(0)])
        fpr, tpr, _ = roc_curve(np.arange(len(weights)) < 3000, np.concatenate([mated, others]), sample_weight=weights)
        for far, estimate in found.items():
            assert estimate.replicates[index] == pytest.approx(tpr[fpr <= far].max(), abs=5e-3)


def test_copies_of_a_probe_dont_narrow_the_interval_and_differences_are_paired():
    subjects = np.arange(60)
    vectors = near(np.random.default_rng(0), np.tile(subjects, 2), 0.8, dim=32)
    once = AllPairs(labelled(subjects, subjects)).score(vectors, draws=200)
    copied = np.concatenate([np.tile(vectors[:60], (5, 1)), vectors[60:]])
    again = AllPairs(labelled(np.tile(subjects, 5), subjects)).score(copied, draws=200)
    for label in ("TAR@1e-2", "rank-1", "FNIR@1e-1"):
        low, high = once.estimates[label].interval
        assert low < once.estimates[label].value < high
        assert (once.estimates[label] - again.estimates[label]).interval == pytest.approx((0, 0), abs=(high - low) / 10)
        assert Metrics.mean([once, once]).estimates[label].interval == (low, high)


@pytest.mark.slow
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
    assert metrics.rank[1].value == 1 and peak < 3000 * 3000 * 4 / 10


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
    shares = *tars(metrics).values(), metrics.rank[1].value
    assert [round(100 * share, 1) for share in shares] == [43.9, 7.8, 0.7, 9.8]


def test_a_damaged_row_isnt_taken_for_a_missing_face():
    dataset = replace(labelled("ab", "ab"), matrix=np.array([[1, 0], [np.nan, 1], [1, 0], [0, 1]])).with_faces()
    with pytest.raises(InputError, match="template 'b' holds NaN"):
        AllPairs(dataset).score(mean_pooling(dataset))


def test_a_video_counts_as_one_photo():
    dataset = Dataset(np.eye(2)[[0, 1, 1, 1]], np.arange(4), np.array([4, 0]), np.array(["a", "b"]), np.int32([1, 1]))
    np.testing.assert_array_equal(media_pooling(dataset), mean_pooling(dataset))
    by_media = media_pooling(replace(dataset, media=np.array([5, 2, 2, 2])))
    np.testing.assert_allclose(by_media, [[0.5**0.5, 0.5**0.5], [0, 0]])


PAIRS = "a c 1\nb c 0\nb d 1\n"


def read_pairs(folder, content, has_subjects=False):
    (folder / "pairs.txt").write_text(content)
    dataset = replace(labelled("ab", "cd"), subject_ids=np.array(list("xyxy")) if has_subjects else None)
    return PairList.read(folder / "pairs.txt", dataset)


@pytest.mark.parametrize(
    ("content", "has_subjects"),
    [
        (PAIRS, False),
        *((PAIRS.replace(" ", separator), False) for separator in (",", "; ", "\t", "   ", " \t")),
        ("\ufeff\n " + PAIRS.replace("\n", " \r\n\r\n"), False),
        ("Label,Template 1,Template 2\nTRUE,a,c\nFALSE,b,c\nTRUE,b,d\n", False),
        ("a,c\nb,c\nb,d\n", True),
    ],
)
def test_pair_lists_as_people_save_them(tmp_path, content, has_subjects):
    pairs = read_pairs(tmp_path, content, has_subjects)
    assert (pairs.counts, pairs.notes) == ({"mated_pairs": 2, "non_mated_pairs": 1}, [])
    assert tars(pairs.score(np.array([[1, 0], [0, 0], [1, 0], [-1, 1]]), [1.0])) == {1.0: 0.5}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PAIRS + "a e 0\n", "line 4: template_2 must be in the data, not 'e'"),
        (PAIRS + "a d 2\n", "line 4: label must be 1 or 0, not '2'"),
        (PAIRS + "a d\n", "line 4"),
        ("a d 2\n" + PAIRS, "no column is named template_1 or template_2"),
        ("a c\n", "no column is named label, and the data has no subjects"),
        ('template_1,template_2,label,note\na,c,1,\nb,c,0,"tall\nb,d,1,\n', "a quote is never closed"),
        ("a c 1\n", "no non-mated pair"),
    ],
)
def test_bad_pair_lists(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path, content)


def test_labels_that_contradict_each_other_are_pointed_out(tmp_path):
    assert "1 pairs contradict the mated pairs" in read_pairs(tmp_path, PAIRS + "c d 1\n").notes[0]
    assert "1 pairs contradict the subjects" in read_pairs(tmp_path, PAIRS + "c d 1\n", True).notes[0]
