"""A file that is damaged, reordered or changed while it is read gives the right rows or an error, never other rows."""

import copy
import os
import pickle
import tracemalloc

import numpy as np
import pandas
import pytest
import torch
from pyarrow import parquet
from safetensors.numpy import save_file

from conan_engine import InputError
from conan_engine.data import arrays, load_dataset
from conan_engine.data.aggregation import write_vectors
from conan_engine.synthetic import write_dataset
from conan_engine.training import train
from helpers.support import command

MATRIX = np.arange(1, 25, dtype=np.float32).reshape(6, 4)
TABLE = pandas.DataFrame({"template_id": list("cabcab"), "role": [0, 1, 1, 0, 1, 1], "subject_id": list("xxyxxy")})
COLUMNS = {name: np.array(TABLE[name].tolist()) for name in TABLE}
IN_ORDER = MATRIX[[0, 3, 1, 4, 2, 5]]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def on_disk(monkeypatch):
    """Even small arrays stay in their files, as large ones do."""
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)


def contents(dataset):
    subjects = None if dataset.subject_ids is None else dataset.subject_ids.tolist()
    return dataset.rows().tolist(), dataset.template_ids.tolist(), dataset.roles.tolist(), subjects, dataset.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_changed_bit_of_an_npz_file_goes_unnoticed(tmp_path, save):
    save("X.npz", vectors=MATRIX, **COLUMNS, fingerprint=5)
    whole, expected, refused = (tmp_path / "X.npz").read_bytes(), contents(load_dataset("X.npz")), 0
    for at, byte in enumerate(whole):
        for bit in (1, 128):
            (tmp_path / "X.npz").write_bytes(whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :])
            try:
                assert contents(load_dataset("X.npz")) == expected, at
            except InputError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.slow
def test_a_damaged_gallery_gives_no_matches(tmp_path):
    np.savez("V.npz", vectors=MATRIX[:3], **{name: column[:3] for name, column in COLUMNS.items()})
    whole = (tmp_path / "V.npz").read_bytes()
    (tmp_path / "V.npz").write_bytes(whole.replace(MATRIX[1].tobytes(), MATRIX[5].tobytes()))
    done = command("match", "V.npz")
    assert (done.returncode, done.stdout) == (1, "") and "V.npz: it is damaged" in done.stderr


@pytest.mark.parametrize("name", ["X.pt", "X.parquet"])
def test_other_formats_checksums_are_checked(tmp_path, name):
    torch.save({"rows": torch.tensor(MATRIX), **TABLE.to_dict("list")}, "X.pt")
    TABLE.assign(embedding=list(MATRIX)).to_parquet("X.parquet")
    plain = {"compression": None, "use_dictionary": False, "write_page_checksum": True}
    parquet.write_table(parquet.read_table("X.parquet"), "X.parquet", **plain)
    np.testing.assert_array_equal(load_dataset(name).rows(), IN_ORDER)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(MATRIX[1].tobytes(), MATRIX[5].tobytes()))
    with pytest.raises(InputError, match=r"is damaged|not a complete Parquet"):
        load_dataset(name)


SAVERS = {
    "X.npy": lambda: np.save("X.npy", MATRIX),
    "stacked.npy": lambda: np.save("stacked.npy", MATRIX[:, None].astype(">f8")),
    "X.npz": lambda: np.savez("X.npz", rows=MATRIX, **COLUMNS),
    "X.safetensors": lambda: save_file({"rows": MATRIX}, "X.safetensors"),
}
COPIED = {
    "fortran.npy": lambda: np.save("fortran.npy", np.asfortranarray(MATRIX[:, None])),
    "packed.npz": lambda: np.savez_compressed("packed.npz", rows=MATRIX, **COLUMNS),
    "X.pt": lambda: torch.save(torch.tensor(MATRIX), "X.pt"),
}


@pytest.mark.parametrize("change", ["shrinks", "is overwritten", "is replaced"])
@pytest.mark.parametrize("name", SAVERS | COPIED)
def test_a_large_file_that_changes_while_it_is_open(tmp_path, on_disk, name, change):
    (SAVERS | COPIED)[name]()
    os.utime(name, (0, 0))
    TABLE.to_csv("table.csv")
    dataset, path = load_dataset(name, None if name.endswith("npz") else "table.csv"), tmp_path / name
    copies = [copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))]
    size = path.stat().st_size
    if change == "is replaced":
        path.unlink()
    path.write_bytes(bytes(0 if change == "shrinks" else size))
    if name in SAVERS and change != "is replaced":
        with pytest.raises(InputError, match=f"{name}: it changed while it was being read"):
            dataset.rows()
    else:
        copies.append(dataset)
    for one in copies:
        np.testing.assert_array_equal(one.rows(), IN_ORDER)


