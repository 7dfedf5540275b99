"""Rows of another extractor are refused, and those of another camera or collection are not."""

from dataclasses import replace

import numpy as np
import pytest

from conan_engine import CheckpointError, Client, Engine, InputError
from conan_engine.backends.labels import Label, PlanLabel
from conan_engine.config import Config
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.data.extractor import require_extractor
from conan_engine.errors import Setting
from conan_engine.row_sketch import RowSketch
from conan_engine.synthetic import write_dataset
from conan_engine.training import train
from conan_engine.training.data import TrainingData
from conan_export.onnx import export_onnx
from conan_export.serving import serve
from helpers.servers import skip_draining
from helpers.support import LFW_FAR, command

QUICK = {"hidden": [8], "epochs": 1, "device": "cpu"}
FOREIGN = "plainly from another extractor"


def generated(folder, seed, people=60, dim=64):
    write_dataset(folder / f"{seed}.npy", people=people, dim=dim, seed=seed)
    return load_dataset(folder / f"{seed}.npy")


def rotation(dim, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(dim, dim)))[0].astype(np.float32)


def mapped(dataset, matrix):
    return replace(dataset, matrix=np.asarray(dataset.matrix, np.float32) @ matrix)


def is_refused(dataset, sketch):
    try:
        require_extractor(dataset, Config(dataset.dim, row_sketch=sketch))
    except InputError:
        return True
    return False


def assert_tells_apart(training, test, is_face):
    sketch, rng = TrainingData(training, None, 0).row_sketch, np.random.default_rng(0)
    assert all(is_refused(mapped(test, rotation(test.dim, seed)), sketch) for seed in range(5))
    is_gallery = np.zeros(len(test.matrix), np.bool_)
    is_gallery[test.row_indices] = test.roles[test.template_of_row] == 1
    mixed = np.where(is_gallery[:, None], test.matrix, mapped(test, rotation(test.dim)).matrix)
    assert is_refused(replace(test, matrix=mixed), sketch)

    rows = np.asarray(test.matrix, np.float32)
    gallery, probes = (test.select(test.with_role(role)) for role in ("gallery", "probe"))
    good_photos = replace(gallery, matrix=rows * is_face[:, None]).with_faces()
    cast, noise = (rng.normal(0, 0.5 * rows.std(), shape) for shape in (test.dim, rows.shape))
    own = [
        test,
        gallery,
        probes,
        good_photos,
        replace(test, matrix=rows + cast + noise),
        replace(test, matrix=9 * rows),
    ]
    own += [test.select(np.flatnonzero(test.people == person)) for person in range(40)]
    own += [good_photos.select(np.array([index])) for index in range(40)]
    assert [is_refused(dataset, sketch) for dataset in own] == [False] * len(own)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "rank"), [(32, 32), (128, 128), (512, 512), (128, 48)])
def test_generated_extractors(tmp_path, dim, rank):
    training, test = (mapped(generated(tmp_path, seed, dim=rank), rotation(dim, 9)[:rank]) for seed in (0, 1))
    assert_tells_apart(training, test, np.loadtxt(tmp_path / "1.csv", delimiter=",", skiprows=1, usecols=3))


@pytest.mark.slow
@pytest.mark.skipif(not LFW_FAR.is_dir(), reason="needs lfw-far")
@pytest.mark.parametrize("whitened", [False, True])
def test_a_real_extractor(whitened):
    training, test = (load_dataset(LFW_FAR / f"{name}.npy") for name in ("train", "test"))
    if whitened:  # one with no unused directions, made of the real one
        spreads, axes = np.linalg.eigh(np.cov(training.sample_rows().T))
        training, test = (mapped(one, np.float32(axes[:, -128:] * spreads[-128:] ** -0.1)) for one in (training, test))
    assert_tells_apart(training, test, np.genfromtxt(LFW_FAR / "test.csv", delimiter=",", names=True)["is_face"])


