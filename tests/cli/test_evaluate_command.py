"""`conan-engine evaluate`, and its HTML report."""

import base64
import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from conan_cli.main import app
from conan_cli.options.aggregator import AggregatorOptions
from conan_engine import Cause, Engine, TemplateError
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.evaluation import AllPairs, MixedTracks, mean_pooling
from conan_engine.synthetic import write_dataset
from conan_export.serving import serve
from helpers.support import command

pytestmark = pytest.mark.slow


@pytest.fixture
def data_file(tmp_path):
    write_dataset(tmp_path / "X.npy", people=20, dim=16, seed=0)
    return tmp_path / "X.npy"


def evaluated(*arguments):
    done = command("evaluate", *arguments, "--json", "--bootstrap", 50)
    assert done.stderr == ""
    return json.loads(done.stdout)


def as_json(metrics):
    return json.loads(json.dumps(metrics.to_json()))


def test_both_methods_with_no_library_that_the_files_dont_need(data_file, model_file):
    path, checkpoint = model_file(dim=16)
    dataset = load_dataset(data_file)
    made = {"conan": aggregate_dataset(Engine.load(path, "cpu"), dataset)[0], "mean_pooling": mean_pooling(dataset)}
    expected = {name: AllPairs(dataset).score(vectors, draws=1000) for name, vectors in made.items()}

    absent = dict.fromkeys(["torch", "pyarrow", "h5py", "matplotlib"])
    script = f"import sys; sys.modules.update({absent}); from conan_cli.main import main; main()"
    line = [sys.executable, "-c", script, "evaluate", path, data_file, "--backend", "cpu", "--json"]
    found = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    assert (found["fingerprint"], found["mated_pairs"], found["non_mated_pairs"]) == (
        str(checkpoint.fingerprint),
        40,
        760,
    )
    assert found["methods"] == {name: as_json(metrics) for name, metrics in expected.items()}
    mixed = MixedTracks(dataset).score(lambda part: aggregate_dataset(Engine.load(path, "cpu"), part)[0], draws=1000)
    assert found["mixed_tracks"]["methods"]["conan"] == as_json(mixed)
    refused = subprocess.run([*line, "--report", data_file.with_suffix(".html")], capture_output=True, text=True)
    assert "its 'report' extra" in refused.stderr

    lines = command("evaluate", data_file, "--no-mixed-tracks").stdout.splitlines()
    assert lines[3].split() == [
        "threshold",
        *(expected["mean_pooling"].tar[far].threshold_text() for far in (0.1, 0.01)),
    ]
    assert "gallery of 20" in lines[5] and "mixed" not in " ".join(lines).lower()
    shown = lines[1].split()
    assert shown[3:] == [f"{100 * expected['mean_pooling'].tar[1e-2].value:.1f}*", "-", "-", "-", "-"]


@pytest.mark.server
def test_a_server_scores_as_its_checkpoint_with_misses_too(data_file, model_file):
    path, _ = model_file(dim=16)
    dataset, matrix = load_dataset(data_file), np.load(data_file, mmap_mode="r+")
    matrix[dataset.select(np.array([1])).row_indices] = np.nan
    matrix[dataset.select(np.array([4])).row_indices] = 0
    expected = evaluated(path, data_file, "--backend", "cpu")
    assert expected["mated_pairs"] == 40
    for method in expected["methods"].values():
        assert (method["misses"], method["rank-20"]["value"]) == (2, 38 / 40)
    with serve(path, backend="cpu") as server:
        assert evaluated("--url", server.grpc_url, data_file) == expected