@pytest.mark.slow
def test_a_file_that_shrinks_during_training(on_disk):
    write_dataset("X.npy", people=30, dim=16, seed=0)
    with pytest.raises(InputError, match="changed while it was being read"):
        train(load_dataset("X.npy"), hidden=[8], device="cpu", progress=lambda _: os.truncate("X.npy", 100))


def save_table(table, how):
    np.save("X.npy", MATRIX)
    if how == "parquet":
        return table.to_parquet("X.parquet")
    if how == "named":
        return table.rename_axis("row").to_parquet("X.parquet")
    if how == "json":
        return table.to_json("X.json")
    if how.startswith("read again"):
        table.to_csv("X.csv")
        table = pandas.read_csv("X.csv")
    return (table.reset_index() if "reset" in how else table).to_csv("X.csv", index="csv" in how)


SAVED_AS = ["csv", "parquet", "named", "read again", "read again, csv", "reset", "reset, csv"]


@pytest.mark.parametrize("how", [*SAVED_AS, "json"])
@pytest.mark.parametrize(
    "table",
    [
        TABLE.sort_values("template_id"),
        TABLE.sort_values("role", kind="stable"),
        TABLE[::-1],
        TABLE.set_axis([9, 2, 4, 5, 7, 8]),
    ],
    ids=["by id", "by role", "reversed", "filtered first"],
)
def test_a_table_that_pandas_sorted_is_refused(table, how):
    save_table(table, how)
    with pytest.raises(InputError, match=r"index is out of order.*(index=False|drop the column '\w)"):
        load_dataset("X.npy", "X.json" if how == "json" else None)


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize(
    "index",
    [range(6), [2, 3, 5, 8, 13, 21], [0, 1, 2, 3, 0, 1], [0, 0, 0, 1, 1, 2], list("fedcba")],
    ids=["plain", "filtered", "concatenated", "exploded", "names"],
)
def test_an_index_that_kept_its_order_is_harmless(index, how):
    save_table(TABLE.set_axis(index), how)
    np.testing.assert_array_equal(load_dataset("X.npy").rows(), IN_ORDER)


def test_a_column_of_the_users_own_is_no_index():
    for table in (TABLE.assign(index=[3, 1, 2, 0, 5, 4]), TABLE.set_axis([0, 5, 10, 0, 5, 0]).reset_index()):
        save_table(table, "plain")
        np.testing.assert_array_equal(load_dataset("X.npy").rows(), IN_ORDER)


def test_sorted_embeddings_dont_line_up_with_a_table_either():
    TABLE.to_csv("ids.csv")
    pandas.DataFrame({"embedding": MATRIX.tolist()}).iloc[[2, 1, 0, 3, 4, 5]].to_parquet("X.parquet")
    with pytest.raises(InputError, match=r"X\.parquet: its index is out of order"):
        load_dataset("X.parquet", "ids.csv")


@pytest.mark.slow
def test_no_changed_byte_of_a_parquet_file_raises_a_raw_error(tmp_path):
    TABLE.assign(embedding=list(MATRIX)).to_parquet(path := tmp_path / "X.parquet")
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            load_dataset(path)
        except InputError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    "index", [3, -1, slice(None, None, 2), slice(-2, None), [1, 1], np.int8([-1]), MATRIX[:, 0] > 9]
)
def test_a_matrix_on_disk_is_indexed_as_numpy_is(on_disk, index):
    save_table(TABLE, "csv")
    np.testing.assert_array_equal(load_dataset("X.npy").matrix[index], MATRIX[index], strict=True)


def test_order_is_free_where_the_table_holds_the_embeddings():
    TABLE.assign(embedding=MATRIX.tolist()).sort_values("template_id", kind="stable").to_csv("X.csv")
    np.testing.assert_array_equal(load_dataset("X.csv").rows(), MATRIX[[1, 4, 2, 5, 0, 3]])


@pytest.mark.slow
@pytest.mark.parametrize("column", ["media_id", "template_id", "subject_id"])
def test_one_long_id_doesnt_widen_all_in_memory(tmp_path, column):
    count = 50_000
    table = {name: list(map(str, range(count))) for name in ("media_id", "template_id", "subject_id")}
    table[column][7] = "x" * 983
    np.save("X.npy", rows := np.ones((count, 1), np.float32))
    pandas.DataFrame(table | {"role": "probe"}).to_csv("X.csv", index=False)
    tracemalloc.start()
    try:
        dataset = load_dataset("X.npy")
        write_vectors(tmp_path / "V.npz", dataset, rows, rows[:, 0], 1)
        again = load_dataset("V.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * 983 * 4 / 2
    assert again.template_ids.tolist() == table["template_id"] and again.subject_ids.tolist() == table["subject_id"]
    assert len(set(dataset.people)) == count
