"""The recogniser and the ensemble, from export to a real Triton server and both clients."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from conan_engine import AsyncClient, Cause, CheckpointError, Client, Engine, InputError, ServerError, TemplateError
from conan_engine.client.health import HealthCheck
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.protocol import MAX_CROPS, read_crops
from conan_engine.result import Outputs
from conan_engine.serving.model import ServedModel
from conan_engine.serving.sealing import Seal
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config
from conan_export.serving import serve
from conan_faces import FaceModels, embed
from conan_faces.recogniser import ModelFile, Recogniser
from helpers.drawings import write_people
from helpers.face_models import expected_rows, write_detector, write_recogniser
from helpers.servers import Fleet, eventually, served_fingerprint, stubs_of
from helpers.support import assert_matches_oracle, command, random_checkpoint

NETWORK = {"dim": 64, "hidden": [16]}


def crops(count, seed=0):
    """Crops of one pattern of blocks, under noise."""
    rng = np.random.default_rng([count, seed])
    blocks = rng.integers(0, 160, (1, 14, 14, 3), np.uint8) + rng.integers(0, 96, (count, 14, 14, 3), np.uint8)
    return blocks.repeat(8, 1).repeat(8, 2)


def with_blank(template, index):
    template[index] = (9, 0, 200)
    return template


BAD = {
    "channels first": (crops(2).transpose(0, 3, 1, 2), Cause.DIMENSION, "crop 0 is [3, 112, 112].*channels last"),
    "another size": ([crops(1)[0], crops(1)[0, :96]], Cause.DIMENSION, "crop 1 is [96, 112, 3]"),
    "grey": ([*crops(2), crops(1)[0, ..., 0]], Cause.DIMENSION, "crop 2 is [112, 112],"),
    "a bare crop": (crops(1)[0], Cause.DIMENSION, "its shape is [112, 112, 3]"),
    "rows": (np.ones((3, 64), np.float32), Cause.DIMENSION, "its shape is [3, 64]"),
    "floats": (crops(2) / 255, Cause.TYPE, "crop 0 is float64"),
    "a missed face": ([crops(1)[0], None], Cause.TYPE, "isn't an array: crop 1"),
    "a path": ("photo.jpg", Cause.TYPE, "isn't an array of crops"),
    "empty": (crops(0), Cause.NO_ROWS, "at least one crop"),
    "an empty list": ([], Cause.NO_ROWS, "at least one crop"),
    "blank": (with_blank(crops(4), 2), Cause.BLANK_CROP, "crop 2 is all one colour"),
    "too long": (np.broadcast_to(crops(1), (10**6, 112, 112, 3)), Cause.TOO_LONG, "1,000,000 crops.*1,024"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A pack whose recogniser takes BGR and keeps its weights in another file, and two checkpoints for it."""
    folder = tmp_path_factory.mktemp("models")
    write_detector(folder / "detector.onnx")
    path = write_recogniser(folder / "faces.onnx")
    (folder / "data").mkdir()
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data/weights.bin")
    file = ModelFile(path, "bgr")
    checkpoints = [random_checkpoint(seed, **NETWORK, extractor_hash=file.hash) for seed in (0, 1)]
    checkpoints[0].save(folder / "model.safetensors")
    return SimpleNamespace(folder=folder, file=file, old=checkpoints[0], new=checkpoints[1])


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """The tests that change this server come last."""
    out = tmp_path_factory.mktemp("served") / "repository"
    options = "--face-models", models.folder, "--channels", "bgr", "--backend", "cpu", "--name", "faces", "-o", out
    done = command("export", models.folder / "model.safetensors", "--format", "repository", *options)
    assert (done.returncode, done.stderr) == (0, "")
    with serve(out, keep_versions=2) as server:
        yield Fleet(server, out, {})
        server.stop(drain=False)


def assert_right(result, checkpoint, templates, roles):
    assert_matches_oracle(result, checkpoint, [expected_rows(one[..., ::-1]) for one in templates], roles)


def packed(templates, **changes):
    lengths, roles = np.int32([[len(one) for one in templates]]), np.ones((1, len(templates)), np.int32)
    return {"crops": np.concatenate(templates)[None], "packed_lengths": lengths, "packed_roles": roles} | changes


