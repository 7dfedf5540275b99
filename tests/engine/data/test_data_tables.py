"""Embeddings as users keep them: in a table's column, stacked, in folders, and with only some labels."""

import csv
import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pyarrow
import pytest
import torch
from pyarrow import parquet

from conan_engine import Engine, InputError
from conan_engine.data import Reading, aggregate_dataset, load_dataset
from conan_engine.errors import Setting
from conan_engine.evaluation import PairList
from conan_engine.evaluation.vectors import vectors_for
from conan_engine.synthetic import write_dataset
from conan_engine.training.sampling import with_random_roles
from helpers.support import assert_matches_oracle, command, faces

ROWS = faces(np.random.default_rng(0), 5, 16)
TABLE = pandas.DataFrame({"template_id": ["007", "NA", "007", "x", "NA"], "role": [1, 0, 1, 0, 0]})
LISTED = TABLE.assign(box=[[1.0, 2.0, 3.0, 4.0]] * 5, embedding=ROWS.tolist())
WIDE = pandas.concat([TABLE, pandas.DataFrame(ROWS)], axis=1)
COMPOSED, DECOMPOSED = "Jos\xe9", "Jose\u0301"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")


def as_text(form):
    return TABLE.assign(embedding=[form(row) for row in ROWS])


def as_arrow(kind):
    return lambda name: parquet.write_table(
        pyarrow.table(TABLE.to_dict("list") | {"v": pyarrow.array(ROWS.tolist(), kind)}), name, row_group_size=2
    )


WITH_IDS = {
    "lists.parquet": LISTED.to_parquet,
    "fixed.parquet": as_arrow(pyarrow.list_(pyarrow.float32(), 16)),
    "large.pq": as_arrow(pyarrow.large_list(pyarrow.float64())),
    "text.parquet": as_text(lambda row: str(row.tolist())).to_parquet,
    "nested.parquet": as_text(lambda row: [row.tolist()]).to_parquet,
    "wide.parquet": WIDE.rename(columns=str).to_parquet,
    "python.csv": LISTED.to_csv,
    "python.tsv": lambda name: LISTED.to_csv(name, sep="\t", index=False),
    "numpy.csv": as_text(lambda row: np.array2string(row, floatmode="unique", precision=12)).to_csv,
    "scalars.csv": as_text(lambda row: str(list(row))).to_csv,
    "postgres.csv": as_text(lambda row: "{" + ",".join(map(str, row)) + "}").to_csv,
    "wide.csv": WIDE.to_csv,
    "brackets.csv": WIDE.rename(columns={i: f"emb[{i}]" for i in range(16)}).to_csv,
    "photos.parquet": lambda name: parquet.write_table(
        pyarrow.table(LISTED).append_column("photo", pyarrow.array([b"\xff\xd8"] * 5, pyarrow.large_binary())), name
    ),
    "index.json": lambda name: write(name, json.dumps(LISTED.to_dict("index"))),
    "by name.csv": lambda name: (
        WIDE.rename(columns={i: f"e{i + 1}" for i in range(16)}).sort_index(axis=1).to_csv(name)
    ),
    "comma.csv": lambda name: WIDE.to_csv(name, sep=";", decimal=",", index=False),
    "records.json": lambda name: write(name, json.dumps(LISTED.assign(area=[{"x": 1}] * 5).to_dict("records"))),
    "columns.json": lambda name: write(name, json.dumps(LISTED.to_dict())),
    "lists.json": lambda name: write(name, json.dumps(LISTED.to_dict("list"))),
    "lines.jsonl": lambda name: write(name, "\n\n".join(map(json.dumps, LISTED.to_dict("records")))),
}
WITHOUT_IDS = {
    "savetxt.csv": lambda name: np.savetxt(name, ROWS, delimiter=","),
    "savetxt.txt": lambda name: np.savetxt(name, ROWS),
    "frame.csv": pandas.DataFrame(ROWS).to_csv,
    "plain frame.csv": lambda name: pandas.DataFrame(ROWS).to_csv(name, index=False),
    "column.csv": lambda name: LISTED[["embedding"]].to_csv(name, index=False),
    "deepface.json": lambda name: write(name, json.dumps([{"embedding": row, "score": 1} for row in ROWS.tolist()])),
    "by image.json": lambda name: write(name, json.dumps([[{"embedding": row}] for row in ROWS.tolist()])),
    "matrix.json": lambda name: write(name, json.dumps(ROWS.tolist())),
    "stack.npy": lambda name: np.save(name, ROWS[:, None]),
    "maps.npz": lambda name: np.savez(name, ROWS[:, :, None, None], np.arange(5)),
    "list.pt": lambda name: torch.save([torch.tensor(row[None], requires_grad=True) for row in ROWS], name),
}


