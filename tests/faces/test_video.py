"""Decoding and tracking."""

import gc
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import InputError
from conan_engine.protocol import MAX_SERVED_ROWS
from conan_faces import FaceModels, embed
from conan_faces.faces import Embedded, unmeasured
from conan_faces.frames import Video
from conan_faces.tracking import Tracker
from helpers.drawings import draw, portrait, write_people, write_video


@pytest.fixture(scope="module")
def models(pack):
    """They search at the frames' own size, which is quick."""
    return FaceModels.load(pack, detector_size=160)


def tracks_in(written, who):
    """Each track's people, and its first and last frame."""
    table = written.table.assign(person=who(written.rows))
    groups = table.groupby("template_id")
    return sorted((sorted(set(one.person) - {-1}), one.frame.min(), one.frame.max()) for _, one in groups)


def test_each_person_becomes_a_probe_template(run, who, tmp_path):
    frames = [draw([(1, 30 + 2 * i, 30, 36), *[(2, 140, 102, 30)] * (10 <= i < 25)]) for i in range(30)]
    frames[16] = draw([(1, 62, 30, 36), (2, 140, 102, 30), (3, 30, 90, 30)])  # a false detection
    written = run(write_video(tmp_path / "clip.mkv", frames))
    # The second face comes between two searches of the whole frame, outside the first one's window.
    assert tracks_in(written, who) == [([1], 0, 29), ([2], 16, 24)]
    table = written.table[written.table.template_id == "clip.mkv#1"]
    assert set(table.role) == {"probe"} and set(table.path) == {"./clip.mkv"} and table.subject_id.isna().all()
    np.testing.assert_allclose(table.time, np.arange(30) / 25, atol=1e-3)
    np.testing.assert_allclose(table.left, 12 + 2 * np.arange(30), atol=1)


@pytest.mark.parametrize("stride", [3, 40])
def test_a_stride(run, tmp_path, stride):
    table = run(write_video(tmp_path / "clip.mkv", [portrait(1)] * 45), stride=stride).table
    assert table.frame.tolist() == list(range(0, 45, stride)) and set(table.template_id) == {"clip.mkv#1"}


@pytest.mark.parametrize("background", [90, 200])
def test_a_cut_to_another_person_in_the_same_place(run, who, tmp_path, background):
    frames = [portrait(1)] * 11 + [draw([(2, 80, 60, 60)], background=background)] * 9
    assert tracks_in(run(write_video(tmp_path / "clip.mkv", frames)), who) == [([1], 0, 10), ([2], 11, 19)]


def test_a_dissolve_to_another_person(run, who, tmp_path):
    shares = np.clip(np.linspace(-0.5, 1.5, 60), 0, 1)
    frames = [np.uint8((1 - share) * portrait(1) + share * portrait(2) + 0.5) for share in shares]
    written = run(write_video(tmp_path / "clip.mkv", frames))
    assert written.table.template_id.iloc[0] != written.table.template_id.iloc[-1]


@pytest.mark.parametrize("turns_back", [False, True])
def test_a_crossing(run, who, tmp_path, turns_back):
    offsets = np.abs(np.arange(-45, 46, 3)) if turns_back else np.arange(-45, 46, 3)
    frames = [draw([(1, 80 + offset, 60, 36), (2, 80 - offset, 62, 40)]) for offset in offsets]
    tracks = tracks_in(run(write_video(tmp_path / "clip.mkv", frames)), who)
    assert all(len(people) == 1 for people, _, _ in tracks)
    assert {tracks[0][0][0], tracks[-1][0][0]} == {1, 2} and ([2], 0, 30) in tracks


@given(st.integers(0, 2**32), st.floats(0, 0.95), st.booleans(), st.floats(0.05, 0.4))
def test_two_people_who_meet_are_never_joined_however_alike(seed, likeness, turns_back, speed):
    """Poor faces resemble each other. The one behind isn't detected while they overlap."""
    random = np.random.default_rng(seed)
    shared, *own = random.normal(size=(3, 512))
    people = likeness**0.5 * shared + (1 - likeness) ** 0.5 * np.array(own)
    tracker, seen = Tracker(), {}
    for frame, offset in enumerate(np.arange(-3, 3, speed)):
        shown = [0, 1] if abs(offset) > 0.25 else [0]
        x = 20 * (abs(offset) * -1 if turns_back else offset) * np.array([1, -1])[shown] + random.normal(
            0, 0.5, len(shown)
        )
        faces = unmeasured(len(shown))
        faces["image"], faces["time"], faces["score"] = shown, frame / 25, 0.8
        faces["box"] = x[:, None] * [1, 0, 1, 0] + [0, 0, 20, 20]
        rows = np.float32(people[shown] + random.normal(0, 0.5, (len(shown), 512)))
        for track, face in tracker.update(Embedded(faces, rows), 1 / 25):
            seen.setdefault(track, set()).add(int(face.faces["image"][0]))
    assert len(seen) >= 2 and all(len(one) == 1 for one in seen.values())


