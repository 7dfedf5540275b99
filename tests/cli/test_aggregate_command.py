"""The `aggregate` command, with a model file and with a server."""

import csv
import json

import numpy as np
import pytest

from conan_export.serving import serve
from conan_export.serving.security import Security
from helpers import cases
from helpers.servers import SMALL, certificates, unused_port
from helpers.support import command, faces

pytestmark = pytest.mark.slow

IDS = ["007", "NA", 'é, "x"']
ROLES = ["probe", "gallery", "probe"]
TEMPLATE_OF_ROW = np.array([0, 1, 0, 2, 2, 0, 1])


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", faces(np.random.default_rng(0), len(TEMPLATE_OF_ROW), 128))
    with (tmp_path / "x.csv").open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("template_id", "role"), *((IDS[i], ROLES[i]) for i in TEMPLATE_OF_ROW)])
    return tmp_path / "x.npy"


def source(fleet, where):
    if where == "local":
        return "--model", fleet.repository / "d128/1/model.safetensors"
    return "--url", fleet.url(where), "--name", "d128"


@pytest.mark.parametrize("where", ["local", "grpc", "http"])
def test_the_output(fleet, data, where):
    checkpoint, out = fleet.checkpoints["d128"], data.with_name("result")
    done = command("aggregate", data, *source(fleet, where), "-o", out, "--json")
    assert done.stderr == ""
    assert json.loads(done.stdout) == {
        "output": str(out),
        "templates": 3,
        "rows": 7,
        "fingerprint": str(checkpoint.fingerprint),
    }
    saved, templates = np.load(out, allow_pickle=False), [np.load(data)[i == TEMPLATE_OF_ROW] for i in range(3)]
    assert saved["template_id"].tolist() == IDS and saved["fingerprint"] == checkpoint.fingerprint
    assert saved["role"].tolist() == ROLES
    for i, (vector, weights) in enumerate(cases.oracle_answers(checkpoint, templates, ROLES)):
        np.testing.assert_allclose(saved["vectors"][i], vector, atol=1e-5)
        np.testing.assert_allclose(saved["weights"][i == TEMPLATE_OF_ROW], weights, atol=1e-5)


@pytest.mark.parametrize("where", ["local", "grpc"])
def test_a_refusal_names_the_id_and_keeps_the_old_output(fleet, data, where):
    np.load(data, mmap_mode="r+")[6, 0] = np.nan
    (out := data.with_name("out.npz")).write_text("old")
    done = command("aggregate", data, *source(fleet, where), "-o", out)
    assert (done.returncode, done.stderr) == (1, "error: template 'NA' holds NaN, infinity or a magnitude above 1e6\n")
    assert out.read_text() == "old" and len(list(data.parent.iterdir())) == 3


def test_a_template_with_no_face_can_be_kept(fleet, data):
    np.load(data, mmap_mode="r+")[TEMPLATE_OF_ROW == 1] = np.nan
    line = "aggregate", data, *source(fleet, "local"), "-o", data.with_name("out.npz")
    assert "those that show no face were left out (see --keep-misses)" in command(*line).stderr
    command(*line, "--keep-misses")
    saved = np.load(data.with_name("out.npz"))
    np.testing.assert_allclose(np.linalg.norm(saved["vectors"], axis=1), [1, 0, 1], atol=1e-6)
    np.testing.assert_allclose(np.bincount(TEMPLATE_OF_ROW, saved["weights"]), [1, 0, 1], atol=1e-6)


def test_mistakes_get_one_line(data):
    out = data.with_name("out.npz")
    with unused_port() as holder:
        url = f"127.0.0.1:{holder.getsockname()[1]}"
        for arguments, words in (
            (["-o", out], "either --model or --url"),
            (["-o", out, "--url", url, "--precision", "fp16"], "go with a model file"),
            (["-o", data, "--url", url], "one of the inputs"),
            (["-o", out.with_suffix(".csv"), "--url", url], "written as a .npz file"),
            (["-o", out.with_suffix(".NPY"), "--url", url], "written as a .npz file"),
            (["-o", out, "--url", url], url),
        ):
            done = command("aggregate", data, *arguments)
            assert done.returncode == 1 and done.stderr.count("\n") == 1 and words in done.stderr
    assert not out.exists()


@pytest.mark.server
def test_a_server_behind_tls_and_a_token(model_file, data, tmp_path):
    (folder := tmp_path / "tls").mkdir()
    (token := folder / "token").write_text("long-enough\n")
    (path, checkpoint), files = model_file(**SMALL), certificates(folder)
    with serve(path, backend="cpu", security=Security(files.certificate, files.key, token="long-enough")) as server:
        line = ["aggregate", data, "--url", server.grpc_url, "--tls-ca", files.ca, "-o", tmp_path / "out.npz"]
        assert command(*line).returncode == 1
        assert str(checkpoint.fingerprint) in command(*line, "--token-file", token).stdout
