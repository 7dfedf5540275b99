"""Every format gives the same templates, and a file that can't be read names the cause."""

import sys

import h5py
import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import save_file

from conan_engine import Engine, InputError, TemplateError, UnavailableError
from conan_engine.data import Reading, aggregate_dataset, load_dataset
from conan_engine.errors import Setting

MATRIX = np.arange(1, 21, dtype=np.float32).reshape(5, 4)
COLUMNS = {
    "template_id": [7, 8, 7, 9, 7],
    "subject_id": [1, 1, 1, 2, 1],
    "role": [1, 0, 1, 0, 1],
    "media_id": [5, 5, 6, 5, 5],
}


def text(columns=COLUMNS, separator=","):
    return "".join(separator.join(map(str, line)) + "\n" for line in [columns, *zip(*columns.values(), strict=True)])


def without(*names):
    return {name: cells for name, cells in COLUMNS.items() if name not in names}


def assert_is_the_sample(dataset):
    assert dataset.template_ids.tolist() == ["7", "8", "9"] and dataset.subject_ids.tolist() == ["1", "1", "2"]
    assert dataset.roles.tolist() == [1, 0, 0] and dataset.roles.dtype == np.int32
    np.testing.assert_array_equal(dataset.rows(), MATRIX[[0, 2, 4, 1, 3]])
    assert dataset.media[0] == dataset.media[4] and len(set(dataset.media)) == 4


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tensors(dtype):
    return {"faces": torch.tensor(MATRIX).to(dtype)} | {name: torch.tensor(cells) for name, cells in COLUMNS.items()}


INSIDE = {
    "plain.npz": lambda path: np.savez(path, faces=MATRIX, junk=np.array([{}]), **COLUMNS),
    "packed.npz": lambda path: np.savez_compressed(path, faces=np.asfortranarray(MATRIX), **COLUMNS),
    "bytes.npz": lambda path: np.savez(path, faces=MATRIX, **{n: np.array(c, "S") for n, c in COLUMNS.items()}),
    "floats.npz": lambda path: np.savez(path, faces=MATRIX, **{n: np.float32(c) for n, c in COLUMNS.items()}),
    "lists.pt": lambda path: torch.save({"faces": torch.tensor(MATRIX, requires_grad=True), **COLUMNS}, path),
    "brain.pt": lambda path: torch.save(tensors(torch.bfloat16), path),
    "old.pth": lambda path: torch.save(tensors(torch.float64), path, _use_new_zipfile_serialization=False),
    "half.safetensors": lambda path: save_file(tensors(torch.float16), path),
    "brain.safetensors": lambda path: save_file(tensors(torch.bfloat16), path, {"note": "x"}),
}
BESIDE = {
    "X.npy": lambda path: np.save(path, MATRIX),
    "X.npz": lambda path: np.savez(path, MATRIX),
    "X.pt": lambda path: torch.save(torch.tensor(MATRIX), path),
    "X.safetensors": lambda path: save_file({"faces": torch.tensor(MATRIX)}, path),
}


@pytest.mark.parametrize("name", INSIDE)
def test_a_table_inside_the_file(name):
    INSIDE[name](name)
    assert_is_the_sample(load_dataset(name))


@pytest.mark.parametrize("name", BESIDE)
@pytest.mark.parametrize("table", ["X.csv", "X.tsv", "X.parquet"])
def test_a_table_beside_the_file(tmp_path, name, table):
    BESIDE[name](name)
    if table.endswith("parquet"):
        roles = pyarrow.array(["Gallery", "probe", "gallery", "probe", "gallery"]).dictionary_encode()
        parquet.write_table(pyarrow.table(COLUMNS | {"role": roles, "box": [[1, 2]] * 5}), table, row_group_size=2)
    else:
        (tmp_path / table).write_text(text(separator="," if table.endswith("csv") else "\t"))
    assert_is_the_sample(load_dataset(name))


