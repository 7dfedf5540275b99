"""A matrix with a text table is read as people save it, and aggregated chunk by chunk."""

import csv
from dataclasses import replace
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import Cause, Engine, InputError, ServerError, TemplateError
from conan_engine.data import Dataset, aggregate_dataset, load_dataset
from conan_engine.errors import Setting
from conan_engine.synthetic import write_dataset
from helpers.support import faces

CLEAN = "template_id,subject_id,role\n007,NA,gallery\n7,é,probe\n007,NA,gallery\n"
MATRIX = np.arange(1, 13, dtype=np.float16).reshape(3, 4)


def write(folder, table=CLEAN, matrix=MATRIX):
    np.save(folder / "X.npy", matrix)
    (folder / "X.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    return folder / "X.npy"


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,,\n", "\n  \n", ",,\n")),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("template_id,subject_id,role", "Template ID,SUBJECT_ID,Role").replace("probe", "PROBE"),
        CLEAN.replace("gallery", "Gallery", 1),
        CLEAN.replace("gallery", "1").replace("probe", "0"),
        CLEAN.replace("007", '"007"').replace(",NA", ', "NA"'),
        'Faces, by role; "draft\n\n' + CLEAN,
        "Rows by template_id\n" + CLEAN,
        CLEAN.replace(",", "  "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        ',note,role,template_id,subject_id\n0,"a,\nb",gallery,007,NA\n1,,probe,7,é\n2,c;d,gallery,007,NA\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, table):
    dataset = load_dataset(write(tmp_path, table), need_subjects=True)
    assert dataset.template_ids.tolist() == ["007", "7"]
    assert dataset.subject_ids.tolist() == ["NA", "é"]
    assert dataset.roles.tolist() == [1, 0] and dataset.roles.dtype == np.int32
    assert dataset.lengths.tolist() == [2, 1]
    np.testing.assert_array_equal(dataset.rows(), MATRIX[[0, 2, 1]])


@pytest.mark.slow
@given(st.lists(st.text('ab0 ,;"\n\t#é', min_size=1).filter(lambda text: text == text.strip()), min_size=1))
def test_any_ids_stay_text_and_keep_their_rows(tmp_path_factory, ids):
    path = write(tmp_path_factory.mktemp("ids"), matrix=np.arange(len(ids), dtype=np.float32)[:, None])
    with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("template_id", "role"), *((name, "probe") for name in ids)])
    dataset = load_dataset(path)
    assert dataset.template_ids.tolist() == list(dict.fromkeys(ids)) and dataset.subject_ids is None
    for _, one in dataset.chunks(max_values=1):
        assert one.rows()[:, 0].tolist() == [row for row, name in enumerate(ids) if name == one.template_ids[0]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN + "8,x,probe\n", "4 lines of data, but .* has 3 rows"),
        ("template_id,subject_id,role\n", "0 lines of data"),
        ("", "it is empty"),
        (CLEAN.replace("subject_id", "person"), "no subject_id column"),
        (CLEAN.replace("role", "role,Role"), "two columns are named role"),
        (CLEAN.replace("probe", "query"), "line 3: role must be probe or gallery, not 'query'"),
        (CLEAN.replace("\n7,", "\n\n,"), "line 4: template_id is empty"),
        (CLEAN.replace("é", ""), "line 3: subject_id is empty"),
        (CLEAN.replace("é,probe", "é"), "line 3: role is empty"),
        (CLEAN.replace("é", "Doe, J"), "line 3 has 4 cells, but the first has 3"),
        ("Title\n\n" + CLEAN.replace("é", "Doe, J, Jr"), "line 5 has 5 cells, but the first has 3"),
        (CLEAN.replace("é", '"é'), "a quote is never closed"),
        (CLEAN.replace("gallery", "probe", 1), "'007' has two roles: 'probe' on line 2 and 'gallery' on line 4"),
        (CLEAN.replace("NA", "x", 1), "'007' has two subjects: 'x' on line 2 and 'NA' on line 4"),
        (CLEAN.replace("é", "x" * 1001), "line 3: subject_id is longer than 1000"),
        (CLEAN.replace("é", "x" * 200_000), "line 3: subject_id is longer than 1000"),
        (CLEAN.replace("\n7,", "\n007\0,"), "holds a NUL"),
        (CLEAN.replace("007", "1.23E+15"), "was rounded"),
        (CLEAN.replace("\n7,", "\n007\u200b,"), r"line 3: template_id '007\\u200b' looks like '007'"),
        ("007,NA,gallery\n7,é,probe\n007,NA,gallery\n", "no column is named template_id"),
        ("template_id subject_id role\n007 NA 1\n7 0\n007 NA 1\n", "line 3 has 2 cells"),
        (CLEAN + "8,x,probe\n" * 300 + '"a\nb",x,probe\n\n' * 200 + "9,x,probe,!", "line 705 has 4 cells"),
        (CLEAN.encode("utf-16"), "isn't UTF-8"),
        (CLEAN.encode("cp1252"), "isn't UTF-8"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_bad_tables_are_refused_by_cause(tmp_path, table, message):
    with pytest.raises(InputError, match=f"X.csv: .*{message}"):
        load_dataset(write(tmp_path, table), need_subjects=True)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (MATRIX[0], r"shape is \[4\]"),
        (MATRIX[:, :0], r"shape is \[3, 0\]"),
        (MATRIX.astype(np.int8), "it is int8"),
        (MATRIX.astype(object), "not a complete .npy file"),
    ],
)
def test_bad_matrices_are_refused_by_cause(tmp_path, matrix, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write(tmp_path, matrix=matrix))