@pytest.mark.server
def test_the_ensemble_agrees_with_the_recogniser_and_the_engine(served, models, protocol):
    templates, roles = [crops(count) for count in (1, 70, 9, 30, 30, 2)], ["probe", "gallery"] * 3
    rows = [Recogniser(models.file).embed(one) for one in templates]
    expected = Engine.load(models.folder / "model.safetensors", "cpu").aggregate(rows, role=roles)
    before = served.requests("faces-recogniser")
    with served.client(protocol, "faces") as client:
        result = client.aggregate_crops(templates, role=roles)
        assert np.linalg.norm(result.vectors - expected.vectors, axis=1).max() < 1e-4
        assert np.abs(result.weights.packed - expected.weights.packed).max() < 1e-4
        assert_right(result, models.old, templates, roles)
        eventually(lambda: served.requests("faces-recogniser") - before >= 4)  # the call was split
        assert_matches_oracle(client.aggregate(rows, role=roles), models.old, rows, roles)
        forms = [list(templates[2]), np.asfortranarray(templates[2]), templates[2][..., ::-1].copy()[..., ::-1]]
        found = client.aggregate_crops(iter(forms), role="probe", weights=False).vectors
        assert np.abs(found - result.vectors[2]).max() < 1e-6
        assert_right(
            client.aggregate_crops(np.stack(templates[3:5]), role="probe"), models.old, templates[3:5], "probe"
        )
        assert client.aggregate_crops([], role="probe").fingerprint == models.old.fingerprint

    async def together():
        async with AsyncClient(served.url(protocol), model="faces") as client:
            return await asyncio.gather(*(client.aggregate_crops([one], role="probe") for one in templates))

    for template, result in zip(templates, asyncio.run(together()), strict=True):
        assert_right(result, models.old, [template], "probe")


@pytest.mark.server
@pytest.mark.parametrize("role", ["probe", "gallery"])
def test_the_ensemble_agrees_with_embed_and_the_engine(served, models, tmp_path, role):
    photos, faces = write_people(tmp_path / "photos", range(3), 3), FaceModels.load(models.folder, channels="bgr")
    embed(photos, tmp_path / "X.npy", faces, role=role)
    data = load_dataset(tmp_path / "X.npy")
    vectors, weights, _ = aggregate_dataset(Engine.load(models.folder / "model.safetensors", "cpu"), data)
    people = [sorted((photos / name).iterdir()) for name in data.template_ids]
    with served.client("grpc", "faces") as client:
        result = client.aggregate_crops([[faces.faces(one).crops[0] for one in own] for own in people], role=role)
        assert client.limits.extractor_hash == data.extractor_hash == models.file.hash
    assert np.linalg.norm(result.vectors - vectors, axis=1).max() < 1e-4
    assert np.abs(result.weights.packed - weights).max() < 1e-4


@pytest.mark.parametrize(("template", "cause", "words"), BAD.values(), ids=BAD)
def test_a_bad_crop_is_refused_by_name(template, cause, words):
    with pytest.raises(TemplateError, match="template 1 .*" + words.replace("[", r"\[")) as refusal:
        read_crops([crops(1), template], "probe", 64, MAX_CROPS)
    assert (refusal.value.template, refusal.value.cause) == (1, cause)


@pytest.mark.parametrize("templates", [crops(2), crops(1)[0], "photos", None, {"subject-1": crops(1)}])
def test_what_is_no_list_of_templates_is_refused(templates):
    with pytest.raises(InputError, match=r"list of \[N, 112, 112, 3\]"):
        read_crops(templates, "probe", 64, MAX_CROPS)


@given(st.tuples(st.integers(0, 111), st.integers(0, 111), st.integers(0, 2)), st.integers(0, 255))
def test_one_pixel_makes_a_crop_not_blank(where, value):
    template = np.full((1, 112, 112, 3), value, np.uint8)
    assert read_crops([template], "probe", 64, 1, strict=False).malformed.errors[0].cause == Cause.BLANK_CROP
    template[0][where] ^= 1
    assert not read_crops([template], "probe", 64, 1).malformed


def test_a_refusal_for_the_row_norm_speaks_of_crops():
    templates = read_crops([crops(2)], "probe", 64, MAX_CROPS)
    outputs = Outputs.empty(templates)
    outputs.status[0] = Cause.ROW_NORM
    with pytest.raises(TemplateError, match="check that its crops are aligned faces"):
        outputs.result(templates, 1, (10, 30))


