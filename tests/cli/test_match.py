"""The gallery search, and the `match` command that prints it."""

import csv
import io
import json
import os
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from conan_cli.output.matches import write_csv
from conan_engine.data import Dataset
from conan_engine.matching import match
from conan_engine.synthetic import write_dataset
from helpers.support import command


def stored(vectors):
    rows = np.arange(len(vectors))
    return Dataset(vectors, rows, np.ones_like(rows), rows.astype(str), np.zeros(len(rows), np.int32))


@given(seed=st.integers(0, 1000), k=st.integers(1, 60), tile=st.sampled_from([1, 7, 2048]), rising=st.booleans())
def test_the_search_equals_a_full_stable_sort(seed, k, tile, rising):
    rng = np.random.default_rng(seed)
    probes, gallery = np.sign(rng.normal(size=(20, 16))), np.sign(rng.normal(size=(50, 16)))
    gallery = gallery[np.argsort(gallery @ probes[0])] if rising else gallery
    scores = probes @ gallery.T / 16
    probes[3], gallery[5], scores[3], scores[:, 5] = 0, np.nan, -np.inf, -np.inf
    runs = list(match(stored(probes), stored(5 * gallery), k, tile))
    order = np.argsort(-scores, kind="stable")[:, :k]
    expected = np.take_along_axis(scores, order, 1)
    np.testing.assert_array_equal(np.concatenate([run.scores for run in runs]), expected)
    np.testing.assert_array_equal(np.concatenate([run.gallery for run in runs])[expected > -2], order[expected > -2])


def test_neither_the_gallery_nor_the_scores_are_held():
    gallery = stored(np.random.default_rng(0).standard_normal((100_000, 64), np.float32))
    probes = stored(gallery.matrix[::1000])
    tracemalloc.start()
    (run,) = match(probes, gallery, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.gallery[:, 0].tolist() == list(range(0, 100_000, 1000)) and peak < gallery.matrix.nbytes / 4


@given(st.text("=+-@'\";,\t\n a1", min_size=1))
@example('=HYPERLINK("x")')
@example("a;=1+1")
@example("'=1")
def test_no_cell_is_a_formula_and_every_id_can_be_had_back(name):
    def written(exact_ids):
        file = io.StringIO(newline="")
        has_marked = write_csv(file, [(name, [{"gallery_id": name, "subject_id": name, "score": 1}])], exact_ids)
        return file.getvalue(), has_marked

    def cells(text, separator=","):
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))[1:]

    text, has_marked = written(False)
    for separator in ",;\t":
        assert not any(cell.lstrip(" ").startswith(tuple("=+-@")) for line in cells(text, separator) for cell in line)
    exact = [name, "1", name, name, "1.000000"]
    assert [re.sub(r"(^|[;\t\r\n])'", r"\1", cell) for cell in cells(text)[0]] == exact == cells(written(True)[0])[0]
    assert has_marked == (cells(text)[0] != exact)


@pytest.mark.slow
def test_embeddings_and_their_vectors_match_alike(tmp_path, model_file):
    data, vectors, (model, checkpoint) = tmp_path / "X.npy", tmp_path / "V.npz", model_file(dim=16)
    write_dataset(data, people=10, dim=16, seed=0)
    command("aggregate", data, "--model", model, "-o", vectors)
    shown = command("match", vectors, "-k", 3).stdout
    command("match", data, vectors, "--model", model, "-k", 3, "-o", tmp_path / "out.json")
    found, saved = json.loads((tmp_path / "out.json").read_text()), np.load(vectors)
    assert found["fingerprint"] == str(checkpoint.fingerprint)

    is_probe, ids = saved["role"] == "probe", saved["template_id"]
    scores = saved["vectors"][is_probe] @ saved["vectors"][~is_probe].T
    lines = iter(csv.DictReader(io.StringIO(shown)))
    for probe, row, listed in zip(ids[is_probe], scores, found["probes"], strict=True):
        for rank, (index, one) in enumerate(zip(np.argsort(-row)[:3], listed["matches"], strict=True), 1):
            line, name = next(lines), ids[~is_probe][index]
            assert [line[key] for key in ("probe_id", "rank", "gallery_id")] == [probe, str(rank), name]
            assert (listed["probe_id"], one["gallery_id"], one["subject_id"]) == (probe, name, name[:-2])
            assert [float(line["score"]), one["score"]] == pytest.approx([row[index]] * 2, abs=1e-5)

    other = command("match", data, vectors, "--model", model_file(dim=16, seed=1)[0])
    assert (other.returncode, other.stdout) == (1, "") and "different checkpoints" in other.stderr
    assert "rows, not one vector (see --model, --url)" in command("match", data).stderr


@pytest.mark.slow
def test_vectors_of_other_tools(tmp_path):
    np.savez(tmp_path / "P.npz", vectors=[[2.0, 0], [0, 0]], template_id=["=a", "Zoë"])
    np.savez(tmp_path / "G.npz", vectors=[[-1.0, 0], [3, 4]], template_id=["x", "y"])
    done = command("match", "P.npz", "G.npz", cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout.splitlines()[1:] == ["'=a,1,y,,0.600000", "'=a,2,x,,-1.000000", "Zoë,,,,"]
    assert "--exact-ids" in done.stderr
    assert "one of the inputs" in command("match", "P.npz", "G.npz", "-o", "G.npz", cwd=tmp_path).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"fingerprint": 2**62 + 1}, "different checkpoints"),
        ({}, "different checkpoints"),
        ({"fingerprint": [2**62, 5]}, "aren't from one checkpoint"),
        ({"fingerprint": 2**62, "vectors": np.ones((2, 3))}, "2 wide, but the gallery's 3"),
        ({"fingerprint": 2**62, "role": ["probe"] * 2}, "no gallery template"),
        ({"fingerprint": 2**62, "vectors": [[1, 0], [1, np.inf]]}, "template 'y' holds NaN or infinity"),
    ],
)
def test_galleries_that_dont_fit(tmp_path, arrays, message):
    np.savez(tmp_path / "P.npz", vectors=np.eye(2), template_id=["a", "b"], fingerprint=2**62)
    np.savez(tmp_path / "G.npz", **{"vectors": np.eye(2), "template_id": ["x", "y"], **arrays})
    done = command("match", "P.npz", "G.npz", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and message in done.stderr
