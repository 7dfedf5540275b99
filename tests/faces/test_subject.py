"""Whose folder it is, and which face in each photo is theirs."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import InputError
from conan_faces.faces import Embedded, unmeasured
from conan_faces.subject import choose_faces
from helpers.drawings import draw, save_photo


def alone(person):
    return [(person, 80, 60, 50)]


def in_front(person, behind):
    return [(person, 80, 60, 60), (behind, 25, 60, 30)]


def level(*people):
    return [(person, x, 60, 40) for person, x in zip(people, (50, 110), strict=True)]


def save(folder, photos):
    for look, faces in enumerate(photos):
        save_photo(folder / f"{look:02}.png", draw(faces, look=look))


A, B, C, D = 1, 0, 4, 5  # drawn people whom the tiny recogniser finds unlike each other
FAR_BEHIND = [(B, 80, 60, 70), (A, 16, 16, 8)]  # only the finer search sees A
FOLDERS = {
    "one photo, by the centre": ([in_front(A, B)], [A]),
    "the middle of a team": ([[(B, 28, 60, 40), (A, 80, 60, 40), (C, 132, 60, 40)]], ["ambiguous"]),
    "one photo, with someone at its edge": ([[(A, 80, 60, 40), (B, 22, 60, 40)]], [A]),
    "one photo of two people": ([level(A, B)], ["ambiguous"]),
    "alone once, and otherwise behind a companion": ([alone(A), in_front(B, A), FAR_BEHIND], [A, A, A]),
    "always behind someone else": ([in_front(D, C), in_front(A, C)], [C, C]),
    "always in front of a companion": ([in_front(A, B)] * 3, [A, A, A]),
    "a couple": ([level(A, B), level(B, A), level(A, B)], ["ambiguous"] * 3),
    "a couple, of whom one is in front once": ([level(A, B)] * 3 + [in_front(B, A)], ["ambiguous"] * 4),
    "a couple, and one of them with a friend": ([level(A, B), level(B, A), level(C, A)], [A, A, A]),
    "a misfiled photo": ([alone(A), alone(A), alone(B)], [A, A, "unlike"]),
    "two photos of two people": ([alone(A), alone(B)], ["ambiguous"] * 2),
    "a group without the person": ([alone(A), alone(A), in_front(B, C)], [A, A, "unlike"]),
    "more photos than are clustered": ([alone(A), in_front(B, A)] * 17 + [alone(C)], [A] * 34 + ["unlike"]),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_only_the_persons_own_face_is_taken(run, who, tmp_path, name):
    photos, expected = FOLDERS[name]
    save(tmp_path / "photos/a", photos)
    save(tmp_path / "photos/b", [alone(D)])
    rows, table, summary = run(tmp_path / "photos")
    taken = [person if status == "ok" else status for person, status in zip(who(rows), table.status, strict=True)]
    assert taken == [*expected, D] and np.isnan(rows[table.status != "ok"]).all()
    assert summary.missed_people == (["a"] if set(expected) == {"ambiguous"} else [])
    assert [problem.status for problem in summary.problems] == [one for one in expected if isinstance(one, str)]


def test_copies_of_a_misfiled_photo_count_once(run, who, tmp_path):
    save(tmp_path / "photos/a", [alone(A)] * 2)
    for name in ("x.png", "x (1).png"):
        save_photo(tmp_path / "photos/a" / name, draw(alone(B)))
    assert who(run(tmp_path / "photos").rows) == [A, A, -1, -1]


def test_one_folder_level_too_many_joins_nobody(run, tmp_path):
    for person, count in {A: 3, B: 2, C: 1, D: 1}.items():
        save(tmp_path / f"photos/staff/{person}", [alone(person)] * count)
    with pytest.raises(InputError, match=r"no usable face .* each top folder must be one person's"):
        run(tmp_path / "photos")


def test_probes_lose_no_face_and_join_no_two_people(run, who, tmp_path):
    save(tmp_path / "photos/a", [alone(A), alone(A), alone(B), in_front(C, A)])
    for name, faces in {"g.png": in_front(D, A), "one.png": alone(A), "x.bmp": alone(B), "x.png": alone(C)}.items():
        save_photo(tmp_path / "photos" / name, draw(faces))
    rows, table, summary = run(tmp_path / "photos", role="probe")
    assert list(zip(table.template_id, table.subject_id.fillna(""), who(rows), strict=True)) == [
        *[("a", "a", A), ("a", "a", A), ("a/02.png#1", "", B), ("a", "a", A), ("a/03.png#1", "", C)],
        *[("g.png#1", "", A), ("g.png#2", "", D), ("one", "one", A), ("x.bmp#1", "", B), ("x.png#1", "", C)],
    ]
    assert summary.problems == summary.missed_people == []


@pytest.mark.parametrize(
    ("folder", "role", "photos"),
    [("photos/a", "gallery", [in_front(A, B), in_front(A, C)]), ("photos", "probe", [level(A, B)])],
    ids=["bystanders", "a loose probe"],
)
def test_only_the_faces_that_are_taken_are_embedded_and_only_once(
    run, models, tmp_path, monkeypatch, folder, role, photos
):
    save(tmp_path / folder, photos)
    crops, embed = [], models.recogniser.embed
    monkeypatch.setattr(models.recogniser, "embed", lambda batch: crops.extend(batch) or embed(batch))
    assert len(run(tmp_path / "photos", role=role).rows) == len(crops) == 2


def photos_of(groups, seed):
    """Returns photos of the numbered people, in which one person's rows have a cosine of about 0.6."""
    random, photos = np.random.default_rng(seed), []
    for people in groups:
        faces = unmeasured(len(people))
        faces["prominence"] = random.uniform(0.1, 2, len(people))
        rows = np.array([np.random.default_rng([seed, person, 1]).normal(size=512) for person in people])
        photos.append(Embedded(faces, np.float32(rows + random.normal(0, 0.8, rows.shape))))
    return photos


def people_taken(groups, seed):
    choices = choose_faces(photos_of(groups, seed))
    return [None if choice.face is None else group[choice.face] for group, choice in zip(groups, choices, strict=True)]


def test_a_row_of_nan_is_like_nobody():
    photos = photos_of([[0], [0], [0], [1, 0]], 0)
    photos[2].rows[0] = photos[3].rows[0] = np.nan  # as when a float16 recogniser overflows
    assert [choice.face for choice in choose_faces(photos)] == [0, 0, None, 1]


def test_photos_of_crowds_take_little_memory():
    photos = photos_of([[0, *range(100 * i + 1, 100 * i + 100)] for i in range(32)], 0)
    tracemalloc.start()
    try:
        assert [choice.face for choice in choose_faces(photos)] == [0] * 32
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


@given(st.integers(0, 2**32), st.lists(st.integers(0, 4), min_size=1, max_size=40))
def test_a_companion_in_every_other_photo_is_never_taken(seed, strangers):
    groups = [[0], *([*range(10 * i + 2, 10 * i + 2 + count), 1, 0] for i, count in enumerate(strangers))]
    assert people_taken(groups, seed) == [0] * len(groups)


@given(st.integers(0, 2**32), st.lists(st.lists(st.integers(0, 5), min_size=1, unique=True), min_size=1, max_size=40))
def test_a_template_never_has_two_people(seed, groups):
    taken = people_taken(groups, seed)
    (person,) = set(taken) - {None} or {None}
    assert taken == [person if person in group else None for group in groups]