@pytest.mark.server
def test_a_lenient_call_answers_the_good_templates(served, models):
    templates = [crops(3), *(template for template, _, _ in BAD.values()), crops(5)]
    with served.client("grpc", "faces") as client:
        result = client.aggregate_crops(templates, role="gallery", strict=False)
        good = client.aggregate_crops([crops(3), crops(5)], role="gallery")
    assert result.status.tolist() == [0, *(cause for _, cause, _ in BAD.values()), 0]
    assert [error.template for error in result.errors.values()] == list(range(1, len(BAD) + 1))
    assert np.array_equal(result.vectors[[0, -1]], good.vectors) and not result.vectors[1:-1].any()
    assert np.array_equal(result.weights[-1], good.weights[1]) and result.fingerprint == models.old.fingerprint


@pytest.mark.server
def test_the_server_refuses_a_bad_request_and_no_other(served, models, protocol):
    good = [crops(2), crops(3)]
    bad = {
        "BLANK_CROP: template 1 has a blank crop: crop 2 ": packed([crops(2), with_blank(crops(3), 2)]),
        "NO_ROWS: template 1 ": packed([crops(2), crops(0)]),
        "NO_ROWS: template 0 ": packed([crops(0)]),
        "ROLE: template 1 ": packed(good, packed_roles=np.int32([[0, 2]])),
        "1 roles for 2 templates": packed(good, packed_roles=np.int32([[0]])),
        "add up to the 5 crops": packed(good, packed_lengths=np.int32([[2, 2]])),
        "not be negative": packed(good, packed_lengths=np.int32([[6, -1]])),
        "shape for input 'crops'": packed([crops(2).transpose(0, 3, 1, 2)]),
        "'crops' data-type is 'FP32'": packed([crops(2).astype(np.float32)]),
    }
    if protocol == "http":
        bad["TOO_LONG: template 0 .*1,025 crops"] = packed([crops(1).repeat(MAX_CROPS + 1, 0)])

    def refused(words):
        with pytest.raises(InferenceServerException, match=words) as refusal:
            served.send(protocol, "faces-crops", bad[words])
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")

    with ThreadPoolExecutor(4) as pool, served.client(protocol, "faces", retry_for=0) as client:
        calls = [(pool.submit(refused, one), pool.submit(client.aggregate_crops, good, role="probe")) for one in bad]
        for refusal, answer in calls:
            refusal.result()
            assert_right(answer.result(), models.old, good, "probe")


@pytest.mark.server
def test_no_model_gives_out_the_rows(served, models):
    """Triton lets a client call each step, so the first one's output is sealed."""
    request, rows = packed([crops(3)]), Recogniser(models.file).embed(crops(3))
    first, second = (served.send("grpc", "faces-recogniser", request).as_numpy("sealed_rows") for _ in range(2))
    assert (first == second).mean() < 0.05  # a fresh nonce each time
    assert not any(value.tobytes() in first.tobytes() for value in rows.reshape(-1, 2))
    assert np.abs(Seal(served.repository / "faces").unseal(first[0], 64) - rows).max() < 1e-5
    with pytest.raises(InferenceServerException, match="sealed_rows"):
        served.send("grpc", "faces-crops", request, outputs=[InferRequestedOutput("sealed_rows")])
    del request["crops"]
    for damaged in (first ^ np.uint8(1), first[:, :5], first[:, :0]):
        with pytest.raises(InferenceServerException, match="weren't sealed by this model's recogniser"):
            served.send("grpc", "faces", {"sealed_rows": damaged, **request})


@pytest.mark.server
def test_a_server_without_the_ensemble_says_how_to_get_one(fleet):
    with fleet.client("grpc") as client:
        assert client.limits.max_crops == 0
        with pytest.raises(ServerError, match=r"takes no crops.*conan-engine export"):
            client.aggregate_crops([crops(1)], role="probe")


