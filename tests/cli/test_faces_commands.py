"""`embed`, and `match` on photos and video."""

import base64
import io
import json
import re
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

from conan_cli.main import app
from conan_cli.output.embedding import embed_with_notes
from conan_cli.output.errors import describe
from conan_engine import ConanError
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.data import load_dataset
from conan_engine.untrained import mean_pooling_checkpoint
from conan_export.repository import write_repository
from conan_export.serving import Layout, serve
from conan_faces.origins import Origins
from conan_faces.packs import find_pack
from conan_faces.report import Side, write_report
from helpers.drawings import draw, portrait, save_photo, write_people, write_video
from helpers.face_models import write_pack
from helpers.servers import eventually
from helpers.support import command

pytestmark = pytest.mark.slow

TAILS = (0.25, 0.04, 0.4, 0.08)  # which give default thresholds of 0.55, and 0.867 for tracks
FACES = ["--face-models", "pack", "--detector-size", "160"]
MATCH = ["--model", "mean.safetensors", *FACES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A video of an enrolled person and a stranger, and the photos of three people."""
    folder = tmp_path_factory.mktemp("faces")
    write_pack(folder / "pack")
    write_people(folder / "photos", range(3))
    (folder / "photos/subject-1").rename(folder / "photos/=<b>1")
    write_video(folder / "clip.mkv", [draw([(1, 30 + i, 60, 40), *[(7, 125, 60, 40)] * (i >= 8)]) for i in range(20)])
    assert command("init", "--dim", 64, "--hidden", 8, "-o", "init.safetensors", cwd=folder).returncode == 0
    mean_pooling_checkpoint(Config(dim=64, hidden=[8], non_mated_tails=TAILS)).save(folder / "mean.safetensors")
    return folder


def succeeds(folder, *arguments):
    done = command(*arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done


def subjects(folder, *arguments, key="subject_id"):
    """The subjects that `match` gives for each probe."""
    with chdir(folder):
        done = CliRunner().invoke(app, ["match", *map(str, arguments), "--json"], catch_exceptions=False)
    probes = json.loads(done.stdout)["probes"]
    return [[one[key] for one in probe["matches"]] for probe in probes]


def test_embed_says_what_it_found(folder, tmp_path):
    photos = write_people(tmp_path / "photos", range(2))
    (photos / "subject-0/bad.jpg").write_text("?")
    save_photo(photos / "subject-2/blank.png", draw([]))
    done = succeeds(folder, "embed", photos, *FACES, "-o", tmp_path / "x.npy")
    assert done.stdout.endswith("x.npy and its table (photos: 6, people: 3, rows: 6)\n")
    assert done.stderr.splitlines() == [
        "note: 'subject-0/bad.jpg' is unreadable: it isn't an image in a known format",
        "note: files that couldn't be read, in whole or in part: 1",
        "note: files with no face: 1 ('subject-2/blank.png')",
        "note: people with no face, who can't be matched: 1 ('subject-2')",
    ]
    facts = json.loads(succeeds(folder, "embed", photos, *FACES, "-o", tmp_path / "x.npy", "--json").stdout)
    assert facts["rows"] == 6 and facts["problems"][1] == {
        "name": "subject-2/blank.png",
        "status": "no face",
        "reason": "",
    }


def test_a_video_against_photos_with_a_report(folder, tmp_path):
    done = succeeds(folder, "match", "clip.mkv", "photos", *MATCH, "--report", tmp_path / "report.html")
    table = pd.read_csv(io.StringIO(done.stdout), keep_default_na=False)
    assert table[["probe_id", "subject_id", "start", "end", "frames"]].values.tolist() == [
        ["clip.mkv#1", "'=<b>1", 0, 0.76, 20],
        ["clip.mkv#2", "", 0.32, 0.76, 12],
    ]
    assert table.best_score[0] == float(table.score[0]) > 0.9 and table.best_score[1] < 0.4
    assert "the threshold is the model's default, 0.55;" in done.stderr

    page = (tmp_path / "report.html").read_text()
    assert "=&lt;b&gt;1" in page and "=<b>1" not in page and "no match" in page and "0:00:00.3 to 0:00:00.8" in page
    assert "Damaged" not in page
    greens = [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), float)[30:98, 22:90, 1].ravel()
        for text in re.findall(r'base64,([^"]+)', page)
    ]
    # The first track's six crops and its match's two show one face, and the stranger's six another.
    assert (np.corrcoef(greens)[0] > 0.7).tolist() == [True] * 8 + [False] * 6


def test_the_report_names_a_damaged_video(folder, tmp_path):
    whole = write_video(tmp_path / "cut.mkv", [portrait(2)] * 20).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) * 3 // 4])
    assert subjects(folder, tmp_path / "cut.mkv", "photos", *MATCH, "--report", tmp_path / "r.html") == [["subject-2"]]
    assert "Damaged videos</dt><dd><bdi>cut.mkv (it is cut short" in (tmp_path / "r.html").read_text()


def test_embedded_files_give_the_same_matches(folder, tmp_path):
    for name in ("clip.mkv", "photos"):
        succeeds(folder, "embed", name, *FACES, "-o", tmp_path / f"{name}.npy")
    options = ["--json", "-k", 2, "--threshold", -1]
    direct = json.loads(succeeds(folder, "match", "clip.mkv", "photos", *MATCH, *options).stdout)
    files = tmp_path / "clip.mkv.npy", tmp_path / "photos.npy"
    assert json.loads(succeeds(folder, "match", *files, *MATCH[:2], *options).stdout) == direct
    assert [len(probe["matches"]) for probe in direct["probes"]] == [2, 2] and direct["probes"][1]["start"] == 0.32

    for file in files:
        succeeds(folder, "aggregate", file, *MATCH[:2], "-o", file.with_suffix(".npz"))
    tracks, photos = (file.with_suffix(".npz") for file in files)
    assert subjects(folder, tracks, photos) == [["=<b>1"], []]
    assert [len(found) for found in subjects(folder, tracks, photos, "--threshold", -1)] == [1, 1]
    assert json.loads(succeeds(folder, "match", tracks, "--tracks", "--json").stdout)["threshold"] == 0.867
    assert "embed --role probe" in command("match", files[1], photos, *MATCH[:2], cwd=folder).stderr


def test_a_model_that_has_no_default_threshold_needs_one_before_the_video_is_read(folder, tmp_path, monkeypatch):
    untrained, tracks = ["--model", "init.safetensors"], tmp_path / "tracks.npy"
    assert subjects(folder, "clip.mkv", "photos", *untrained, *FACES, "--threshold", 0.5) == [["=<b>1"], []]
    succeeds(folder, "embed", "clip.mkv", *FACES, "-o", tracks)
    succeeds(folder, "aggregate", tracks, *untrained, "-o", vectors := tmp_path / "vectors.npz")
    monkeypatch.setattr("conan_faces.embedding.Video", lambda *_, **__: pytest.fail("the video was opened"))
    for line in (["clip.mkv", "photos", *untrained, *FACES], [tracks, "--tracks", *untrained], [vectors, "--tracks"]):
        with pytest.raises(ConanError, match="no default threshold"):
            subjects(folder, *line)

    np.savez(vectors, **dict(np.load(vectors)), non_mated_tails=[0, 0, np.nan, 0])
    with pytest.raises(ConanError, match=r"vectors\.npz: non_mated_tails must be four finite numbers"):
        subjects(folder, vectors, "--tracks")


def threshold(folder, *arguments):
    return json.loads(succeeds(folder, "match", *arguments, "--json").stdout)["threshold"]


def test_the_default_threshold_rises_with_the_gallerys_size_and_for_small_faces(folder, tmp_path):
    large, ids = tmp_path / "large.npz", np.arange(3000).astype(str)
    fingerprint = Checkpoint.load(folder / "mean.safetensors").fingerprint
    np.savez(large, vectors=np.ones((3000, 64)), template_id=ids, fingerprint=fingerprint)
    assert threshold(folder, "clip.mkv", large, *MATCH) == 0.58

    stills = write_people(tmp_path / "stills", range(2))
    save_photo(stills / "subject-0/small.png", portrait(0, 24))
    save_photo(stills / "subject-2/blank.png", draw([]))
    assert threshold(folder, "clip.mkv", stills, *MATCH) == 0.55
    save_photo(stills / "subject-2/small.png", portrait(2, 24))
    succeeds(folder, "embed", stills, *FACES, "-o", rows := tmp_path / "stills.npy")
    done = succeeds(folder, "aggregate", rows, *MATCH[:2], "-o", vectors := tmp_path / "stills.npz")
    assert "raised, as 'subject-2' has no face of 32 pixels" in done.stderr
    assert [threshold(folder, "clip.mkv", gallery, *MATCH) for gallery in (stills, rows, vectors)] == [0.813] * 3

    succeeds(folder, "embed", "clip.mkv", *FACES, "-o", tracks := tmp_path / "tracks.npy")
    succeeds(folder, "aggregate", tracks, *MATCH[:2], "-o", probes := tmp_path / "probes.npz")
    np.savez(probes, **{**np.load(probes), "non_mated_tails": np.load(vectors)["non_mated_tails"]})
    assert threshold(folder, probes, "photos", *MATCH) == 0.55  # those tails were raised for another gallery


@pytest.mark.server
def test_each_served_version_has_its_own_default_threshold_and_a_run_keeps_its_version(folder, tmp_path, monkeypatch):
    old = Checkpoint.load(folder / "mean.safetensors")
    new = mean_pooling_checkpoint(replace(old.config, non_mated_tails=(0.1, 0, 0.2, 0)))
    write_repository(old, repository := tmp_path / "repository", backend="cpu")
    succeeds(folder, "embed", "clip.mkv", *FACES, "-o", tracks := tmp_path / "tracks.npy")
    with serve(repository, keep_versions=2) as server:

        def embed_during_an_upgrade(path, *arguments, **options):
            if path.name == "clip.mkv":
                write_repository(new, repository, backend="cpu", layout=Layout(version=2))
                eventually(lambda: 2 in server.versions, 120)
            return embed_with_notes(path, *arguments, **options)

        monkeypatch.setattr("conan_cli.options.sides.embed_with_notes", embed_during_an_upgrade)
        assert subjects(folder, "clip.mkv", "photos", "--url", server.grpc_url, *FACES) == [["=<b>1"], []]

        pinned = ["--url", server.grpc_url, "--fingerprint", old.fingerprint]
        succeeds(folder, "aggregate", tracks, *pinned, "-o", vectors := tmp_path / "vectors.npz")
        lines = [tracks, "--url", server.http_url], [tracks, *pinned], [vectors]
        assert [threshold(folder, *line, "--tracks") for line in lines] == [0.197, 0.867, 0.867]


def test_a_folder_with_both_photos_and_arrays(folder, tmp_path):
    both = write_people(tmp_path / "both", range(2))
    succeeds(folder, "embed", both, *FACES, "-o", both / "earlier.npy")
    succeeds(folder, "aggregate", both / "earlier.npy", *MATCH[:2], "-o", both / "earlier.npz")
    np.savez(tmp_path / "P.npz", rows=np.ones((1, 64)), template_id=["a"])
    assert "--face-models" in command("match", tmp_path / "P.npz", both, *MATCH[:2], cwd=folder).stderr
    np.save(both / "stray.npy", np.ones((1, 64)))
    (both / "subject-0/loop").symlink_to("..")
    assert subjects(folder, "clip.mkv", both, *MATCH) == [["subject-1"], []]

    for path in both.glob("earlier.*"):
        path.unlink()
    np.save(both / "second.npy", np.ones((1, 64)))
    assert "it holds both arrays" in command("match", "clip.mkv", both, *MATCH, cwd=folder).stderr
    for options, names in ((MATCH[:2], {"second", "stray"}), (MATCH, {"subject-0", "subject-1"})):
        assert set(subjects(folder, tmp_path / "P.npz", both, *options, key="gallery_id")[0]) == names


def test_a_video_that_shows_nobody_is_a_miss(folder, tmp_path):
    empty = write_video(tmp_path / "empty.mkv", [draw([])] * 5)
    done = succeeds(folder, "match", empty, "photos", *MATCH, "--report", tmp_path / "report.html")
    assert done.stdout.splitlines()[1:] == ["empty.mkv,,,,,,,,"] and "no face: 1 ('empty.mkv')" in done.stderr
    assert "no usable face" in (tmp_path / "report.html").read_text()
    assert subjects(folder, "clip.mkv", empty, "--tracks", *MATCH) == [[], []]
    empty.write_text("?")
    assert command("match", empty, "photos", *MATCH, cwd=folder).returncode == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.npy", "missing.npy: no such file"),
        ("narrow.npz", "wrong dimension"),
        ("old.npz", "different checkpoints"),
        ("damaged.npz", "holds NaN or infinity"),
        ("faceless.npz", "no gallery template has a usable face"),
        ("foreign.npz", "rows of two extractors"),
        ("blank.png", "no usable face was found"),
        ("", "it has no photos to search among"),
        ("photos --fpir 2 --strangers clip.mkv", "between 0 and 1"),
        ("photos --fpir 0.1 --strangers missing.mkv", "missing.mkv: no such file"),
        ("photos --fpir 0.1 --strangers photos", "too few strangers"),
        ("--tracks --fpir 0.1 --strangers good.npz", "too few strangers"),
        ("photos -o /dev/null", "can't write /dev/null"),
        ("good.npz --table t.csv --only-listed", "don't apply (see --table, --only-listed)"),
        ("photos --gallery-table t.csv", "don't apply (see --gallery-table)"),
        ("photos --role probe --flip sum", "don't apply (see --role, --flip)"),
    ],
)
def test_a_mistake_is_found_before_the_video_is_read(folder, monkeypatch, line, message):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("conan_faces.embedding.Video", lambda *_, **__: pytest.fail("the video was opened"))
    save_photo(folder / "blank.png", draw([]))
    rows, own = np.ones((1, 64)), Checkpoint.load("mean.safetensors").fingerprint
    changes = {"good": {}, "narrow": {"vectors": rows[:, :8]}, "old": {"fingerprint": 1}}
    changes |= {"damaged": {"vectors": np.inf * rows, "fingerprint": own}, "foreign": {"extractor_hash": "other"}}
    for name, arrays in (changes | {"faceless": {"vectors": 0 * rows, "fingerprint": own}}).items():
        np.savez(name, **{"vectors": rows, "template_id": ["a"], **arrays})
    with pytest.raises(ConanError) as caught:
        CliRunner().invoke(app, ["match", "clip.mkv", *line.split(), *MATCH], catch_exceptions=False)
    assert message in describe(caught.value)


def test_the_report_shows_the_most_and_the_least_weighted_crops(folder, tmp_path):
    succeeds(folder, "embed", write_video(tmp_path / "a.mkv", [portrait(1)] * 8, 10), *FACES, "-o", tmp_path / "a.npy")
    side = Side(load_dataset(tmp_path / "a.npy"), Origins(tmp_path / "a.csv"))
    weights = np.array([5, 30, 1, 20, 2, 9, 25, 8]) / 100
    matches = [{"gallery_id": "a.mkv#1", "subject_id": None}]
    results = [{"probe_id": "a.mkv#1", "matches": matches, "best_score": 1, "frames": None}]
    write_report(tmp_path / "report.html", results, side, side, lambda part: weights, {})
    cells = re.findall(r'class="crops">(.*?)</div>', (tmp_path / "report.html").read_text(), re.DOTALL)
    shown = [re.findall(r"(\d+)\.00 %<small>0:00:00\.(\d)", cell) for cell in cells]
    most, least = [("30", "1"), ("25", "6"), ("20", "3")], [("5", "0"), ("2", "4"), ("1", "2")]
    assert shown == [most, least, most] and all(cell.count("<img") == 3 for cell in cells)

    write_video(tmp_path / "a.mkv", [portrait(2)] * 9, 10)  # as a camera that reuses its file names does
    write_report(tmp_path / "report.html", results, side, side, lambda part: weights, {})
    assert "<img" not in (tmp_path / "report.html").read_text()


def test_photos_as_probes_and_strangers_and_tracks_against_tracks(folder, tmp_path):
    strangers = write_people(tmp_path / "strangers", range(10, 20), photos=1)
    photo = save_photo(tmp_path / "visitor.png", portrait(2, 44))
    options = ["--json", "--fpir", 0.1, "--strangers", strangers]
    found = json.loads(succeeds(folder, "match", photo, "photos", *MATCH, *options).stdout)
    assert found["calibration"]["people"] == 10 and found["probes"][0]["matches"][0]["subject_id"] == "subject-2"
    assert found["probes"][0]["start"] is None

    other = write_video(tmp_path / "other.mkv", [portrait(7)] * 5)
    found = json.loads(succeeds(folder, "match", "clip.mkv", other, "--tracks", *MATCH, "--json").stdout)
    assert [[one["gallery_id"] for one in probe["matches"]] for probe in found["probes"]] == [[], ["other.mkv#1"]]


def test_from_photos_to_a_checkpoint_that_refuses_another_recogniser(folder, tmp_path):
    pytest.importorskip("torch")
    data, model = tmp_path / "train.npy", tmp_path / "model.safetensors"
    succeeds(folder, "embed", write_people(tmp_path / "set", range(20, 36), 3), *FACES, "--simulate-range", "-o", data)
    done = succeeds(folder, "train", data, "--hidden", 32, "--epochs", 2, "-o", model)
    assert "a default threshold needs 100 or more labelled subjects" in done.stderr
    assert Checkpoint.load(model).config.extractor_hash == find_pack(folder / "pack").recogniser.hash
    assert subjects(folder, "clip.mkv", "photos", "--model", model, *FACES, "--threshold", 0.55)[0] == ["=<b>1"]

    other = write_pack(tmp_path / "other", seed=1)
    done = command("match", "clip.mkv", "photos", "--model", model, "--face-models", other, cwd=folder)
    assert done.returncode == 1 and "rows of two extractors can't be compared" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed", "photos", "-o", "x.npy"], "need a face detector and a recogniser (see --face-models)"),
        (["embed", "pack", *FACES, "-o", "x.npy"], "pack: it has no photos or videos"),
        (["embed", "photos", *FACES, "--seed", 1, "-o", "x.npy"], "go with --simulate-range"),
        (["match", "clip.mkv", "photos", *MATCH[:2]], "(see --face-models)"),
        (["match", "clip.mkv", "photos", *FACES], "photos and video need either --model or --url"),
        (["match", "clip.mkv", "clip.mkv", *MATCH], "clip.mkv: it has no photos to search among (see --tracks)"),
        (["match", "clip.mkv", "photos", *MATCH, "--report", "clip.mkv"], "it is one of the inputs"),
        (["match", "clip.mkv", "photos", *MATCH, "-o", "photos/subject-0/0.png"], "it is one of the inputs"),
        (["match", "a.npy", "b.npy", *MATCH], "go with photos or video"),
        (["match", "a.npy", "b.npy", "--report", "r.html"], "--report shows crops"),
    ],
)
def test_mistakes_get_one_line(folder, arguments, message):
    done = command(*arguments, cwd=folder)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1, done.stderr