@pytest.mark.parametrize("name", WITH_IDS | WITHOUT_IDS)
def test_every_form_gives_the_same_rows(name):
    (WITH_IDS | WITHOUT_IDS)[name](name)
    TABLE.to_csv("ids.csv", index=False)
    dataset = load_dataset(name, None if name in WITH_IDS else "ids.csv")
    assert (dataset.template_ids.tolist(), dataset.roles.tolist()) == (["007", "NA", "x"], [1, 0, 0])
    np.testing.assert_array_equal(dataset.rows(), ROWS[[0, 2, 1, 4, 3]])


@pytest.mark.parametrize("save", ["to_csv", "to_parquet", "to_json"])
def test_an_empty_cell_is_a_frame_with_no_face(save):
    """The embeddings start late, and another column of lists starts early."""
    table = pandas.DataFrame({"template_id": "a", "box": [[1.0, 2.0]] * 1502, "v": [None] * 1500 + [[1.5] * 3] * 2})
    getattr(table, save)(name := f"X.{save[3:]}")
    with pytest.raises(InputError, match=r"say which column .*'box', 'v'") as refusal:
        load_dataset(name)
    assert refusal.value.settings == (Setting("Reading.key"),)
    assert load_dataset(name, None, Reading(key="v", role="probe")).with_faces().rows().tolist() == [[1.5] * 3] * 2


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("table", [LISTED.drop(columns="box"), WIDE], ids=["lists", "numbers"])
@pytest.mark.parametrize("ids", [[5, 2, 5, 1, 2], list("abacb")])
def test_embeddings_with_no_header(separator, table, ids):
    """As PostgreSQL's COPY writes them."""
    table.assign(template_id=ids).to_csv("X.csv", sep=separator, header=False, index=False)
    dataset = load_dataset("X.csv", None, Reading(columns={"template_id": "1", "role": "2"}))
    assert (dataset.template_ids.tolist(), dataset.roles.tolist()) == ([str(ids[i]) for i in (0, 1, 3)], [1, 0, 0])
    np.testing.assert_array_equal(dataset.rows(), ROWS[[0, 2, 1, 4, 3]])


@pytest.mark.parametrize("title", ["", "Faces\n"])
@pytest.mark.parametrize("reading", [Reading(key="v"), Reading(columns={"template_id": "1", "role": "2"})])
def test_no_message_quotes_an_embedding(title, reading):
    write("X.csv", title + 'a,"[0.123,2]"\n')
    with pytest.raises(InputError) as refusal:
        load_dataset("X.csv", None, reading)
    assert "0.123" not in str(refusal.value)


def test_pandas_numbers_for_columns_are_names():
    np.save("X.npy", ROWS)
    TABLE.set_axis([0, 1], axis=1).to_csv("X.csv")
    assert load_dataset("X.npy", None, Reading(columns={"template_id": "0", "role": "1"})).lengths.tolist() == [2, 2, 1]