@pytest.mark.parametrize("name", [*BESIDE, "packed.npz"])
def test_a_damaged_file_gets_one_clear_error(tmp_path, name):
    (BESIDE | INSIDE)[name](name)
    whole = (tmp_path / name).read_bytes()
    for content in (b"", whole[:20], whole[: len(whole) // 2], whole[:-9], b"0.123,0.456\n"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"^{name}: not a") as refusal:
            load_dataset(name)
        assert "0.123" not in str(refusal.value)


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_pickled_code_runs(tmp_path):
    torch.save({"faces": Payload()}, "X.pt")
    np.savez("X.npz", faces=MATRIX, template_id=np.array([Payload()] * 5))
    for name, message in (("X.pt", "not a tensor"), ("X.npz", r"pickled objects: save text with \.astype\(str\)")):
        with pytest.raises(InputError, match=message):
            load_dataset(name)
    assert not (tmp_path / "ran").exists()


def test_nothing_ambiguous_is_guessed(tmp_path):
    np.savez("X.npz", faces=MATRIX, mirrored=-MATRIX)
    (tmp_path / "X.csv").write_text(text())
    with pytest.raises(InputError, match=r"say which array .*'faces', 'mirrored'") as refusal:
        load_dataset("X.npz")
    assert refusal.value.settings == (Setting("Reading.key"),)
    with pytest.raises(InputError, match="no array is named 'face'"):
        load_dataset("X.npz", None, Reading(key="face"))
    assert_is_the_sample(load_dataset("X.npz", None, Reading(key="faces")))
    (tmp_path / "X.tsv").touch()
    with pytest.raises(InputError, match=r"say whether its table is X\.csv or X\.tsv") as refusal:
        load_dataset("X.npz", None, Reading(key="faces"))
    assert refusal.value.settings == (Setting("table"),)


def test_other_names_and_a_role_for_all(tmp_path):
    np.save("X.npy", MATRIX)
    (tmp_path / "X.csv").write_text(text().replace("template_id,subject_id", "Track No,person"))
    columns = {"template_id": "track no", "subject_id": "person"}
    assert_is_the_sample(load_dataset("X.npy", None, Reading(columns=columns)))
    with pytest.raises(InputError, match="no column is named clip"):
        load_dataset("X.npy", None, Reading(columns=columns | {"media_id": "clip"}))
    with pytest.raises(InputError, match="only for templates that have none") as refusal:
        load_dataset("X.npy", None, Reading(columns=columns, role="probe"))
    assert refusal.value.settings == (Setting("Reading.role"),)

    (tmp_path / "X.csv").write_text(text(without("role")))
    with pytest.raises(InputError, match="template '7' has no role") as refusal:
        load_dataset("X.npy")
    assert refusal.value.settings == (Setting("Reading.columns"), Setting("Reading.role"))
    assert load_dataset("X.npy", None, Reading(role="gallery")).roles.tolist() == [1, 1, 1]


def test_renamed_subjects_may_be_in_a_list_only(tmp_path):
    np.savez("X.npz", faces=MATRIX, **without("role", "subject_id"))
    (tmp_path / "G.csv").write_text("template_id,person\n7,1\n")
    (tmp_path / "P.csv").write_text("template_id,person\n9,2\n8,1\n")
    reading = Reading(columns={"subject_id": "person"}, gallery_lists=["G.csv"], probe_lists=["P.csv"])
    assert_is_the_sample(load_dataset("X.npz", None, reading, need_subjects=True))


def test_scores_with_a_decimal_comma(tmp_path):
    np.save("X.npy", MATRIX)
    table = text(COLUMNS | {"score": ["0,5", "0.25", "0,125", "1", "2,5E-01"]}, ";")
    (tmp_path / "X.csv").write_text(table)
    assert load_dataset("X.npy", None, Reading(weight_by_score=True)).scores.tolist() == [0.5, 0.25, 0.125, 1, 0.25]
    (tmp_path / "X.csv").write_text(table.replace("0,125", "1,125"))
    with pytest.raises(InputError, match=r"line 4: score must be a number .*, not '1,125'"):
        load_dataset("X.npy", None, Reading(weight_by_score=True))


def test_finished_vectors_are_neither_halved_nor_aggregated_again(model_file):
    np.savez("V.npz", vectors=np.eye(16), template_id=np.arange(16), fingerprint=5)
    dataset = load_dataset("V.npz", None, Reading(key="faces", flip="sum", role="probe"))
    assert (dataset.dim, dataset.fingerprint) == (16, 5)
    with pytest.raises(InputError, match="aggregated already"):
        aggregate_dataset(Engine.load(model_file(dim=16)[0], "cpu"), dataset)


def test_a_row_that_names_no_medium_is_its_own(tmp_path):
    np.save("X.npy", MATRIX)
    (tmp_path / "X.csv").write_text(text(COLUMNS | {"media_id": [""] * 5}))
    assert len(set(load_dataset("X.npy").media)) == 5


@pytest.mark.parametrize(
    ("flip", "expected"), [("sum", [[4, 6], [12, 14]]), ("mean", [[2, 3], [6, 7]]), ("first", [[1, 2], [5, 6]])]
)
def test_flip_halves(flip, expected):
    np.savez("X.npz", faces=MATRIX, **COLUMNS)
    assert load_dataset("X.npz", None, Reading(flip=flip)).matrix[:2].tolist() == expected


def test_a_matrix_twice_as_wide_as_the_model_points_to_flip(model_file):
    np.savez("X.npz", faces=np.tile(MATRIX, 8), **COLUMNS)
    with pytest.raises(TemplateError, match=r"'7' has the wrong dimension: 32, not 16; .* mirror image's") as refusal:
        aggregate_dataset(Engine.load(model_file(dim=16)[0], "cpu"), load_dataset("X.npz"))
    assert refusal.value.settings == (Setting("Reading.flip"),)


def write_folder(root, files):
    for name, rows in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.tensor(rows), root / name) if name.endswith(".pt") else np.save(root / name, rows)


def test_a_folder_whose_paths_give_roles_and_subjects(tmp_path):
    files = {"Gallery/ada/10.npy": MATRIX[2:], "Gallery/ada/2.pt": MATRIX[:2], "bo/probe/a.b.npy": MATRIX[0]}
    write_folder(tmp_path / "X", files | {"bo/probe/none.npy": np.array([]), "bo/._a.npy": [1], ".git/a.npy": [1]})
    dataset = load_dataset("X", need_subjects=True)
    assert dataset.template_ids.tolist() == ["Gallery/ada/2", "Gallery/ada/10", "bo/probe/a.b", "bo/probe/none"]
    assert (dataset.subject_ids.tolist(), dataset.roles.tolist()) == (["ada", "ada", "bo", "bo"], [1, 1, 0, 0])
    assert dataset.lengths.tolist() == [2, 3, 1, 0]
    np.testing.assert_array_equal(dataset.rows(), MATRIX[[0, 1, 2, 3, 4, 0]])


def test_a_folder_with_a_table_of_templates(tmp_path):
    write_folder(tmp_path / "X", {"a.npy": MATRIX[:2], "b.npy": MATRIX[2:]})
    (tmp_path / "X.csv").write_text("template_id,subject_id,role\nb,bo,probe\nlost,bo,probe\na,ada,gallery\n")
    dataset = load_dataset("X/", need_subjects=True)
    assert (dataset.template_ids.tolist(), dataset.lengths.tolist()) == (["a", "b", "lost"], [2, 3, 0])
    assert (dataset.subject_ids.tolist(), dataset.roles.tolist()) == (["ada", "bo", "bo"], [1, 0, 0])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.npy": MATRIX, "b.npy": MATRIX[:, :2]}, r"b\.npy: its rows are 2 wide, but 4 in .*a\.npy"),
        ({"a.npy": MATRIX, "a.pt": MATRIX}, r"template 'a' is in .*a\.npy and in .*a\.pt"),
        ({"a.npy": MATRIX[None]}, r"its shape is \[1, 5, 4\]"),
        ({"a.npy": MATRIX[:0]}, "holds no rows"),
        ({"a.npy": MATRIX}, "template 'a' has no role"),
        ({".a.npy": MATRIX}, "must hold either one array file per template, or HDF5 files"),
    ],
)
def test_bad_folders(tmp_path, files, message):
    write_folder(tmp_path / "X", files)
    with pytest.raises(InputError, match=message):
        load_dataset("X")