def test_damaged_and_missing_files(tmp_path):
    path = write(tmp_path)
    with pytest.raises(InputError, match=r"other\.csv: no such file"):
        load_dataset(path, tmp_path / "other.csv")
    whole = path.read_bytes()
    for content in (b"", whole[:20], whole[:-1], b"0.123,0.456\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"as numpy\.save writes one$"):
            load_dataset(path)


@pytest.fixture
def shuffled(tmp_path, monkeypatch):
    """Ten templates whose rows are scattered over the file, read about five rows at a time."""
    monkeypatch.setattr(Dataset, "chunks", partialmethod(Dataset.chunks, max_values=5 * 16))
    rng = np.random.default_rng(0)
    templates = rng.permutation(np.repeat(np.arange(10), np.arange(1, 11)))
    table = "template_id,role\n" + "".join(f"t{i},{i % 2}\n" for i in templates)
    return SimpleNamespace(folder=tmp_path, templates=templates, table=table, matrix=faces(rng, len(templates), 16))


@pytest.mark.parametrize("stored", [np.asarray, np.asfortranarray, lambda matrix: matrix.astype(">f8")])
def test_a_file_gives_what_its_templates_give(shuffled, model_file, stored):
    engine = Engine.load(model_file(dim=16)[0], "cpu")
    dataset, done = load_dataset(write(shuffled.folder, shuffled.table, stored(shuffled.matrix))), []
    vectors, weights, fingerprint = aggregate_dataset(engine, dataset, done.append)
    assert fingerprint == engine.fingerprint and len(done) > 5 and done[-1] == 10
    for name, vector in zip(dataset.template_ids, vectors, strict=True):
        is_own = shuffled.templates == int(name[1:])
        alone = engine.aggregate([shuffled.matrix[is_own]], role=int(name[1:]) % 2)
        np.testing.assert_allclose(vector, alone.vectors[0], atol=1e-5)
        np.testing.assert_allclose(weights[is_own], alone.weights[0], atol=1e-5)


@pytest.mark.parametrize("blank", [np.nan, 0, 1e-8])
def test_a_refused_template_is_named_by_its_id(shuffled, model_file, blank):
    shuffled.matrix[shuffled.templates == 1] = blank
    dataset = load_dataset(write(shuffled.folder, shuffled.table, shuffled.matrix))
    with pytest.raises(TemplateError, match=r"^template 't1' has no rows: those that show no face") as refusal:
        aggregate_dataset(Engine.load(model_file(dim=16)[0], "cpu"), dataset)
    assert (refusal.value.template, refusal.value.cause) == ("t1", Cause.NO_ROWS)
    assert refusal.value.settings == (Setting("keep_misses", True),)


def test_a_change_of_model_never_mixes_fingerprints(shuffled, model_file):
    old, new = (Engine.load(model_file(dim=16, seed=seed)[0], "cpu") for seed in (0, 1))
    dataset = load_dataset(write(shuffled.folder, shuffled.table, shuffled.matrix))

    def changing(engines):
        return SimpleNamespace(aggregate=lambda *rows, **options: engines.pop(0).aggregate(*rows, **options))

    found, expected = aggregate_dataset(changing([old] * 2 + [new] * 20), dataset), aggregate_dataset(new, dataset)
    np.testing.assert_equal(found, expected)
    with pytest.raises(ServerError, match="different checkpoints"):
        aggregate_dataset(changing([old, new] * 20), dataset)


def test_a_gallery_pooled_per_medium(shuffled, model_file):
    engine, media = Engine.load(model_file(dim=16)[0], "cpu"), np.arange(len(shuffled.templates)) % 3
    flat = load_dataset(write(shuffled.folder, shuffled.table, 20 * shuffled.matrix))
    with pytest.raises(InputError, match="needs a media_id column"):
        aggregate_dataset(engine, flat, by_media=True)
    dataset = replace(flat, media=3 * shuffled.templates + media)
    vectors, weights, _ = aggregate_dataset(engine, dataset, by_media=True)
    flat_vectors, flat_weights, _ = aggregate_dataset(engine, flat)
    for name, vector, flat_vector in zip(dataset.template_ids, vectors, flat_vectors, strict=True):
        is_own = shuffled.templates == int(name[1:])
        if not int(name[1:]) % 2:
            np.testing.assert_allclose([*vector, *weights[is_own]], [*flat_vector, *flat_weights[is_own]], atol=1e-5)
            continue
        masks = [is_own & (media == medium) for medium in np.unique(media[is_own])]
        inner = engine.aggregate([dataset.matrix[mask] for mask in masks], role="gallery")
        norms = np.array([np.linalg.norm(dataset.matrix[mask], axis=1).mean() for mask in masks])
        outer = engine.aggregate([inner.vectors * norms[:, None]], role="gallery")
        np.testing.assert_allclose(vector, outer.vectors[0], atol=1e-5)
        for mask, within, share in zip(masks, inner.weights, outer.weights[0], strict=True):
            np.testing.assert_allclose(weights[mask], within * share, atol=1e-5)


def test_a_medium_of_unusual_norm_is_explained(tmp_path, model_file):
    engine = Engine.load(model_file(dim=4, heads=1, row_norm=[10, 20])[0], "cpu")
    dataset = load_dataset(write(tmp_path, "template_id,role,media_id\na,1,x\na,1,y\na,1,y\n"))
    assert aggregate_dataset(engine, dataset)[1].sum() == pytest.approx(1)
    with pytest.raises(TemplateError, match=r"'a' has a mean row norm .* each medium is checked alone"):
        aggregate_dataset(engine, dataset, by_media=True)


@pytest.mark.parametrize("by_media", [False, True])
def test_templates_with_no_usable_face_stay_as_misses(tmp_path, model_file, by_media):
    engine, face = Engine.load(model_file(dim=16)[0], "cpu"), faces(np.random.default_rng(0), 2, 16)
    rows = {"lost": [face[0] * np.nan], "zero": face * 0, "gaps": [face[0], face[0] * np.nan, face[0] * 0, face[1]]}
    table = "template_id,role,media_id\n" + "".join(f"{name},gallery,m\n" * len(rows[name]) for name in rows)
    whole = load_dataset(write(tmp_path, table, np.concatenate(list(rows.values()))))
    dataset = whole.with_faces()
    assert dataset.lengths.tolist() == [0, 0, 2] and dataset.without_empty().template_ids.tolist() == ["gaps"]
    with pytest.raises(TemplateError, match="'lost' has no rows"):
        aggregate_dataset(engine, dataset)
    expected = engine.aggregate([whole.matrix[[3, 6]]], role="gallery")
    with_zeros = replace(dataset, row_indices=np.array([1, 2, 3, 5, 6]), lengths=np.array([0, 2, 3]))
    for given_data in (dataset, with_zeros, whole):
        vectors, weights, _ = aggregate_dataset(engine, given_data, by_media=by_media, keep_misses=True)
        np.testing.assert_allclose(vectors, [[0] * 16, [0] * 16, expected.vectors[0]], atol=1e-5)
        np.testing.assert_allclose(weights, np.insert(expected.weights[0], [0, 0, 0, 1, 1], 0), atol=1e-5)


@pytest.mark.parametrize(
    ("subjects", "warnings"),
    [
        (("ada", "bo"), []),
        (("Ada", "ada"), ["The subjects 'Ada' and 'ada' count as two people."]),
        (("007", "7.0"), ["The subjects '007' and '7.0' count as two people."]),
        (("-1", "1"), ["All templates of the subject '-1' count as one person's."]),
    ],
)
def test_suspicious_subject_ids_are_pointed_out(tmp_path, subjects, warnings):
    table = CLEAN.replace("NA", subjects[0]).replace("é", subjects[1])
    assert load_dataset(write(tmp_path, table)).subject_warnings() == warnings


def test_generated_data_follows_its_seed(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_dataset(tmp_path / f"{name}.npy", people=5, dim=8, seed=seed)
    a, b, c = (load_dataset(tmp_path / f"{name}.npy") for name in "abc")
    np.testing.assert_array_equal(a.matrix, b.matrix)
    assert (len(a), a.dim, a.shared_subjects(b), a.shared_subjects(c)) == (15, 8, 5, 0)