def test_keys_that_appear_late_and_long_numbers():
    records = [{"template_id": 2**60 + i, "role": "probe", "embedding": [1, 2.5]} for i in range(1500)]
    records[-1] |= {"role": "gallery", "subject_id": 2**60 + 1}
    write("X.jsonl", "\n".join(map(json.dumps, records)))
    parquet.write_table(pyarrow.Table.from_pylist(records[::-1]).take(list(range(1499, -1, -1))), "X.parquet")
    for name in ("X.jsonl", "X.parquet"):
        dataset = load_dataset(name)
        assert len(dataset) == 1500 and dataset.subject_ids[-2:].tolist() == ["", str(2**60 + 1)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("X.csv", "template_id,role\na,0\n", "no column holds embeddings.*give the matrix"),
        ("X.csv", 'template_id,a,b\nt,"[1,2]","[3,4]"\n', "say which column .*'a', 'b'"),
        ("X.csv", 'template_id,v\nt,"[1,2]"\nt,"[1,2,3]"\n', "line 3: the embedding has 3 values, but the first has 2"),
        ("X.csv", "template_id,v\nt,[0.123 0.2 ... 0.3]\n", "line 2: the embedding was cut short"),
        ("X.csv", 'template_id,v\nt,"[[0.123,2],[3,4]]"\n', "line 2: the embedding isn't one flat list"),
        ("X.csv", "template_id,e0,e1,e2\nt,0.123,2,x\n", "line 2: the embedding isn't one flat list"),
        ("X.csv", "0.123,0.2,0.3\n", "no column is named template_id, so it needs a table"),
        ("X.json", '{"v": [0.123]}\n{"v": [1]}', r"ends in \.jsonl"),
        ("X.json", '[[{"v": [1.0]}, {"v": [2.0]}]]', "record 1 lists 2 faces"),
        ("X.csv", 'template_id,v\nt,no face\nt,"[1,2]"\n', "line 2: the embedding isn't one flat list"),
        ("X.json", "3", "a list of records"),
        ("X.json", "[]", "no column holds embeddings"),
        ("X.json", '[{"template_id": [0.123, 1], "v": [1.0, 2.0]}]', "holds a list"),
        ("X.jsonl", '{"v": [1]}\n{"v": [0.123', "line 2 isn't valid JSON"),
    ],
)
def test_tables_that_cant_be_read_say_why(name, text, message):
    write(name, text)
    with pytest.raises(InputError, match=f"^{name}: .*{message}") as refusal:
        load_dataset(name)
    assert "0.123" not in str(refusal.value)


def test_key_chooses_a_column_and_quantised_rows_are_explained():
    LISTED.assign(codes=list((ROWS * 100).astype(np.int8))).to_parquet("X.parquet")
    assert load_dataset("X.parquet", None, Reading(key="Box")).dim == 4
    with pytest.raises(InputError, match=r"row 1: the embedding is int8.* \* scale"):
        load_dataset("X.parquet", None, Reading(key="codes"))


def test_a_table_from_a_pipe():
    np.save("X.npy", np.ones((200, 2)))
    os.mkfifo("pipe")
    threading.Thread(target=write, args=["pipe", "template_id,role\n" + "a,0\nb,1\n" * 100], daemon=True).start()
    assert load_dataset("X.npy", "pipe").lengths.tolist() == [100, 100]


def test_ids_in_two_normal_forms_are_one_id():
    np.save("X.npy", ROWS)
    write("X.csv", f"template_id\n{DECOMPOSED}\nb\n{COMPOSED}\nc\nc\n")
    write("G.csv", f"template_id,subject_id\n{COMPOSED},{COMPOSED}\n")
    write("P.csv", f"template_id,subject_id\nb,{DECOMPOSED}\nc,other\n")
    write("pairs.txt", f"{COMPOSED} b\n{DECOMPOSED} c\n")
    dataset = load_dataset("X.npy", None, Reading(gallery_lists=["G.csv"], probe_lists=["P.csv"]))
    assert (dataset.template_ids.tolist(), dataset.lengths.tolist()) == ([DECOMPOSED, "b", "c"], [2, 1, 2])
    assert dataset.subject_ids.tolist() == [COMPOSED, COMPOSED, "other"]
    assert PairList.read("pairs.txt", dataset).counts == {"mated_pairs": 1, "non_mated_pairs": 1}
    np.savez("V.npz", vectors=ROWS[:1], template_id=[COMPOSED])
    np.testing.assert_array_equal(vectors_for(dataset, load_dataset("V.npz", need_roles=False), "V")[0], ROWS[0])