def test_vectors_of_other_tools_are_joined_by_id(data_file, tmp_path):
    dataset = load_dataset(data_file)
    vectors, ids = 30 * np.tile(mean_pooling(dataset), 2), dataset.template_ids
    whole, partial, alone = (tmp_path / f"{name}.npz" for name in ("whole", "partial", "alone"))
    np.savez(whole, vectors=vectors[::-1], template_id=ids[::-1])
    np.savez(partial, vectors=vectors[:-1], template_id=ids[:-1])
    np.savez(alone, vectors=vectors, template_id=ids, subject_id=dataset.subject_ids, role=dataset.roles)
    everything = evaluated(data_file, "--vectors", whole, "--vectors", partial)
    found, mixed = everything["methods"], everything["mixed_tracks"]
    assert list(mixed["methods"]) == ["mean_pooling"] and "Finished vectors can't be mixed" in mixed["notes"][-1]
    assert found[str(whole)] == found["mean_pooling"] == evaluated(alone)["methods"][str(alone)]
    assert (found[str(partial)]["misses"], found[str(partial)]["rank-20"]["value"]) == (1, 39 / 40)


def test_match_gives_the_stated_rates_at_the_stated_thresholds(tmp_path):
    rng = np.random.default_rng(0)
    subjects, is_probe = np.append(np.arange(120) % 40, np.arange(20)), np.arange(140) < 120
    vectors = np.sign(rng.normal(size=(40, 48))[subjects] + 1.2 * rng.normal(size=(140, 48)))  # many scores tie
    labels = {"template_id": np.arange(140).astype(str), "subject_id": subjects.astype(str), "role": 1 - is_probe}
    np.savez(path := tmp_path / "V.npz", vectors=vectors, **labels)
    figures = evaluated(path)["methods"][str(path)]

    def matches(label):
        found = command("match", path, "-k", 20, "--json", "--threshold", figures[label]["threshold"]).stdout
        return [[int(one["subject_id"]) for one in probe["matches"]] for probe in json.loads(found)["probes"]]

    pairs = [found == own for each, own in zip(matches("TAR@1e-2"), subjects, strict=False) for found in each]
    assert sum(pairs) / 60 == figures["TAR@1e-2"]["value"] > 0 and 0 < pairs.count(False) <= 0.01 * 2340
    searches = list(zip(matches("FNIR@1e-1"), subjects, strict=False))
    assert np.mean([found[:1] != [own] for found, own in searches if own < 20]) == pytest.approx(
        figures["FNIR@1e-1"]["value"], abs=1e-9
    )
    assert 0 < np.mean([bool(found) for found, own in searches if own >= 20]) <= 0.1


