"""Videos that lose frames are named, and unusual but intact ones are read without a note."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_faces.frames import Video
from helpers.drawings import draw, portrait, write_people, write_video

FRAMES = [draw([(1, 12 + i % 20, 24, 20)], (64, 48)) for i in range(60)]
UNEVEN = np.cumsum(np.random.default_rng(0).choice([1, 1, 2, 50], 60))
H264 = {"codec": "libx264", "pixel_format": "yuv420p"}
JPEG = {"codec": "mjpeg", "pixel_format": "yuvj420p"}


def read(path):
    video = Video(path)
    return sum(1 for _ in video.frames()), video.fault


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "ts"])
@pytest.mark.parametrize(
    "timing", [{}, {"ticks": UNEVEN}, {"ticks": range(250, 310)}, {"audio": 5}], ids=["even", "uneven", "late", "audio"]
)
def test_no_timing_is_taken_for_damage(tmp_path, suffix, timing):
    assert read(write_video(tmp_path / f"a.{suffix}", FRAMES, **H264, **timing)) == (60, None)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("edit-list.mp4", {**H264, "ticks": range(-35, 25)}, 25),
        ("fragments.mp4", {**H264, "movflags": "frag_keyframe+empty_moov"}, 60),
        ("no-duration.mkv", {**H264, "live": "1", "audio": 1}, 60),
        ("no-duration.flv", {**H264, "flvflags": "no_duration_filesize", "audio": 1}, 60),
        ("a.webm", {"codec": "libvpx", "pixel_format": "yuv420p"}, 60),
        ("a.gif", {"codec": "gif", "pixel_format": "rgb8"}, 60),
        ("a.h264", H264, 60),
    ],
)
def test_no_layout_is_taken_for_damage(tmp_path, name, options, count):
    assert read(write_video(tmp_path / name, FRAMES, **options)) == (count, None)


def test_padding_after_an_mkv_file_is_not_damage(tmp_path):
    path = write_video(tmp_path / "a.mkv", FRAMES)
    path.write_bytes(path.read_bytes() + bytes(1000))
    assert read(path) == (60, None)


def test_joined_files_keep_their_intervals(tmp_path):
    path = write_video(tmp_path / "a.ts", FRAMES[:5], **H264, ticks=range(0, 250, 50))
    path.write_bytes(path.read_bytes() * 2)
    video = Video(path)
    times = [frame.time for frame in video.frames()]
    assert video.fault is None and np.delete(np.diff(times), 4) == pytest.approx([2] * 8)


@pytest.fixture(
    scope="module",
    params=[
        ("a.mp4", {**JPEG, "movflags": "faststart", "audio": 2}),
        ("a.mkv", {**JPEG, "cluster_size_limit": "4000"}),
        ("uneven.mkv", {**JPEG, "ticks": UNEVEN, "audio": 2}),
        ("a.avi", JPEG),
    ],
    ids=lambda case: case[0],
)
def intact(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("intact") / request.param[0], FRAMES, **request.param[1])


@given(st.floats(0.3, 0.7), st.sampled_from(["cut", "zeros", "noise"]), st.integers(2000, 6000))
def test_lost_frames_are_always_reported(intact, share, harm, length):
    whole = intact.read_bytes()
    start = int(share * len(whole))
    filling = bytes(length) if harm == "zeros" else np.random.default_rng(length).bytes(length)
    path = intact.with_stem("harmed")
    path.write_bytes(whole[:start] + (b"" if harm == "cut" else filling + whole[start + length :]))
    count, fault = read(path)
    assert count and (fault or (count == 60 and harm != "cut"))


@pytest.mark.parametrize(("name", "options"), [("a.flv", {}), ("a.mkv", {"live": "1"})])
def test_a_file_with_no_index_is_cut_short(tmp_path, name, options):
    path = write_video(tmp_path / name, FRAMES, **H264, **options)
    with av.open(path) as file:
        end = list(file.demux())[30].pos
    path.write_bytes(path.read_bytes()[: end + 1])
    assert "cut short" in read(path)[1]


def test_a_gap_within_a_frame_of_an_mpeg_ts_file_is_reported(tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (5, 48, 64, 3), np.uint8))
    path = write_video(tmp_path / "a.ts", noise, **H264)
    with av.open(path) as file:
        start = list(file.demux())[2].pos + 188  # the second of the transport packets that hold a frame
    whole = path.read_bytes()
    path.write_bytes(whole[:start] + whole[start + 188 :])
    assert read(path)[1] == "some of its packets are incomplete"


def test_a_truncated_video_is_named_and_its_frames_are_used(run, tmp_path):
    path = write_video(tmp_path / "a.mkv", [portrait(1)] * 12)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    _, table, summary = run(path)
    assert summary.problems == [("a.mkv", "damaged", "it is cut short")] and 3 <= len(table) < 12


def test_a_video_whose_index_is_empty_has_a_fault(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, **JPEG)
    path.write_bytes(path.read_bytes().replace(b"stsz", b"free"))
    assert read(path) == (0, "it has no frames")


@pytest.mark.parametrize("matrix", range(18))
def test_every_colour_space_tag_is_read(tmp_path, matrix):
    path = write_video(tmp_path / "plain.h264", [portrait(1)] * 2, **H264)
    with av.open(path) as source, (tmp_path / "tagged.h264").open("wb") as file:
        tagger = av.BitStreamFilterContext(f"h264_metadata=matrix_coefficients={matrix}", source.streams.video[0])
        file.writelines(bytes(tagged) for packet in source.demux() if packet.size for tagged in tagger.filter(packet))
    video = Video(tmp_path / "tagged.h264")
    errors = [np.abs(frame.pixels().astype(int) - portrait(1)).mean() for frame in video.frames()]
    assert len(errors) == 2 and max(errors) < 8 and video.fault is None


def test_frames_that_cant_be_converted_are_named_and_the_run_goes_on(run, tmp_path):
    folder = write_people(tmp_path / "all", [1])
    with av.open(folder / "a.avi", "w", format="nut") as file:
        stream = file.add_stream("rawvideo", 25, pix_fmt="rgb4", width=64, height=48)  # FFmpeg only writes this format
        file.mux(stream.encode(av.VideoFrame(64, 48, "rgb4")) + stream.encode())
    [(name, status, reason)] = run(folder).summary.problems
    assert (name, status) == ("a.avi", "unreadable") and "can't be converted" in reason