def test_an_opposite_mean_is_no_sign_of_another_extractor():
    """Where rows are centred, good photos lie on one side and poor ones on the other."""
    rng = np.random.default_rng(0)
    spreads = np.where(np.arange(64) < 3, 3, 1)
    sketch = RowSketch.measure(*rng.normal(0.5, spreads, (2, 1000, 64)))
    poor = rng.normal(-0.5, spreads[::-1], (1000, 64))
    assert not sketch.rules_out(poor, 100) and sketch.rules_out(poor @ rotation(64), 100)


def test_rows_with_nothing_in_common_give_no_sketch():
    rng = np.random.default_rng(0)
    assert RowSketch.measure(rng.normal(size=(30, 64)), rng.normal(size=(30, 64))) is None


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sketch")
    checkpoint = train(generated(folder, 0), **QUICK)
    checkpoint.save(folder / "model.safetensors")
    own = generated(folder, 1)
    np.save(folder / "foreign.npy", (foreign := mapped(own, rotation(64))).matrix)
    return folder, checkpoint, own, foreign


@pytest.mark.server
@pytest.mark.slow
def test_the_sketch_reaches_every_kind_of_model(trained, monkeypatch):
    folder, checkpoint, own, foreign = trained
    skip_draining(monkeypatch)
    engines = Engine.load(folder / "model.safetensors"), Engine.load(export_onnx(checkpoint, folder / "m.onnx").path)
    with serve(folder / "model.safetensors") as server, Client(server.grpc_url) as client:
        for aggregator in (*engines, client):
            assert aggregate_dataset(aggregator, own)[0].any()
            with pytest.raises(InputError, match=FOREIGN) as refusal:
                aggregate_dataset(aggregator, foreign)
            assert refusal.value.settings == (Setting("check_extractor", False),)


@pytest.mark.parametrize(("dim", "fits"), [(512, True), (1024, True), (4096, False)])
def test_a_plan_holds_the_sketch_where_it_fits(dim, fits):
    config = Config(dim, row_sketch=RowSketch(np.ones(dim) / dim, np.ones((max(2048 // dim - 1, 1), dim))).encode())
    name = PlanLabel(Label(config, 1, "fp32", False), 64, 256, "TensorRT 11.4.0.106", "NVIDIA H100 (sm_90)").to_name()
    assert (config.row_sketch in name) == fits


@pytest.mark.slow
def test_the_commands_refuse_unless_told_not_to(trained):
    folder = trained[0]
    model, data = folder / "model.safetensors", [folder / "foreign.npy", "--table", folder / "1.csv"]
    aggregate = "aggregate", *data, "--model", model, "-o", folder / "out.npz"
    for line in (aggregate, ("evaluate", model, *data), ("match", *data, "--model", model)):
        done = command(*line)
        assert (done.returncode, done.stdout) == (1, "") and FOREIGN in done.stderr
        assert "(see --no-check-extractor)" in done.stderr
    assert "foreign.npy: the rows" in done.stderr  # as `match` may have three files
    assert not command(*aggregate, "--no-check-extractor").returncode


@pytest.mark.slow
def test_training_refuses_foreign_rows_too(trained):
    _, checkpoint, own, foreign = trained
    with pytest.raises(InputError, match=f"the validation rows are {FOREIGN}"):
        train(own, foreign, **QUICK)
    with pytest.raises(InputError, match=FOREIGN):
        train(foreign, start=checkpoint, epochs=1)
    assert train(own, start=checkpoint, epochs=1).config.row_sketch == checkpoint.config.row_sketch
    moved = train(foreign, start=checkpoint, epochs=1, check_extractor=False).config.row_sketch
    assert is_refused(own, moved) and not is_refused(foreign, moved)


@pytest.mark.parametrize("sketch", [5, "", "not base64", "AAAA", "A" * 16])
def test_a_malformed_sketch_is_refused(sketch):
    with pytest.raises(CheckpointError, match="row_sketch"):
        Config(dim=8, row_sketch=sketch)