def test_a_folder_gives_no_template_twice_and_no_output_as_one(tmp_path):
    write_folder(tmp_path / "X", {"probe/a.npy": MATRIX})
    write_folder(tmp_path, {f"{name}/b.npy": MATRIX for name in ("beside", "X/probe/@eaDir", "X/$RECYCLE.BIN")})
    for name, target in {"here": ".", "again": "..", "outside": "../.."}.items():
        (tmp_path / "X/probe" / name).symlink_to(target)
    assert load_dataset("X").template_ids.tolist() == ["probe/a"]
    np.savez("X/probe/out.npz", vectors=MATRIX, fingerprint=1)
    with pytest.raises(InputError, match=r"out\.npz: it holds finished vectors"):
        load_dataset("X")


def test_a_data_file_in_a_folder_is_no_template(tmp_path):
    write_folder(tmp_path / "X", {"probe/a.npy": MATRIX[:2], "probe/b.npy": MATRIX[:2]})
    table = tmp_path / "X/probe/b.csv"
    for notes in (
        b"frame,left\n1,20\n2,21\n",
        b"template_id,frame\nb,1\nb,2\n",
        b"template_id,frame\nb,1\n,2\n",
        b"",
        b"\xff",
    ):
        table.write_bytes(notes)
        assert load_dataset("X").template_ids.tolist() == ["probe/a", "probe/b"]
    for labels in ("template_id,role\nc,probe\nd,probe\n", "template_id,escaped_ids\nc,yes\nc,yes\n"):
        table.write_text(labels)
        with pytest.raises(InputError, match=r"b\.npy: with the template ids in b\.csv it is a data file"):
            load_dataset("X")
    table.rename(table.with_suffix(".tsv")).write_text("template_id\trole\nc\tprobe\nd\tprobe\n")
    with pytest.raises(InputError, match=r"ids in b\.tsv"):
        load_dataset("X")
    table.with_suffix(".tsv").unlink()
    for ids in ("c", ["c", "c"]):
        np.savez(tmp_path / "X/probe/c.npz", rows=MATRIX[:2], template_id=ids)
        assert len(load_dataset("X")) == 3
    np.savez(tmp_path / "X/probe/c.npz", rows=MATRIX[:2], template_id=["c", "d"])
    with pytest.raises(InputError, match=r"ids in c\.npz"):
        load_dataset("X")


