"""IJB's metadata as insightface lays it out, and that project's recipe written out plainly."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from conan_engine import InputError
from conan_engine.data import Reading, load_dataset
from conan_engine.errors import Setting
from conan_engine.evaluation import AllPairs, media_pooling
from helpers.support import command

DIM = 16
LISTS = {"gallery_G1": range(10), "gallery_G2": range(10, 20), "probe_mixed": range(20, 60)}


@pytest.fixture
def ijb(tmp_path):
    """Template t is of subject t % 20. Media ids recur in several templates, as they do in IJB."""
    rng = np.random.default_rng(0)
    templates = rng.permutation(np.repeat(np.arange(60), rng.integers(1, 12, 60)))
    media, scores = rng.integers(4, size=len(templates)), rng.uniform(0.1, 1, len(templates)).round(3)
    faces = np.tile(rng.normal(size=(20, DIM)), 2)[templates % 20] + 3 * rng.normal(size=(len(templates), 2 * DIM))
    np.save(tmp_path / "faces.npy", faces := faces.astype(np.float32))
    pairs = [(a, b, int(a == b % 20)) for a in range(20) for b in range(20, 60)]

    def write(name, lines, separator=" "):
        (tmp_path / f"ijbc_{name}").write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))

    write("face_tid_mid.txt", [(f"{i}.jpg", *both) for i, both in enumerate(zip(templates, media, strict=True))])
    write("name_5pts_score.txt", [(f"{i}.jpg", *[46.06] * 10, score) for i, score in enumerate(scores)])
    write("template_pair_label.txt", pairs)
    for name, listed in LISTS.items():
        lines = [(t, 100 + t % 20, "img/1.jpg", "NaN") for t in templates if t in listed]
        write(f"1N_{name}.csv", [("TEMPLATE_ID", "SUBJECT_ID", "FILENAME", "FACE_X"), *lines], ",")
    files = tmp_path / "faces.npy", tmp_path / "ijbc_face_tid_mid.txt"
    return SimpleNamespace(files=files, templates=templates, media=media, scores=scores, faces=faces, pairs=pairs)


def recipe(ijb, flip, detector):
    """v_t is the direction of the sum over its media m of the mean over rows i in m of s_i (x_i + x'_i)."""
    totals = np.zeros((60, DIM))
    for face, template, medium, score in zip(ijb.faces, ijb.templates, ijb.media, ijb.scores, strict=True):
        row = face[:DIM].astype(float) + (face[DIM:] if flip else 0)
        frames = np.sum((ijb.templates == template) & (ijb.media == medium))
        totals[template] += (score if detector else 1) * row / frames
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("detector", [False, True])
def test_the_baseline_equals_the_recipe(ijb, flip, detector):
    dataset = load_dataset(*ijb.files, Reading(flip="sum" if flip else "first", weight_by_score=detector))
    ids = dataset.template_ids.astype(int)
    np.testing.assert_allclose(media_pooling(dataset), recipe(ijb, flip, detector)[ids], atol=1e-6)
    assert (dataset.subject_ids.astype(int) == 100 + ids % 20).all() and (dataset.roles == (ids < 20)).all()


@pytest.mark.slow
@pytest.mark.parametrize("has_lists", [True, False])
def test_the_command_gives_the_recipes_rates(ijb, tmp_path, has_lists):
    for path in [] if has_lists else tmp_path.glob("*.csv"):
        path.unlink()
    options = "--pairs", tmp_path / "ijbc_template_pair_label.txt", "--flip", "sum", "--weight-by-score", "--json"
    found = json.loads(command("evaluate", ijb.files[0], "--table", ijb.files[1], *options).stdout)
    vectors, (left, right, labels) = recipe(ijb, True, True), np.transpose(ijb.pairs)
    fpr, tpr, _ = roc_curve(labels, (vectors[left] * vectors[right]).sum(1), drop_intermediate=False)
    assert (found["mated_pairs"], found["non_mated_pairs"], found["notes"]) == (40, 760, [])
    for far in ("1e-1", "1e-2"):
        assert 0 < found["methods"]["media_pooling"][f"TAR@{far}"]["value"] == tpr[fpr <= float(far)].max() < 1


def test_one_gallery_of_the_two(ijb, tmp_path):
    lists = {
        f"{role}_lists": [next(tmp_path.glob(f"*{name}*"))] for role, name in (("gallery", "G1"), ("probe", "mix"))
    }
    with pytest.raises(InputError, match=r"template '1\d' has no role") as refusal:
        load_dataset(*ijb.files, Reading(**lists))
    assert Setting("Reading.only_listed") in refusal.value.settings
    dataset = load_dataset(*ijb.files, Reading(**lists, only_listed=True), need_subjects=True)
    assert sorted(dataset.template_ids.astype(int)) == [*range(10), *range(20, 60)]


@pytest.mark.slow
def test_each_gallery_and_their_mean_are_reported(ijb, tmp_path):
    line = "evaluate", ijb.files[0], "--table", ijb.files[1], "--flip", "mean", "--bootstrap", 50
    whole = json.loads(command(*line, "--json").stdout)
    found, ranks = whole["methods"]["media_pooling"], []
    for name in ("G1", "G2"):
        lists = "--gallery-list", tmp_path / f"ijbc_1N_gallery_{name}.csv", "--probe-list", *tmp_path.glob("*mixed*")
        alone = json.loads(command(*line, *lists, "--only-listed", "--json").stdout)["methods"]["media_pooling"]
        for figure in ("rank-1", "TAR@1e-1", "FNIR@1e-1"):
            assert found["galleries"][name][figure]["value"] == alone[figure]["value"]
        ranks.append(alone["rank-1"]["value"])
    assert found["rank-1"]["value"] < found["gallery_mean"]["rank-1"]["value"] == pytest.approx(np.mean(ranks))
    assert "search the galleries G1 and G2 as one" in whole["notes"][-1]
    shown = command(*line, "--report", tmp_path / "page.html").stdout
    for text in (shown, (tmp_path / "page.html").read_text()):
        assert all(title in text for title in ("Gallery G1", "Gallery G2", "Mean of G1 and G2"))


def test_a_list_of_distractors_hides_no_gallery(ijb, tmp_path):
    np.save(ijb.files[0], np.vstack([ijb.faces, ijb.faces[:1]]))
    ijb.files[1].write_text(ijb.files[1].read_text() + "more.jpg 60 1\n")
    (tmp_path / "ijbc_1N_gallery_more.csv").write_text("TEMPLATE_ID,SUBJECT_ID\n60,999\n")
    protocol = AllPairs(dataset := load_dataset(*ijb.files))
    assert list(protocol.score(media_pooling(dataset)).galleries) == ["G1", "G2"]
    assert "G1 and G2 and more as one" in protocol.notes[-1]


def test_a_listed_template_with_no_rows_stays(ijb, tmp_path):
    with (tmp_path / "ijbc_1N_probe_mixed.csv").open("a") as file:
        file.write("60,100,img/2.jpg,NaN\n")
    dataset = load_dataset(*ijb.files)
    assert (dataset.template_ids[-1], dataset.subject_ids[-1], dataset.roles[-1], dataset.lengths[-1]) == (
        "60",
        "100",
        0,
        0,
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1N_gallery_G2.csv", lambda text: text + "20,100,a,1\n", "template '20' has two roles"),
        ("1N_gallery_G2.csv", lambda text: text + "3,999,a,1\n", "template '3' has two subjects: '999' here"),
        ("1N_gallery_G2.csv", lambda text: text + "10,999,a,1\n", "template '10' has two subjects: '110' on line"),
        ("1N_gallery_G2.csv", lambda text: "TEMPLATE_ID\nx\n", "names none of the data's templates"),
        ("face_tid_mid.txt", lambda text: text + "x.jpg 1 1\n", r"lines of data, but .*faces\.npy has"),
        ("face_tid_mid.txt", lambda text: text.replace("\n1.jpg", "\nmy 1.jpg"), "line 2 has 4 cells"),
        ("face_tid_mid.txt", lambda text: text.replace("\n1.jpg ", "\n"), "line 2 has 2 cells"),
        ("name_5pts_score.txt", lambda text: text.replace("\n1.jpg", "\n2.jpg"), "line 2: it is of '2.jpg', but"),
        ("name_5pts_score.txt", lambda text: text.replace(" 0.", " -0."), "line 1: score must be a number"),
        ("name_5pts_score.txt", lambda text: text.partition("\n")[2], "lines of data, but"),
    ],
)
def test_lists_that_disagree(ijb, tmp_path, name, change, message):
    path = tmp_path / f"ijbc_{name}"
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=message):
        load_dataset(*ijb.files, Reading(weight_by_score=True))
