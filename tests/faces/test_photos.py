"""Embedding folders of photos."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from conan_engine import InputError
from conan_engine.data import load_dataset
from conan_faces import FaceModels, embed
from conan_faces.columns import LANDMARK_COLUMNS
from conan_faces.images import read_photo
from conan_faces.origins import Origins
from helpers.drawings import draw, portrait, save_photo, write_people
from helpers.face_models import LANDMARK_SHARES, expected_rows

TURNS = Image.Transpose
STORED = {2: TURNS.FLIP_LEFT_RIGHT, 3: TURNS.ROTATE_180, 4: TURNS.FLIP_TOP_BOTTOM, 5: TURNS.TRANSPOSE}
STORED |= {6: TURNS.ROTATE_90, 7: TURNS.TRANSVERSE, 8: TURNS.ROTATE_270}


def test_each_person_becomes_a_gallery_template(run, models, who, tmp_path):
    folder = write_people(tmp_path / "photos", range(3), photos=4)
    save_photo(folder / "subject-1/deeper/a.JPG", portrait(1), quality=95)
    save_photo(folder / "007.png", portrait(7))
    for name in (".hidden", "subject-0/@eaDir", "__MACOSX", "#recycle"):
        save_photo(folder / name / "a.png", portrait(8))
    (folder / "notes.txt").touch()
    (folder / "subject-0/loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.jpg")
    rows, table, summary = run(folder)

    assert who(rows) == [7] + [0] * 4 + [1] * 5 + [2] * 4
    assert all((tmp_path / path).samefile(folder / name) for path, name in zip(table.path, table.media_id, strict=True))
    np.testing.assert_allclose(
        table.loc[0, ["left", "top", "right", "bottom"]].astype(float), [50, 30, 110, 90], atol=1
    )
    assert [problem.name for problem in summary.problems] == ["notes.txt", "pipe.jpg"]
    data = load_dataset(tmp_path / "out.npy", need_subjects=True)
    assert data.template_ids.tolist() == data.subject_ids.tolist() == ["007", "subject-0", "subject-1", "subject-2"]
    assert len(data.with_role("gallery")) == 4 and data.extractor_hash == models.recogniser.file.hash
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "out.npy", "photos"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation(tmp_path, orientation, suffix):
    upright, exif = draw([(1, 50, 40, 60)]), Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(upright).transpose(STORED[orientation])
    options = {".jpg": {"quality": 100, "subsampling": 0}, ".webp": {"lossless": True}}.get(suffix, {})
    image, _ = read_photo(save_photo(tmp_path / f"a{suffix}", stored, exif=exif, **options))
    assert np.abs(image.astype(int) - upright).max() <= 4


def test_grey_alpha_palette_and_16_bits(tmp_path):
    def read(name, image, **options):
        return read_photo(save_photo(tmp_path / name, image, **options))[0].astype(int)

    colour = portrait(1)
    grey = colour[..., 1]
    for name, image in {"a.png": grey, "b.png": grey * np.uint16(257), "c.tiff": grey * np.uint16(257)}.items():
        np.testing.assert_array_equal(read(name, image), np.dstack([grey] * 3))
    np.testing.assert_array_equal(read("d.pgm", grey * np.uint16(257)), np.dstack([grey] * 3))
    alpha = np.where(np.arange(160) < 80, 255, 0).astype(np.uint8) * np.ones((120, 1), np.uint8)
    np.testing.assert_array_equal(read("e.png", np.dstack([colour, alpha])), np.where(alpha[..., None], colour, 255))
    np.testing.assert_array_equal(read("f.gif", colour), colour)
    assert np.abs(read("g.jpg", Image.fromarray(colour).convert("CMYK"), quality=100) - colour).max() <= 4
    assert np.abs(read("h.heic", colour, quality=95) - colour).mean() < 3


def test_a_folder_with_no_photo_is_a_missed_person(run, tmp_path):
    folder = write_people(tmp_path / "photos", [1])
    for name in ("subject-2", "subject-3/deeper", "subject-4", "clips", ".hidden", "@eaDir"):
        (folder / name).mkdir(parents=True)
    (folder / "subject-3/passport.pdf").touch()
    (folder / "clips/a.mp4").touch()
    save_photo(folder / "subject-4.png", portrait(4))
    assert run(folder).summary.missed_people == ["subject-2", "subject-3"]
    assert not run(folder, role="probe").summary.missed_people


def png_header(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


def test_bad_files_are_named_and_stay_as_misses(run, who, tmp_path):
    folder = write_people(tmp_path / "photos", [1])
    own = folder / "subject-1"
    save_photo(own / "blank.png", draw([]))
    (own / "cut.jpg").write_bytes(save_photo(own / "cut.jpg", portrait(1)).read_bytes()[:900])
    (own / "empty.jpg").touch()
    (own / "gone.jpg").symlink_to("nowhere")
    (own / "huge.png").write_bytes(png_header(9000, 9000))
    (own / "vast.png").write_bytes(png_header(90_000, 90_000))
    save_photo(folder / "subject-2/blank.png", draw([]))
    rows, table, summary = run(folder)

    assert who(rows) == [1, 1] + [-1] * 7 and np.isnan(rows[2:]).all()
    assert table.status.tolist() == ["ok", "ok", "no face", *["unreadable"] * 5, "no face"]
    reasons = ["", "damaged", "isn't an image", "No such file", "9,000 x 9,000 pixels", "limit of 80,000,000", ""]
    assert all(part in problem.reason for part, problem in zip(reasons, summary.problems, strict=True))
    assert load_dataset(tmp_path / "out.npy").with_faces().lengths.tolist() == [2, 0]


@pytest.mark.parametrize("side", [900, 200])
def test_a_large_jpeg_gives_its_own_coordinates(run, who, tmp_path, side):
    save_photo(tmp_path / "a.jpg", draw([(1, 1200, 900, side)], (2400, 1800)), quality=95)
    rows, table, _ = run(tmp_path / "a.jpg", role="probe")
    assert who(rows) == [1] and table.role[0] == "probe"
    np.testing.assert_allclose([table.left[0], table.bottom[0]], [1200 - side / 2, 900 + side / 2], atol=side / 25)


def test_aligned_crops_need_no_detector(run, pack, tmp_path):
    crops = np.random.default_rng(0).integers(0, 256, (2, 112, 112, 3), np.uint8)
    for name, image in zip("abcd", [*crops, portrait(1), draw([], (112, 112))], strict=True):
        save_photo(tmp_path / f"crops/{name}/1.png", image)
    alone = FaceModels.load(recogniser=pack / "recogniser.onnx", channels="rgb")
    rows, _, summary = run(tmp_path / "crops", alone, aligned=True)
    np.testing.assert_allclose(rows[:2], expected_rows(crops), atol=1e-4)
    assert summary.problems == [
        ("c/1.png", "unreadable", "it is 160 x 120, but an aligned crop is 112 x 112"),
        ("d/1.png", "no face", ""),
    ]


def landmarks_of(x, y, side):
    return (np.array([x, y]) + (LANDMARK_SHARES - 0.5) * side).round(2)


@pytest.mark.parametrize("form", ["IJB", "CSV", "a spreadsheet's"])
def test_landmarks_give_a_row_for_each_line(run, pack, who, tmp_path, form):
    faces = [(1, 40, 60, 50), (2, 120, 60, 50)]
    for name in ("a", "b", "c", "d", "unlisted"):
        save_photo(tmp_path / f"photos/{name}.png", draw(faces))
    listed = [("b.png", faces[1]), ("a.png", faces[0]), ("d.png", faces[0]), ("c.png", (0, 900, 60, 50))]
    lines = [[name, *map(str, landmarks_of(*face[1:]).ravel()), "0.9"] for name, face in listed]
    header = ["path", *(f"{axis}{i}" for i in range(1, 6) for axis in "xy"), "score"]
    text = {
        "IJB": "\n".join(map(" ".join, lines)),
        "CSV": "\n".join(map(",".join, [header, *lines])),
        "a spreadsheet's": "\ufeffFaces\r\n"
        + "\r\n\r\n".join(
            [";".join(header).upper(), *(";".join(one).replace(".", ",").replace(",png", ".png") for one in lines)]
        ),
    }[form]
    (tmp_path / "list.txt").write_text(text)
    alone = FaceModels.load(recogniser=pack / "recogniser.onnx", channels="rgb")
    rows, table, summary = run(tmp_path / "photos", alone, landmarks=tmp_path / "list.txt")
    assert who(rows) == [2, 1, 1, -1] and table.score[:3].tolist() == [0.9] * 3
    assert [problem[:2] for problem in summary.problems] == [("unlisted.png", "skipped"), ("c.png", "unreadable")]


def test_a_person_is_missed_only_if_none_of_their_lines_has_a_face(run, tmp_path):
    face, no_face = list(map(str, landmarks_of(80, 60, 60).ravel())), [""] * 10
    listed = {"a/1.png": no_face, "b/1.png": no_face, "a/2.png": face, "b/2.png": no_face}
    for name in listed:
        save_photo(tmp_path / "photos" / name, portrait(1))
    lines = [["path", *LANDMARK_COLUMNS], *([name, *points] for name, points in listed.items())]
    (tmp_path / "list.csv").write_text("\n".join(map(",".join, lines)))
    assert run(tmp_path / "photos", landmarks=tmp_path / "list.csv").summary.missed_people == ["b"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.png", lambda points: points.T, "aren't shaped like faces"),
        ("a.png", lambda _: landmarks_of(40, 70, 60).T, "aren't shaped like faces"),  # here that order nearly aligns
        ("a.png", lambda points: points[:, ::-1], "aren't shaped like faces"),
        ("a.png", lambda points: points[[1, 0, 2, 4, 3]], "aren't shaped like faces"),
        ("a.png", lambda points: points / 160, "must be in pixels"),
        ("a.png", lambda points: points[:4], "it needs the columns path, x1, y1"),
        ("../a.png", lambda points: points, "line 1: its path must be relative"),
    ],
)
def test_landmarks_that_would_give_wrong_rows_are_refused(run, tmp_path, name, change, message):
    save_photo(tmp_path / "photos/a.png", portrait(1))
    (tmp_path / "list.txt").write_text(" ".join([name, *map(str, change(landmarks_of(80, 60, 60)).ravel())]))
    with pytest.raises(InputError, match=message):
        run(tmp_path / "photos", landmarks=tmp_path / "list.txt")


@pytest.mark.parametrize(
    ("name", "given", "message"), [("./a.png", 10, "a.png has an earlier line too"), ("b.png", 8, "all ten")]
)
def test_a_line_of_landmarks_is_one_whole_face_in_a_photo_of_its_own(run, tmp_path, name, given, message):
    save_photo(tmp_path / "photos/a.png", portrait(1))
    points = list(map(str, landmarks_of(80, 60, 60).ravel()))
    lines = [["path", *LANDMARK_COLUMNS], ["a.png", *points], [name, *points[:given], *[""] * (10 - given)]]
    (tmp_path / "list.csv").write_text("\n".join(map(",".join, lines)))
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        run(tmp_path / "photos", landmarks=tmp_path / "list.csv")


def test_names_stay_text_in_a_spreadsheet(run, tmp_path):
    for name in ("=1+1", "a;@b", 'q"u,o\nte'):
        save_photo(tmp_path / "photos" / name / "1.png", portrait(1))
    _, table, summary = run(tmp_path / "photos")
    assert table.template_id.tolist() == ["'=1+1", "a;'@b", 'q"u,o\nte'] and summary.has_marked_ids
    assert table.media_id[0] == "'=1+1/1.png" and table.path[0] == "./photos/=1+1/1.png"
    assert run(tmp_path / "photos", exact_ids=True).table.template_id[0] == "=1+1"


@pytest.mark.parametrize("exact_ids", [False, True])
def test_names_are_read_back_as_they_were(run, tmp_path, exact_ids):
    names = sorted(["=x", "'=x", "-1a", "'t Hart", "''t Hart", "a;@b"])
    for name in names:
        save_photo(tmp_path / "photos" / name / "1.png", portrait(1))
    run(tmp_path / "photos", exact_ids=exact_ids)
    data, origins = load_dataset(tmp_path / "out.npy"), Origins(tmp_path / "out.csv")
    assert data.template_ids.tolist() == data.subject_ids.tolist() == names
    assert origins.paths.tolist() == [f"./photos/{name}/1.png" for name in names]


def test_a_failed_run_loses_nothing(models, tmp_path):
    folder, output = write_people(tmp_path / "photos", [1]), tmp_path / "out.npy"
    embed(folder, output, models)
    before = {path.name: path.read_bytes() for path in tmp_path.glob("out.*")}
    with pytest.raises(InputError, match=r"no usable face was found in it \(blank.png: no face"):
        embed(save_photo(folder / "blank.png", draw([])), output, models)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("out.*")} == before

    (tmp_path / "labels.csv").write_text("name,age")
    for name, message in {"labels.npy": "would replace", "out.npz": "must end in .npy"}.items():
        with pytest.raises(InputError, match=message):
            embed(folder, tmp_path / name, models)


@pytest.mark.parametrize(
    ("names", "message"), [(["1.23E+15"], "rounded"), ([" "], "is empty"), (["a", "a\u200b"], "look alike")]
)
def test_a_name_that_no_table_could_hold_is_refused_first(run, tmp_path, names, message):
    for name in names:
        save_photo(tmp_path / "photos" / name / "1.png", portrait(1))
    with pytest.raises(InputError, match=f"photos: rename .*{message}"):
        run(tmp_path / "photos")
