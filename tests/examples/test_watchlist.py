"""The watchlist example, on Qdrant's local mode."""

import re
import runpy
import shlex
import sys
from contextlib import closing, suppress
from itertools import count

import numpy as np
import pytest
from typer.testing import CliRunner

from conan_engine import Engine, InputError
from conan_engine.checkpoint import Checkpoint
from helpers.support import ROOT, command, faces

pytest.importorskip("qdrant_client")

from qdrant_client import QdrantClient, models

import run_watchlist
import watchlist
from watchlist import Track, Watchlist, WatchlistError, remove, windows

pytestmark = pytest.mark.slow

DIM = 64
WRITES = ("create_collection", "delete_collection", "upsert", "update_collection", "update_collection_aliases")


@pytest.fixture(scope="module")
def engines(model_file, tmp_path_factory):
    """Two models with random weights, but a probe layer that changes nothing, so that they can tell people apart."""
    found = []
    for seed in (0, 1):
        _, checkpoint = model_file(dim=DIM, hidden=[8], temperature=10.0, seed=seed)
        plain = {"probe.weight": np.eye(DIM, dtype=np.float32), "probe.bias": np.zeros(DIM, np.float32)}
        path = tmp_path_factory.mktemp("model") / "model.safetensors"
        Checkpoint(checkpoint.config, {**checkpoint.tensors, **plain}).save(path)
        found.append(Engine.load(path, "cpu"))
    return found


@pytest.fixture(scope="module")
def world():
    """Five people's photos and tracks, and a hundred strangers."""
    rng = np.random.default_rng(0)
    rows = {f"subject-{i}": faces(rng, 48, DIM) for i in range(5)}
    strangers = [Track(f"stranger-{i}", faces(rng, 20, DIM)) for i in range(100)]
    return {name: one[:8] for name, one in rows.items()}, {name: one[8:] for name, one in rows.items()}, strangers


def names(store, engine, tracks):
    return {name: list(Watchlist(store, engine).identify(rows))[-1] for name, rows in tracks.items()}


def test_windows_slide_and_include_the_last_frames():
    spans = [(window[0, 0], window[-1, 0]) for window in windows(iter(np.arange(43)[:, None]))]
    assert spans == [(0, 7), (0, 15), (0, 23), (0, 31), (8, 39), (11, 42)]


def test_enrolling_identifying_and_removing(engines, world):
    (old, new), (people, tracks, strangers), store = engines, world, QdrantClient(":memory:")
    with pytest.raises(InputError, match="too few strangers"):
        Watchlist(store, old).enrol(people, strangers[:50])
    with pytest.raises(WatchlistError, match="nobody to enrol"):
        Watchlist(store, old).enrol({}, strangers)
    with pytest.raises(WatchlistError, match="nobody"):
        names(store, old, tracks)

    first = Watchlist(store, old).enrol({"subject-0": people["subject-0"]}, strangers)
    assert names(store, old, tracks) == dict.fromkeys(tracks) | {"subject-0": "subject-0"}
    assert Watchlist(store, old).enrol(people, strangers) > first
    assert not any(name for track in strangers for name in Watchlist(store, old).identify(track.rows))
    switch = np.vstack([tracks["subject-1"], tracks["subject-2"]])
    assert list(Watchlist(store, old).identify(switch))[3::6] == ["subject-1", "subject-2"]

    for call in (lambda: names(store, new, tracks), lambda: Watchlist(store, new).enrol(people, strangers)):
        with pytest.raises(WatchlistError, match="upgrade first"):
            call()
    assert remove(store, "subject-1") and not remove(store, "subject-1")
    assert names(store, old, tracks) == {name: name for name in tracks} | {"subject-1": None}

    for name in people:
        remove(store, name)
    Watchlist(store, new).upgrade(strangers)
    assert names(store, new, tracks) == dict.fromkeys(tracks)