@pytest.mark.parametrize(
    ("ticks", "tracks"),
    [
        (np.arange(6) * 30, [(0, 5)]),
        (np.cumsum([0, 26, 50, 40, 75, 30]), [(0, 5)]),
        ([0, 1, 2, 500, 501, 502], [(0, 2), (3, 5)]),
        ([0, 1, 2, 500, 550, 600], [(0, 2), (3, 5)]),
        ([0, 50, 100, 90_000, 90_050, 90_100], [(0, 2), (3, 5)]),
    ],
    ids=["sparse", "uneven", "bursts", "a burst and then sparse", "an hour's pause"],
)
def test_a_motion_triggered_camera(run, tmp_path, ticks, tracks):
    path = write_video(tmp_path / "clip.mp4", [portrait(1)] * 6, codec="png", pixel_format="rgb24", ticks=ticks)
    table = run(path).table
    assert [(one.frame.min(), one.frame.max()) for _, one in table.groupby("template_id")] == tracks
    np.testing.assert_allclose(table.time, np.divide(ticks, 25), atol=1e-3)


def test_every_sparse_frame_is_searched_whole(run, who, tmp_path):
    frames = [draw([(1, 30, 30, 36), *[(2, 140, 102, 30)] * (i == 2)]) for i in range(5)]
    written = run(write_video(tmp_path / "clip.mkv", frames, ticks=np.arange(5) * 50))
    assert tracks_in(written, who) == [([1], 0, 4), ([2], 2, 2)]


def test_a_false_detection_beside_a_pause_gives_no_track(run, who, tmp_path):
    frames = [draw([(1, 30, 30, 36), *[(2, 140, 102, 30)] * (i == 3)]) for i in range(6)]
    written = run(write_video(tmp_path / "clip.mkv", frames, ticks=[0, 1, 2, 500, 501, 502]))
    assert tracks_in(written, who) == [([1], 0, 2), ([1], 3, 5)]


def test_a_track_is_split_at_the_most_rows_that_a_server_takes():
    tracker, numbers = Tracker(), []
    for frame in range(12):
        faces = unmeasured(1)
        faces["time"], faces["score"], faces["box"] = frame / 25, 0.8, [0, 0, 20, 20]
        numbers += [number for number, _ in tracker.update(Embedded(faces, np.ones((1, 8), np.float32)), 1 / 25)]
        if frame == 3:  # skips to five rows before the limit
            tracker._tracks[0].length += MAX_SERVED_ROWS - 9
    assert MAX_SERVED_ROWS == 65_536 and numbers == [1] * 9 + [2] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "budget", "most"), [(1, 1000, 4 * 8 + 4), (64, 12, 12 + 2 * 3 + 4)])