@pytest.fixture
def gullible(tmp_path):
    """Arguments for data whose gallery rows are so long that one of them outweighs a track, in any model's sum."""
    rng = np.random.default_rng(0)
    templates = np.repeat(np.arange(200), np.tile([3, 8], 100))
    rows = rng.normal(size=(100, 16))[templates // 2] + 0.1 * rng.normal(size=(len(templates), 16))
    labels = {
        "template_id": templates.astype(str),
        "subject_id": (templates // 2).astype(str),
        "role": 1 - templates % 2,
    }
    np.savez(tmp_path / "X.npz", embeddings=rows * np.where(templates % 2, 1, 100)[:, None], **labels)
    assert command("init", "--dim", 16, "-o", tmp_path / "model.safetensors").returncode == 0
    return tmp_path / "model.safetensors", tmp_path / "X.npz", "--backend", "cpu"


def test_a_model_that_lets_bystanders_in_is_warned_of(gullible, tmp_path):
    mixed = evaluated(*gullible)["mixed_tracks"]
    assert mixed["methods"]["conan"]["admitted"]["value"] > 0.9 and "train it again" in mixed["warning"]
    shown = command("evaluate", *gullible, "--bootstrap", 0, "--report", tmp_path / "page.html").stdout
    assert shown.endswith(f"Warning: {mixed['warning']}\n") and mixed["warning"] in Page(tmp_path / "page.html").text


def test_a_mixed_track_that_is_refused_doesnt_fail_the_evaluation(data_file, model_file, monkeypatch):
    aggregate = AggregatorOptions.aggregate

    def limited(aggregator, dataset, **options):
        if dataset.lengths.max() > load_dataset(data_file).lengths.max():
            raise TemplateError(str(dataset.template_ids[dataset.lengths.argmax()]), Cause.TOO_LONG)
        return aggregate(aggregator, dataset, **options)

    monkeypatch.setattr(AggregatorOptions, "aggregate", limited)
    line = "evaluate", str(model_file(dim=16)[0]), str(data_file), "--bootstrap", "0", "--json"
    found = json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)
    assert "conan" in found["methods"] and list(found["mixed_tracks"]["methods"]) == ["mean_pooling"]
    assert "CoNAN has no figures on mixed tracks: template" in found["mixed_tracks"]["notes"][-1]


def test_mistakes_get_one_line(data_file, model_file, tmp_path):
    np.savez(tmp_path / "V.npz", vectors=np.ones((1, 4)), template_id=["stranger"])
    for arguments, message in (
        ([model_file(dim=16)[0]], "to score a model, give MODEL and DATA"),
        ([model_file(dim=16)[0], data_file, "--url", "127.0.0.1:1"], "either a model file or --url"),
        ([data_file, "--vectors", data_file], "rows, not one vector"),
        ([data_file, "--vectors", tmp_path / "V.npz"], "template 'stranger' isn't in the data"),
        ([data_file, "--report", data_file.with_suffix(".csv")], "it is one of the inputs"),
        ([data_file, "--column", "person"], "--column takes two names"),
        ([data_file, "--column", "person=x"], "no column 'person' is ever read"),
        ([data_file, "--gallery-pooling", "media"], "needs a model"),
    ):
        done = command("evaluate", *arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and message in done.stderr


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_users_text_as_text(data_file, model_file, tmp_path):
    markup = "\"'><script>alert(1)<script>{{7*7}}&amp;"
    lines = list(csv.reader(data_file.with_suffix(".csv").read_text().splitlines()))[1:]
    table = [(markup + t, markup + s, role, f"{markup}{row % 3}.png") for row, (t, s, role, _) in enumerate(lines)]
    with data_file.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([("template_id", "subject_id", "role", "path"), *table])
    Image.new("RGB", (400, 200), "red").save(tmp_path / f"{markup}0.png")
    (tmp_path / f"{markup}1.png").write_text("private, and no image")
    dataset, model = load_dataset(data_file), model_file(dim=16)[0]
    np.savez(other := tmp_path / f"{markup}.npz", vectors=mean_pooling(dataset), template_id=dataset.template_ids)

    found = evaluated(model, data_file, "--backend", "cpu", "--vectors", other, "--report", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert f"gallery\n{markup}s0-" in page.text and str(other) in page.text and "private" not in page.text
    assert f"{100 * found['methods']['conan']['TAR@1e-1']['value']:.1f}" in page.text
    assert f"threshold {found['methods']['conan']['TAR@1e-1']['threshold']}" in page.text
    assert all(title in page.text for title in ("gallery of 20", "Mixed tracks", "By track length"))
    assert page.text.partition("Worst false accepts")[2].partition("Rows by weight")[0].count(f"probe\n{markup}") == 10
    assert "Images that couldn't be read" in page.text
    charts = "ROC curves", "CMC curves", "Open-set curves", "Results by track length"
    images = [attrs for tag, attrs in page.tags if tag == "img"]
    assert all(image["src"].startswith("data:image/") for image in images)
    assert {image["alt"] for image in images} == {*charts, f"{markup}0.png"}
    assert Image.open(io.BytesIO(base64.b64decode(images[-1]["src"].partition(",")[2]))).size == (112, 56)

    weights = aggregate_dataset(Engine.load(model, "cpu"), dataset)[1]
    for example in page.text.split("mean pooling gives each")[1:]:
        rows = [int(part.split()[0]) for part in example.split("%row ")[1:]]
        own = dataset.select(dataset.template_of_row[dataset.row_indices == rows[0]]).row_indices
        assert (np.diff(weights[rows]) >= 0).all() and weights[rows[-1]] == weights[own].max()