def test_an_upgrade_that_is_interrupted_at_any_write_loses_nothing(engines, world, monkeypatch):
    (old, new), (people, tracks, strangers) = engines, world
    monkeypatch.setattr(watchlist, "BATCH", 2)
    expected = {name: name for name in tracks} | {"subject-4": None}
    threshold = Watchlist(QdrantClient(":memory:"), new).enrol(dict(list(people.items())[:4]), strangers)

    class Interrupted:
        def __init__(self, store, writes):
            self.store, self.writes = store, writes

        def __getattr__(self, name):
            self.writes -= name in WRITES
            if self.writes < 0:
                raise ConnectionError
            return getattr(self.store, name)

    for writes in count():
        store = QdrantClient(":memory:")
        store.create_collection("watchlist-notes", models.VectorParams(size=1, distance=models.Distance.DOT))
        Watchlist(store, old).enrol(people, strangers)
        with suppress(ConnectionError):
            Watchlist(interrupted := Interrupted(store, writes), new).upgrade(strangers)

        remove(store, "subject-4")
        left = [point for one in store.get_collections().collections for point in store.scroll(one.name)[0]]
        assert "subject-4" not in {point.payload["subject"] for point in left}
        (alias,) = store.get_aliases().aliases
        in_use = old if alias.collection_name == f"watchlist-{old.fingerprint}" else new
        assert names(store, in_use, tracks) == expected

        assert Watchlist(store, new).upgrade(strangers) == pytest.approx(threshold, abs=1e-5)
        assert names(store, new, tracks) == expected
        kept = {one.name for one in store.get_collections().collections}
        assert kept == {"watchlist-notes", f"watchlist-{new.fingerprint}"}
        with pytest.raises(WatchlistError):
            names(store, old, tracks)
        if interrupted.writes >= 0:
            break
    assert writes == 8


@pytest.mark.parametrize(
    ("other", "message"), [({"extractor_hash": "b"}, "two extractors"), ({"dim": 32}, "dimension")]
)
def test_an_upgrade_to_another_extractor_is_refused(model_file, world, other, message):
    def engine(**settings):
        return Engine.load(model_file(**{"dim": DIM, "hidden": [8], **settings})[0], "cpu")

    (people, _, strangers), store = world, QdrantClient(":memory:")
    Watchlist(store, engine(extractor_hash="a")).enrol(people, strangers)
    Watchlist(store, unhashed := engine()).upgrade(strangers)
    with pytest.raises((InputError, WatchlistError), match=message):
        Watchlist(store, engine(**other)).upgrade(strangers)
    assert [one.name for one in store.get_collections().collections] == [f"watchlist-{unhashed.fingerprint}"]
    Watchlist(store, engine(extractor_hash="a", seed=1)).upgrade(strangers)

    for name in people:
        remove(store, name)
    Watchlist(store, unhashed).upgrade(strangers)  # with nobody left, no extractor is remembered
    Watchlist(store, unhashed).enrol(people, strangers)
    Watchlist(store, engine(extractor_hash="b")).upgrade(strangers)


def test_only_enrolling_makes_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(run_watchlist.app, ["identify", "--help"]).exit_code == 0
    assert "no folder 'store'" in str(CliRunner().invoke(run_watchlist.app, ["remove", "somebody"]).exception)
    assert not list(tmp_path.iterdir())


def test_data_files_are_read_as_the_commands_read_them(engines, tmp_path):
    rows, engine = faces(np.random.default_rng(0), 4, DIM), engines[0]
    rows[[1, 3]] = np.nan
    np.savez(path := tmp_path / "X.npz", rows=rows, template_id=list("aabc"), role=[1, 1, 0, 0])
    np.testing.assert_array_equal(run_watchlist.read(path, "gallery", engine)["a"].rows, rows[:1])
    assert [len(track.rows) for track in run_watchlist.read_strangers(path, engine)] == [1]

    np.save(path := tmp_path / "X.npy", rows)
    (tmp_path / "X.csv").write_text("template_id\n" + "a\n" * 4)
    assert list(run_watchlist.read(path, "gallery", engine)) == ["a"]
    for table, fault in (("a,probe\n" * 4, "no gallery templates"), ("a,gallery\n" * 3, "3 lines of data")):
        (tmp_path / "X.csv").write_text("template_id,role\n" + table)
        with pytest.raises((InputError, WatchlistError), match=fault):
            run_watchlist.read(path, "gallery", engine)


def test_the_readme(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    readme, answers = (ROOT / "examples/README.md").read_text(), []
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    for program, line in re.findall(r"^(conan-engine|python) (.*)", readme, re.MULTILINE):
        words = shlex.split(line, comments=True)
        if program == "conan-engine":
            assert not command(*words).returncode
            continue
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(ROOT / "examples" / words[0]), run_name="__main__")
        answers.append(set(capsys.readouterr().out.splitlines()))
    assert answers[1] == {"s1-0"} and answers[-1] == {"unknown"}
    with closing(QdrantClient(path="store")) as store:
        assert store.count(f"watchlist-{Engine.load('new.safetensors').fingerprint}").count == 19
    assert Engine.load("old.safetensors").fingerprint != Engine.load("new.safetensors").fingerprint

    np.save("strangers.npy", np.load("strangers.npy")[:, ::-1])
    line = "run_watchlist.py upgrade --model new.safetensors --strangers strangers.npy"
    monkeypatch.setattr(sys, "argv", line.split())
    with pytest.raises(SystemExit, match=r"^error: .* another extractor .* train on this one's rows$"):
        runpy.run_path(str(ROOT / "examples/run_watchlist.py"), run_name="__main__")
