"""Real models on real videos, where the folder `shared/faces` lies beside the checkout."""

import json

import numpy as np
import pytest

from conan_faces import FaceModels
from conan_faces.frames import Video
from helpers.drawings import save_photo, write_video
from helpers.support import ROOT, command

FACES = ROOT.parent / "shared/faces"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FACES.exists(), reason="needs shared/faces")]


@pytest.fixture(scope="module")
def models():
    return FaceModels.load(FACES / "models")


def frames_of(name):
    return [frame.pixels() for frame in Video(FACES / "videos" / name).frames()]


@pytest.mark.parametrize(
    ("name", "people"),
    [
        ("classroom.gif", 4),
        ("face-demographics-walking.gif", 2),
        ("head-pose-face-detection-female-and-male.gif", 2),
        ("again.mkv", 1),
        ("book.mkv", 1),
        ("walk.mkv", 1),
    ],
)
def test_there_is_one_track_for_each_person(run, name, people):
    _, table, summary = run(FACES / "videos" / name)
    assert table.template_id.nunique() == people and not summary.problems
    assert table.groupby("template_id").size().min() >= 0.9 * (table.frame.max() + 1)
    # Nobody passes anyone, so two tracks that swapped people would also swap their order from left to right.
    lefts = table.pivot(index="frame", columns="template_id", values="left").dropna()
    assert len(np.unique(lefts.to_numpy().argsort(1), axis=0)) == 1


def test_a_cut_between_two_people_in_one_room(run, tmp_path):
    frames = frames_of("book.mkv")[:10] + frames_of("again.mkv")[:10]
    table = run(write_video(tmp_path / "joined.mkv", frames)).table
    assert table.groupby("template_id").frame.agg(["min", "max"]).to_numpy().tolist() == [[0, 9], [10, 19]]


def test_a_track_matches_the_photos_of_its_person(models, tmp_path):
    for name in ("again", "book"):
        for number, image in enumerate(frames_of(f"{name}.mkv")[::30]):
            save_photo(tmp_path / f"photos/{name}/{number}.jpg", image)
    command("init", "--dim", models.recogniser.dim, "-o", model := tmp_path / "mean.safetensors")
    options = ["--model", model, "--face-models", FACES / "models", "--stride", 5, "--json"]
    options += ["-k", 2, "--threshold", 0.25]
    done = command("match", FACES / "videos/walk.mkv", tmp_path / "photos", *options)
    (track,) = json.loads(done.stdout)["probes"]
    assert [one["subject_id"] for one in track["matches"]] == ["book"] and track["best_score"] > 0.7
