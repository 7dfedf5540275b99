"""The extractor's hash goes from a table into checkpoints, exports and vectors, and another one is refused."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from conan_cli.main import app
from conan_engine import CheckpointError, Client, Engine, InputError
from conan_engine.backends.labels import Label, PlanLabel
from conan_engine.baselines.comparison import run
from conan_engine.config import Config
from conan_engine.data import Reading, aggregate_dataset, load_dataset
from conan_engine.data.extractor import require_extractor
from conan_engine.errors import Setting
from conan_engine.row_sketch import RowSketch
from conan_engine.synthetic import write_dataset
from conan_engine.training import Settings, train
from conan_export.onnx import export_onnx
from conan_export.serving import serve
from helpers.learning import QUICK, generated
from helpers.servers import skip_draining

OURS, OTHER = "sha256-0123456789abcdef", "sha256-fedcba9876543210"
MIXED = "rows of two extractors can't be compared"
FORMS = ["csv", "tsv", "parquet", "inside.json", "inside.jsonl", "apart.jsonl", "npz", "apart.npz", "pt", "folder"]


def saved(folder, form, hashes):
    """Writes one template for each hash, and returns the file. `apart` keeps the hashes with the embeddings."""
    rows = np.ones((len(hashes), 4), np.float32)
    table = pd.DataFrame({"template_id": [f"t{i}" for i in range(len(rows))], "Extractor Hash": hashes})
    path = folder / f"X.{form.rpartition('.')[2]}"
    if form.startswith("apart"):
        table.pop("template_id").to_csv(folder / "X.csv", index=False)
    if "json" in form:
        table.assign(embedding=rows.tolist()).to_json(path, orient="records", lines=form.endswith("l"))
    elif "npz" in form:
        np.savez(path, rows=rows, **{name: np.array(column.tolist(), str) for name, column in table.items()})
    elif form == "pt":
        torch.save({"rows": torch.from_numpy(rows), **table.to_dict("list")}, path)
    elif form == "folder":
        table.to_csv(folder / "X.csv", index=False)
        (path := folder / "X").mkdir(exist_ok=True)
        for name, row in zip(table.template_id, rows, strict=True):
            np.save(path / name, row)
    else:
        table.to_parquet(path) if form == "parquet" else table.to_csv(path, sep=",\t"[form == "tsv"], index=False)
        np.save(path := folder / "X.npy", rows)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table_has_the_hash(tmp_path, form):
    dataset = load_dataset(saved(tmp_path, form, [OURS.upper(), OURS, OURS]), need_roles=False)
    assert (dataset.extractor_hash, dataset.has_unhashed_rows) == (OURS, False)
    with pytest.raises(InputError, match=rf"{MIXED}: extractor_hash is '{OTHER}' on \w+ \d, but '{OURS}' on \w+ \d;"):
        load_dataset(saved(tmp_path, form, [OURS, "", OTHER]), need_roles=False)


@given(cells=st.lists(st.sampled_from([OURS, OURS.upper(), f" {OURS} ", OTHER, "", "NA"]), min_size=1, max_size=5))
def test_a_table_has_its_one_hash_or_is_refused_by_line(tmp_path, cells):
    path, plain = saved(tmp_path, "csv", cells), [cell.strip().lower() for cell in cells]
    first, *others = list(dict.fromkeys(cell for cell in plain if cell in (OURS, OTHER))) or [None]
    if others:
        with pytest.raises(InputError, match=f"line {plain.index(others[0]) + 2}, .* line {plain.index(first) + 2};"):
            load_dataset(path, need_roles=False)
    else:
        dataset = load_dataset(path, need_roles=False)
        assert (dataset.extractor_hash, dataset.has_unhashed_rows) == (first, set(plain) != {first})


def test_a_list_with_another_hash_is_refused(tmp_path):
    (tmp_path / "list.csv").write_text(f"template_id,extractor_hash\nt0,{OTHER}\n")
    with pytest.raises(InputError, match=rf"list.csv: {MIXED}.* on line 2 of .*X.csv"):
        load_dataset(saved(tmp_path, "csv", [OURS]), reading=Reading(probe_lists=[tmp_path / "list.csv"]))


@pytest.mark.parametrize("text", ["x" * 101, "a\x1b[2Jb", "é"])
def test_odd_text_is_no_hash(tmp_path, text):
    with pytest.raises(InputError, match="line 2: extractor_hash must be"):
        load_dataset(saved(tmp_path, "csv", [text]), need_roles=False)
    with pytest.raises(CheckpointError, match="extractor_hash must be"):
        Config(extractor_hash=text)


def test_a_config_has_one_spelling_of_it():
    assert "extractor_hash" not in Config().to_json()
    assert Config.from_json(Config(extractor_hash=OURS.upper()).to_json()).extractor_hash == OURS


@pytest.mark.parametrize(("dim", "has_sketch"), [(512, True), (1024, True), (4096, False)])
def test_a_plan_holds_the_longest_hash(tmp_path, dim, has_sketch):
    sketch = RowSketch(np.ones(dim) / dim, np.ones((max(2048 // dim - 1, 1), dim))).encode()
    config = Config(dim, row_norm=(0.123, 12.3), row_sketch=sketch, extractor_hash='"' * 100)
    name = PlanLabel(Label(config, 2**62, "fp32", True), 64, 256, "TensorRT 11.4.0.106", "NVIDIA H100").to_name()
    found = Label.read(tmp_path, json.loads(name)).config
    assert found == (config if has_sketch else replace(config, row_sketch=None))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    plain = generated(tmp_path_factory.mktemp("hash"), "X", people=30, dim=32, seed=0)
    ours, other = (replace(plain, extractor_hash=one) for one in (OURS, OTHER))
    return train(ours, **QUICK), plain, ours, other


@pytest.mark.slow
def test_equal_hashes_overrule_the_sketch_if_every_row_has_one(trained):
    checkpoint, _, ours, _ = trained
    unlike = replace(ours, matrix=np.roll(ours.matrix, 1, axis=1))
    require_extractor(unlike, checkpoint.config)
    for dataset in (replace(unlike, extractor_hash=None), replace(unlike, has_unhashed_rows=True)):
        with pytest.raises(InputError, match="plainly from another extractor"):
            require_extractor(dataset, checkpoint.config)


@pytest.mark.slow
def test_training_stores_the_hash_and_refuses_another(trained, tmp_path):
    checkpoint, plain, ours, other = trained
    assert checkpoint.config.extractor_hash == train(ours, unlabelled=True, **QUICK).config.extractor_hash == OURS
    unhashed = train(plain, state=tmp_path / "state", **QUICK)
    for refused in (
        lambda: train(ours, other, **QUICK),
        lambda: train(ours, other, unlabelled=True, **QUICK),
        lambda: train(other, start=checkpoint),
        lambda: train(plain, other, start=checkpoint),
        lambda: next(run([], ours, other, Settings(**QUICK))),
    ):
        with pytest.raises(InputError, match=MIXED):
            refused()
    with pytest.raises(InputError, match="a run that differs in extractor_hash"):
        train(ours, state=tmp_path / "state", **QUICK)
    for data, start, check, expected in [
        (ours, unhashed, True, OURS),
        (plain, checkpoint, True, OURS),
        (other, checkpoint, False, OTHER),
        (plain, checkpoint, False, None),
    ]:
        assert train(data, start=start, epochs=1, check_extractor=check).config.extractor_hash == expected


@pytest.mark.server
@pytest.mark.slow
def test_the_hash_reaches_every_kind_of_model(trained, tmp_path, monkeypatch):
    checkpoint, plain, ours, other = trained
    skip_draining(monkeypatch)
    checkpoint.save(model := tmp_path / "model.safetensors")
    engines = Engine.load(model), Engine.load(export_onnx(checkpoint, tmp_path / "m.onnx").path)
    with serve(model) as server, Client(server.grpc_url) as client:
        for aggregator in (*engines, client):
            assert aggregate_dataset(aggregator, ours)[0].any() and aggregate_dataset(aggregator, plain)[0].any()
            with pytest.raises(InputError, match=f"'{OTHER}' for the rows and '{OURS}' for the model's") as refusal:
                aggregate_dataset(aggregator, other)
            assert refusal.value.settings == (Setting("check_extractor", False),)
            assert aggregate_dataset(aggregator, other, check_extractor=False)[0].any()


@pytest.mark.slow
def test_match_refuses_files_of_two_extractors_whatever_the_model(tmp_path, model_file, monkeypatch):
    def cli(line):
        return CliRunner().invoke(app, line.replace("MODEL", f"--model {model_file(dim=16)[0]}").split())

    monkeypatch.chdir(tmp_path)
    for seed, (name, digest) in enumerate({"a": OURS, "b": OTHER}.items()):
        write_dataset(f"{name}.npy", people=10, dim=16, seed=seed)
        pd.read_csv(f"{name}.csv").assign(extractor_hash=digest).to_csv(f"{name}.csv", index=False)
        assert not cli(f"aggregate {name}.npy MODEL -o {name}.npz").exit_code
        for suffix in ("npy", "npz"):
            assert f"extractor_hash: {digest}\n" in cli(f"info {name}.{suffix}").stdout
    assert not cli("match a.npy a.npz MODEL --threshold 0").exit_code
    for files in ("a.npy b.npy MODEL", "a.npy b.npz MODEL", "a.npz b.npz", "a.npz --strangers b.npz --fpir 0.5"):
        assert f"'{OURS}' for a.np" in str(cli(f"match {files}").exception)
        assert not cli(f"match {files} --no-check-extractor" + " --threshold 0" * ("fpir" not in files)).exit_code