def write_hdf5(path, arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def test_the_authors_hdf5_files(tmp_path):
    gallery = {"G1/gallery/video/0": MATRIX[2:], "G1/gallery/images/10": MATRIX[1:2], "G1/gallery/images/9": MATRIX[:1]}
    write_hdf5(tmp_path / "X/features_G1.hdf5", gallery | {"G1/probe_10": MATRIX[:0], "G1/probe_2": MATRIX[3:]})
    write_hdf5(tmp_path / "X/features_G2.hdf5", {"G2/gallery/images/0": MATRIX[:1].astype(np.float16)})
    dataset = load_dataset("X", need_subjects=True)
    assert dataset.template_ids.tolist() == ["G1/gallery", "G1/probe_2", "G1/probe_10", "G2/gallery"]
    assert (dataset.subject_ids.tolist(), dataset.roles.tolist()) == (["G1", "G1", "G1", "G2"], [1, 0, 0, 1])
    assert (dataset.lengths.tolist(), dataset.media.tolist()) == ([5, 2, 0, 1], [0, 1, 2, 2, 2, 3, 3, 5])
    np.testing.assert_array_equal(dataset.rows(), MATRIX[[0, 1, 2, 3, 4, 3, 4, 0]])
    assert load_dataset("X/features_G2.hdf5").template_ids.tolist() == ["G2/gallery"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"G1/gallery/video/1": MATRIX}, r"template 'G1/gallery' is in .*a\.h5 and in .*b\.h5"),
        ({"G2/gallery/audio/0": MATRIX}, "'G2/gallery/audio/0' isn't named <subject>/probe_<i>"),
        ({"G2/probe_0": h5py.ExternalLink("a.h5", "G1/gallery/video/0")}, "links aren't followed"),
    ],
)
def test_bad_hdf5_files(tmp_path, second, message):
    write_hdf5(tmp_path / "X/a.h5", {"G1/gallery/video/0": MATRIX})
    write_hdf5(tmp_path / "X/b.h5", second)
    with pytest.raises(InputError, match=message):
        load_dataset("X")


@pytest.mark.parametrize(
    ("library", "files", "extra"),
    [
        ("pyarrow", ["X.npy", "X.parquet"], "data"),
        ("h5py", ["X.h5"], "data"),
        ("torch", ["X.pt"], "train"),
        ("safetensors", ["X.safetensors"], "serve"),
    ],
)
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, library, files, extra):
    np.save("X.npy", MATRIX)
    (tmp_path / files[-1]).touch()
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UnavailableError, match=f"{library} is missing: .* '{extra}' extra"):
        load_dataset(*files)