def test_few_frames_are_alive_however_long_the_video(models, tmp_path, monkeypatch, cores, budget, most):
    """The budget is in frames. Even if no task had finished, only those within the look-ahead would be decoded."""

    def count(_):
        ahead.append(videos[0].count - run_length * (len(ahead) + 1))
        if len(ahead) % 10 == 0:
            alive.append(sum(type(one) is av.VideoFrame for one in gc.get_objects()) - others)

    path = write_video(tmp_path / "clip.mkv", [portrait(1)] * 8 + [draw([])] * 152)
    size, run_length = next(Video(path).frames()).nbytes, min(budget // 4, 8)
    videos, ahead, alive = [], [], []
    monkeypatch.setattr("conan_faces.embedding.Video", lambda path: videos.append(Video(path)) or videos[0])
    monkeypatch.setattr("conan_faces.workers.usable_cores", lambda: cores)
    monkeypatch.setattr("conan_faces.workers.MAX_BYTES_AHEAD", budget * size)
    monkeypatch.setattr("conan_faces.video._MAX_RUN_BYTES", budget * size // 4)
    others = sum(type(one) is av.VideoFrame for one in gc.get_objects())
    gc.disable()  # frames must be freed at once, and not by the cycle collector
    try:
        embed(path, tmp_path / "out.npy", models, count)
    finally:
        gc.enable()
    assert max(ahead) <= most and 0 < max(alive) <= most


def test_a_cut_is_told_from_a_moving_camera(tmp_path):
    wall = np.kron(np.random.default_rng(0).integers(0, 256, (8, 60, 3)), np.ones((16, 16, 1))).astype(np.uint8)
    lefts = [0] * 3 + list(np.cumsum(np.arange(20) / 5).astype(int)) + [700] * 3
    video = Video(write_video(tmp_path / "clip.mkv", [wall[:, left : left + 128] for left in lefts]))
    assert [frame.shot for frame in video.frames()] == [0] * 23 + [1] * 3


def test_a_phones_rotation_and_wide_pixels(tmp_path):
    def first_frame(name, image, prepare):
        path = write_video(tmp_path / name, [image] * 3, codec="libx264", pixel_format="yuv444p", prepare=prepare)
        return next(Video(path).frames()).pixels()

    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    upright = draw([(1, 50, 40, 60)])
    turned = first_frame("a.mp4", np.rot90(upright), lambda stream: stream.set_display_rotation(-90))
    for shown in (turned, first_frame("b.mp4", upright[:, ::2], widen)):
        assert np.abs(shown.astype(int) - upright).mean() < 4


def test_bad_videos_are_named_and_the_run_goes_on(run, tmp_path):
    folder = write_people(tmp_path / "all", [1])
    (folder / "a.mp4").write_bytes(b"not a video")
    write_video(folder / "b.mkv", [draw([])] * 3)
    whole = write_video(folder / "c.avi", [portrait(2)] * 12, codec="png", pixel_format="rgb24").read_bytes()
    (folder / "c.avi").write_bytes(whole.replace(b"IHDR", b"????", 6).replace(b"????", b"IHDR", 5))
    write_video(folder / "d.gif", [portrait(3)] * 5, codec="gif", pixel_format="rgb8")
    _, table, summary = run(folder)
    statuses = [("a.mp4", "unreadable"), ("b.mkv", "no face"), ("c.avi", "damaged")]
    assert [problem[:2] for problem in summary.problems] == statuses
    lengths = {"subject-1": 2, "a.mp4": 1, "b.mkv": 1, "c.avi#1": 11, "d.gif#1": 5}
    assert table.template_id.value_counts().to_dict() == lengths


def test_a_frame_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.avi").write_bytes(b"YUV4MPEG2 W10000 H9000 F25:1 C420\n")
    with pytest.raises(InputError, match="10,000 x 9,000 pixels"):
        Video(tmp_path / "a.avi")


def test_an_interrupted_run_resumes_with_the_same_result(run, models, tmp_path):
    def interrupt(share):
        if share > 0.6:
            raise KeyboardInterrupt

    folder = write_people(tmp_path / "all", range(3))
    write_video(folder / "clip.mkv", [draw([(1, 30 + i, 60, 40)]) for i in range(100)])
    whole = run(folder)
    with pytest.raises(KeyboardInterrupt):
        embed(folder, tmp_path / "out.npy", models, interrupt)
    assert (tmp_path / "out.npy.resume").stat().st_mode & 0o777 == 0o600
    resumed = run(folder)
    assert resumed.summary.resumed > 6 and not (tmp_path / "out.npy.resume").exists()
    assert resumed.table.equals(whole.table) and (resumed.rows == whole.rows).all()

    with pytest.raises(KeyboardInterrupt):
        embed(folder, tmp_path / "out.npy", models, interrupt)
    write_video(folder / "clip.mkv", [portrait(2)] * 100)
    assert run(folder).summary.resumed == 6  # only the photos are unchanged


def test_two_runs_cant_write_one_output(models, tmp_path):
    def second_run(share):
        with pytest.raises(InputError, match="another run is writing the same output"):
            embed(folder, tmp_path / "out.npy", models)
        assert (tmp_path / "out.npy.resume").exists()

    folder = write_people(tmp_path / "photos", [1])
    assert embed(folder, tmp_path / "out.npy", models, second_run).rows == 2
