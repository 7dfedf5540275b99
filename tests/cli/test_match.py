"""The `match` command."""

import csv
import io
import json
import os
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from typer.testing import CliRunner

from conan_cli.main import app
from conan_cli.options.aggregator import AggregatorOptions
from conan_cli.output.errors import describe
from conan_cli.output.matches import write_csv
from conan_engine import ConanError, Engine
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.data.ids import unescaped
from conan_engine.matching import calibrate, search
from conan_engine.synthetic import write_dataset
from helpers.support import command


@given(st.text("=+-@'\";,\t\n a1", min_size=1))
@example('=HYPERLINK("x")')
@example("a;=1+1")
@example("'=1")
def test_no_cell_is_a_formula_and_every_id_can_be_had_back(name):
    def written(exact_ids):
        file = io.StringIO(newline="")
        has_marked = write_csv(
            file, [{"probe_id": name, "matches": [{"gallery_id": name, "subject_id": name, "score": 1}]}], exact_ids, []
        )
        return file.getvalue(), has_marked

    def cells(text, separator=","):
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))[1:]

    text, has_marked = written(False)
    for separator in ",;\t":
        assert not any(cell.lstrip(" ").startswith(tuple("=+-@")) for line in cells(text, separator) for cell in line)
    exact = [name, "1", name, name, "1.000000"]
    assert [re.sub(r"(^|[;\t\r\n])'", r"\1", cell) for cell in cells(text)[0]] == exact == cells(written(True)[0])[0]
    assert unescaped(cells(text)[0][0]) == name and unescaped("'t Hart") == "'t Hart"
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


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `match` in this process and in `tmp_path`, and returns its stdout and its stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = CliRunner().invoke(app, ["match", *map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return done.stdout, done.stderr

    return run


def refusal(run, *arguments):
    with pytest.raises(ConanError) as caught:
        run(*arguments)
    return describe(caught.value)


def matched(text):
    """The ids that each probe matched, from the JSON output."""
    return {one["probe_id"]: [found["gallery_id"] for found in one["matches"]] for one in json.loads(text)["probes"]}


def save(name, vectors, **arrays):
    np.savez(name, vectors=vectors, template_id=[f"t{i}" for i in range(len(vectors))], **arrays)


def test_the_model_is_loaded_once(run, model_file, monkeypatch):
    (model, checkpoint), loads, load = model_file(dim=16), [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda *given, **options: loads.append(given) or load(*given, **options))
    write_dataset("X.npy", people=4, dim=16, seed=0)
    save("G", np.eye(16), fingerprint=checkpoint.fingerprint)
    run("X.npy", "G.npz", "--strangers", "X.npy", "--fpir", 0.5, "--model", model)
    assert len(loads) == 1


def test_a_probe_below_the_threshold_is_listed_with_no_match(run):
    save("P", [[0.6999997, 0.7141431], [0, -1]])
    save("G", np.eye(2))
    assert run("P.npz", "G.npz", "--threshold", 0.71)[0].split()[1:] == ["t0,1,t1,,0.714143", "t1,,,,"]
    shown, notes = run("P.npz", "G.npz", "--threshold", 0.7, "--json")
    assert matched(shown) == {"t0": ["t1", "t0"], "t1": []} and not notes  # the second score is shown as 0.7
    assert [json.loads(shown)[key] for key in ("gallery_size", "threshold", "calibration")] == [2, 0.7, None]
    assert matched(run("P.npz", "G.npz", "--threshold", 0.700001, "--json")[0])["t0"] == ["t1"]
    assert matched(run("P.npz", "G.npz", "--threshold", 0, "--json")[0])["t1"] == ["t0"]
    shown, notes = run("P.npz", "G.npz", "--threshold", 60, "--json")
    assert matched(shown) == {"t0": [], "t1": []} and "at most 1" in notes


def test_the_threshold_is_set_from_the_probes_of_people_who_arent_enrolled(run):
    rng = np.random.default_rng(0)
    gallery, strangers = rng.normal(size=(30, 16)), rng.normal(size=(100, 16))
    subjects = [f"stranger-{i // 2}" for i in range(100)]
    save("G", gallery, subject_id=[f"enrolled-{i}" for i in range(30)])
    extra = ["enrolled-0", "enrolled-1", "no-face", "photos"]
    vectors = np.vstack([strangers, gallery[:2], np.zeros(16), gallery[2]])
    save("S", vectors, subject_id=subjects + extra, role=["probe"] * 103 + ["gallery"])

    shown, notes = run("S.npz", "G.npz", "--fpir", 0.1, "--strangers", "S.npz", "--json")
    threshold = calibrate(strangers, gallery, fpir=0.1, subjects=subjects).threshold
    counts = {"gallery_size": 30, "strangers": 100, "people": 50, "enrolled": 2, "misses": 1}
    assert json.loads(shown)["calibration"] == {"threshold": threshold, "fpir": 0.1, **counts}
    assert json.loads(shown)["threshold"] == threshold
    assert sum(map(bool, matched(shown).values())) == 8 + 2
    for words in ("role is gallery: 1", "in the gallery: 2", "no usable face: 1", "gallery of 30 templates"):
        assert words in notes
    printed = re.search(r"the threshold is (\S+),", notes)[1]
    assert matched(run("S.npz", "G.npz", "--threshold", printed, "--json")[0]) == matched(shown)
    assert refusal(run, "S.npz", "G.npz", "--fpir", 0.01, "--strangers", "S.npz").startswith(
        "too few strangers: an FPIR of 0.01 needs at least 100 different people who aren't enrolled, and these are"
    )

    save("unlabelled", np.vstack([strangers[:20], gallery[:5]]))
    notes = run("S.npz", "G.npz", "--fpir", 0.1, "--strangers", "unlabelled.npz")[1]
    assert all(words in notes for words in ("no subject_id", "fewer than 50 strangers", "seem to be in the gallery"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--threshold nan", "finite number"),
        ("--threshold 0.5 --fpir 0.1 --strangers S.npz", "not both"),
        ("--fpir 0.1", "go together"),
        ("--strangers S.npz", "go together"),
        ("--strangers-table S.csv", "goes with --strangers"),
        ("--fpir 1 --strangers S.npz", "between 0 and 1"),
        ("--fpir nan --strangers S.npz", "between 0 and 1"),
        ("--fpir 0.5 --strangers G.npz", "G.npz: it has no probe template"),
        ("--fpir 0.5 --strangers other.npz", "the strangers have the fingerprint 2, and the gallery 1"),
        ("--fpir 0.5 --strangers S.npz -o S.npz", "one of the inputs"),
        ("--tracks", "its vectors have the gallery role"),
        ("--tracks --gallery-pooling media", "doesn't apply"),
    ],
)
def test_options_and_files_that_dont_go_together(run, line, message):
    for name, fingerprint, role in (("P", 1, "probe"), ("G", 1, "gallery"), ("S", 1, "probe"), ("other", 2, "probe")):
        save(name, np.eye(3), fingerprint=fingerprint, role=[role] * 3)
    assert message in refusal(run, "P.npz", "G.npz", *line.split())


@pytest.mark.slow
def test_tracks_are_aggregated_as_probes_and_never_match_themselves(run, model_file):
    model, _ = model_file(dim=16)
    write_dataset("X.npy", people=6, dim=16, seed=0)
    write_dataset("S.npy", people=10, dim=16, seed=1)
    tracks, strangers = (data.select(data.with_role("probe")) for data in map(load_dataset, ("X.npy", "S.npy")))
    vectors, others = (aggregate_dataset(Engine.load(model), data)[0] for data in (tracks, strangers))
    ids = tracks.template_ids

    shown, notes = run("X.npy", "--tracks", "--model", model, "-k", 99, "--json")
    assert list(matched(shown).values()) == ids[search(vectors, k=11).indices].tolist()
    assert "role is gallery: 6" in notes
    assert run("X.npy", "./X.npy", "--tracks", "--model", model, "-k", 99, "--json")[0] == shown

    np.savez(
        "G.npz", rows=tracks.rows(), template_id=ids[tracks.template_of_row], role=["gallery"] * tracks.offsets[-1]
    )
    shown, _ = run("S.npy", "G.npz", "--tracks", "--model", model, "-k", 3, "--json")
    assert list(matched(shown).values()) == ids[search(others, vectors, k=3).indices].tolist()

    shown, _ = run("X.npy", "--tracks", "--model", model, "--fpir", 0.2, "--strangers", "S.npy", "--json")
    expected = calibrate(others, vectors, fpir=0.2, subjects=strangers.subject_ids)
    assert json.loads(shown)["threshold"] == pytest.approx(expected.threshold, abs=1e-5)


@pytest.mark.slow
def test_a_model_is_checked_against_vectors_that_need_no_aggregating(run, model_file):
    model, checkpoint = model_file(dim=16)
    save("V", np.eye(16)[:2], role=["probe", "gallery"], fingerprint=checkpoint.fingerprint)
    assert run("V.npz", "--model", model) == run("V.npz")
    message = refusal(run, "V.npz", "--model", model_file(dim=16, seed=1)[0])
    assert f"V.npz has the fingerprint {checkpoint.fingerprint}" in message and "--fingerprint" not in message


def test_a_server_with_another_checkpoint_suggests_its_version(run, fleet):
    server = "--url", fleet.url("grpc"), "--name", "d128"
    write_dataset("X.npy", people=2, dim=128, seed=0)
    for fingerprint in (5, fleet.checkpoints["d128"].fingerprint):
        save(f"G{fingerprint}", np.eye(128)[:2], fingerprint=fingerprint)
    assert len(matched(run("X.npy", f"G{fingerprint}.npz", *server, "--json")[0])) == 4
    for probes in ("X.npy", "G5.npz"):
        assert refusal(run, probes, "G5.npz", *server).endswith("(see --fingerprint 5)")
    assert "--fingerprint" not in refusal(run, "G5.npz", f"G{fingerprint}.npz", *server)


def test_a_server_that_changes_its_model_between_two_files(run, monkeypatch):
    fingerprints = iter([5, 6])
    monkeypatch.setattr(AggregatorOptions, "aggregate", lambda *_, **__: (None, None, next(fingerprints)))
    write_dataset("X.npy", people=2, dim=8, seed=0)
    assert refusal(run, "X.npy", "--url", "127.0.0.1:1").endswith("(see --fingerprint 5)")