@pytest.mark.server
def test_a_new_version_is_served_without_a_gap_and_a_pinned_client_keeps_the_old(served, models):
    server, templates, done = served.server, [crops(2), crops(3)], threading.Event()
    checkpoints = {one.fingerprint: one for one in (models.old, models.new)}

    def call(**options):
        with Client(**server.client_arguments(), retry_for=0, **options) as client:
            while True:
                is_last, result = done.wait(0.05), client.aggregate_crops(templates, role="probe")
                assert_right(result, checkpoints[result.fingerprint], templates, "probe")
                if is_last:
                    return result.fingerprint

    with ThreadPoolExecutor() as pool:
        calls = pool.submit(call), pool.submit(call, fingerprint=models.old.fingerprint)
        try:
            write_repository(models.new, served.repository, backend="cpu", layout=Layout("faces", 2))
            eventually(lambda: 2 in server.versions, 120)
        finally:
            done.set()
        assert [one.result() for one in calls] == [models.new.fingerprint, models.old.fingerprint]
    assert server.restarts == 0


@pytest.mark.server
def test_a_dead_recogniser_fails_the_health_check_and_is_restarted(served):
    server, restarts = served.server, served.server.restarts
    for stub in stubs_of(server):
        if "faces-recogniser" in " ".join(stub.cmdline()):
            stub.kill()
    with pytest.raises(ServerError):
        HealthCheck(server.client_arguments(), 1).self_test()
    eventually(lambda: server.restarts > restarts, 120)
    assert HealthCheck(server.client_arguments(), 60).check() == served_fingerprint(server)


def test_export_refuses_a_checkpoint_of_another_recogniser(models, tmp_path, caplog):
    out, other = tmp_path / "out", ModelFile(write_recogniser(tmp_path / "other.onnx", seed=1))
    foreign, unnamed = (random_checkpoint(**NETWORK, extractor_hash=one) for one in (other.hash, None))

    def refused(words, checkpoint, recogniser, **options):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(InputError, match=words):
            write_repository(checkpoint, out, recogniser=recogniser, **options)
        assert sorted(tmp_path.rglob("*")) == before

    refused(f"{models.file.hash}, but crops would go through {other.hash}", models.old, other)
    refused("but crops would go through", models.old, replace(models.file, channels="rgb"))
    refused("recogniser my-own, but crops", random_checkpoint(**NETWORK, extractor_hash="my-own"), other)
    refused("dimension 64, but the checkpoint takes 32", random_checkpoint(dim=32, hidden=[16]), other)
    (linked := tmp_path / "linked" / "data").mkdir(parents=True)
    (linked / "weights.bin").symlink_to(models.folder / "data" / "weights.bin")
    refused("linked/faces.onnx: ", models.old, ModelFile(Path(shutil.copy(models.file.path, linked.parent))))
    refused("native backend", models.old, models.file, backend="onnx")
    write_repository(models.old, out, recogniser=models.file)
    assert not caplog.text
    assert len({path.stat().st_mode for path in out.rglob("*") if path.is_file()}) == 1  # the key's is no exception
    second = Layout(version=2)
    refused("but crops would go through", foreign, None, layout=second)
    refused("differs in its recogniser", foreign, other, layout=second)
    refused("name that one again", unnamed, None, layout=second)
    write_repository(unnamed, out, recogniser=models.file, layout=second)
    assert "doesn't say which recogniser" in caplog.text
    write_repository(foreign, out, layout=Layout("plain"))
    refused("differs in its recogniser: it has none", foreign, other, layout=Layout("plain", 2))
    write_repository(foreign, out, layout=Layout("taken-crops"))
    refused("taken-crops: it is a folder that isn't empty", foreign, other, layout=Layout("taken"))
    write_repository(foreign, out, recogniser=other, layout=Layout("other"), max_rows=7)
    found = json.loads(command("info", out, "--json").stdout)["models"]
    assert found["other"]["parameters"]["max_crops"] == "7" and found["other-crops"]["triton_backend"] == "ensemble"
    assert found["conan-recogniser"]["parameters"]["recogniser_hash"] == models.file.hash

    shutil.copytree(out / "other/1", out / "conan/3")  # by hand
    parameters = {key: {"string_value": one.string_value} for key, one in read_config(out / "conan").parameters.items()}
    config = json.dumps({"parameters": parameters, "input": [{"dims": [-1, 64]}]})
    args = {"model_repository": out / "conan", "model_version": "3", "model_instance_kind": "CPU"}
    with pytest.raises(CheckpointError, match="but crops would go through"):
        ServedModel.load(args | {"model_config": config})
    shutil.rmtree(out / "conan-crops")
    with pytest.raises(InputError, match=r"takes crops, but .*conan-crops/config\.pbtxt is missing"), serve(out):
        pass