@pytest.mark.slow
def test_frames_with_no_face_are_passed_over_by_default(model_file):
    path, checkpoint = model_file(dim=16)
    np.savez("X.npz", rows=ROWS * np.float32([1, 0, 1, np.nan, 1])[:, None], template_id=["a"] * 5, role=[0] * 5)
    assert "2 rows are empty" in command("aggregate", "X.npz", "--model", path, "-o", "V.npz").stderr
    found = np.load("V.npz")
    assert found["weights"][1::2].tolist() == [0, 0]
    result = SimpleNamespace(
        vectors=found["vectors"], weights=[found["weights"][::2]], fingerprint=found["fingerprint"]
    )
    assert_matches_oracle(result, checkpoint, [ROWS[::2]], "probe")


def test_misses_cost_no_second_pass(model_file):
    engine, rows_sent = Engine.load(model_file(dim=16, temperature=1e6)[0], "cpu"), []
    rows = np.tile(ROWS[:2], (200, 1))
    rows[1::8] = -rows[::8]  # these templates cancel, which only the engine can tell
    np.savez("X.npz", rows=rows, template_id=np.arange(400) // 2, role=[1] * 400)

    def counting(templates, **options):
        rows_sent.append(len(templates))
        return engine.aggregate(templates, **options)

    vectors, _, _ = aggregate_dataset(SimpleNamespace(aggregate=counting), load_dataset("X.npz"), keep_misses=True)
    assert rows_sent == [400] and vectors.any(1).tolist() == [False, True, True, True] * 50


@pytest.mark.slow
def test_a_labelled_gallery_beside_unlabelled_probes(model_file):
    table = {"template_id": list("abcde"), "role": [1, 1, 1, 0, 0], "subject_id": ["ada", "bo", "", "", ""]}
    np.savez("X.npz", rows=ROWS[[0, 1, 2, 1, 2]], **table)
    path = model_file(dim=16)[0]
    command("aggregate", "X.npz", "--model", path, "-o", "V.npz")
    for arguments in (["X.npz", "--model", path], ["V.npz"]):
        lines = list(csv.DictReader(command("match", *arguments).stdout.splitlines()))
        assert {(line["gallery_id"], line["subject_id"]) for line in lines} == {("a", "ada"), ("b", "bo"), ("c", "")}
    matches = json.loads(command("match", "V.npz", "--json").stdout)["probes"][0]["matches"]
    assert {one["subject_id"] for one in matches} == {"ada", "bo", None}
    with pytest.raises(InputError, match="template 'c' has no subject"):
        _ = load_dataset("V.npz").people


@pytest.mark.parametrize(
    ("folders", "ids", "roles"),
    [
        (["gallery/ann", "gallery/ben"], ["ann", "ben"], [1, 1]),
        (["ann", "ben"], ["ann", "ben"], [1, 1]),
        (["ann/gallery", "ann/probe"], ["gallery/ann", "probe/ann"], [1, 0]),
    ],
)
def test_a_folders_files_are_grouped_by_subject(tmp_path, folders, ids, roles):
    for number, row in enumerate(ROWS):
        (folder := tmp_path / "X" / folders[number % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", row)
    dataset = load_dataset("X", None, Reading(columns={"template_id": "subject_id"}), default_role="gallery")
    assert (dataset.template_ids.tolist(), dataset.roles.tolist(), dataset.lengths.tolist()) == (ids, roles, [3, 2])
    np.testing.assert_array_equal(dataset.rows(), ROWS[[0, 2, 4, 1, 3]])
    by_file = load_dataset("X", None, Reading(columns={"subject_id": "folder"}), need_subjects=True, need_roles=False)
    assert len(by_file) == 5 and by_file.subjects() == dataset.subjects()
    with pytest.raises(InputError, match="template_id=track doesn't apply to a folder") as refusal:
        load_dataset("X", None, Reading(columns={"template_id": "track"}))
    assert refusal.value.settings == (Setting("Reading.columns"),)
    shared = Reading(columns={"template_id": "track"}, for_two_files=True)
    assert len(load_dataset("X", None, shared, need_roles=False)) == 5


@pytest.mark.parametrize("dim", [32, 512])
@pytest.mark.parametrize("flip", ["mean", "first"])
def test_flip_is_refused_for_plain_rows(dim, flip):
    write_dataset("X.npy", people=12, dim=dim, seed=0)
    with pytest.raises(InputError, match="halves of its rows aren't alike"):
        load_dataset("X.npy", None, Reading(flip=flip))
    rows = np.load("X.npy")
    np.save("X.npy", np.hstack([rows, rows + np.random.default_rng(0).normal(0, rows.std(), rows.shape)]))
    assert load_dataset("X.npy", None, Reading(flip=flip)).dim == dim


@pytest.fixture
def without_roles():
    write_dataset("X.npy", people=12, dim=16, seed=0)
    table = pandas.read_csv("X.csv")
    table.to_csv("with_roles.csv", index=False)
    table.drop(columns="role").to_csv("X.csv", index=False)
    return {role: part.drop_duplicates("template_id") for role, part in table.groupby("role")}


@pytest.mark.slow
def test_training_draws_the_roles_that_the_data_lacks(without_roles):
    done = command("train", "X.npy", "--hidden", 8, "--epochs", 2, "--device", "cpu", "-o", "model.safetensors")
    assert done.returncode == 0 and "drawn at random within each subject" in done.stderr
    drawn = with_random_roles(load_dataset("X.npy", need_roles=False), np.random.default_rng(0))
    assert set(np.bincount(drawn.people, drawn.roles)) == {1, 2}  # gallery templates, of each subject's three


@pytest.mark.slow
def test_a_pair_list_gives_the_roles_that_the_data_lacks(without_roles, model_file):
    pairs = without_roles["gallery"].merge(without_roles["probe"], how="cross")[["template_id_x", "template_id_y"]]
    pairs.to_csv("pairs.csv", header=False, index=False)
    line = "evaluate", model_file(dim=16)[0], "X.npy", "--pairs", "pairs.csv", "--json", "--bootstrap", 0
    found, expected = (json.loads(command(*line, *more).stdout) for more in ([], ["--table", "with_roles.csv"]))
    assert found["methods"] == expected["methods"] and "first column was taken as the gallery" in found["notes"][0]

    pairs[:1].iloc[:, ::-1].to_csv("pairs.csv", header=False, index=False, mode="a")
    assert "is in both of its columns" in command(*line).stderr
    advice = command("evaluate", "X.npy").stderr
    assert "add a role column" in advice and "--gallery-list" in advice and "--role" not in advice


def test_columns_by_position():
    np.savez("X.npz", rows=ROWS[:4], template_id=["A/0", "A/1", "B/0", "B/1"])
    write("splits.txt", "3, 4, A/0, A/1, 1\n1, 2, B/0, B/1, 1\n1, 3, A/0, B/0, 0\n")
    dataset = load_dataset("X.npz", need_roles=False)
    with pytest.raises(InputError, match="with no header, its position from 1") as refusal:
        PairList.read("splits.txt", dataset)
    assert refusal.value.settings == (Setting("Reading.columns", {"template_1": "NAME", "template_2": "NAME"}),)
    found = PairList.read("splits.txt", dataset, {"template_1": "3", "template_2": "4", "label": "5"})
    assert found.counts == {"mated_pairs": 2, "non_mated_pairs": 1}
