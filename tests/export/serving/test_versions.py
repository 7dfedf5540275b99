"""New versions of a served model, and repositories for a Triton server that someone else runs."""

import shutil
import subprocess

import pytest

from conan_engine import Client, Engine, InputError
from conan_engine.client.health import HealthCheck
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config, write_config
from conan_export.serving import serve, versions
from conan_export.serving.endpoints import Endpoints
from conan_export.serving.install import find_server
from helpers import cases
from helpers.servers import SMALL, eventually, metric, nvidia, skip_draining, stubs_of, triton_of
from helpers.support import command
from helpers.traffic import Traffic, make_calls

pytestmark = pytest.mark.server

WRONG = """
from conan_engine import Engine
Engine.run = lambda self, templates, run=Engine.run: (lambda out: out.vectors.fill(0) or out)(run(self, templates))
"""


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    skip_draining(monkeypatch)


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_versions_change_under_load_and_broken_ones_never_serve(model_file, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(versions, "_POLL_SECONDS", 0.2)
    (old_path, old), (new_path, new) = model_file(**SMALL), model_file(**SMALL, seed=1, row_norm=[0.1, 50.0])
    repository, model = tmp_path / "repository", tmp_path / "repository/conan"
    write_repository(old, repository, backend="cpu")
    engines = [Engine.load(path, "cpu") for path in (old_path, new_path)]
    traffic = Traffic(make_calls(engines, [(1, 1, 40)] * 4 + [(40, 1, 200), (600, 1, 2)]), pause=0.05)

    def rejected(words):
        eventually(lambda: any(words in line and "keeps serving" in line for line in caplog.messages), 120)

    def answering(checkpoint):
        eventually(lambda: server.fingerprint == checkpoint.fingerprint, 120)
        before = traffic.fingerprints[checkpoint.fingerprint]
        eventually(lambda: traffic.fingerprints[checkpoint.fingerprint] > before + 5 or traffic.faults)

    with serve(repository) as server:
        with traffic.running([Client(url, retry_for=0) for url in (server.grpc_url, server.http_url) * 2]):
            answering(old)
            write_repository(new, repository, backend="cpu", layout=Layout(version=2))
            answering(new)
            eventually(lambda: metric(server.metrics_url, "conan_templates_total", version=2))

            shutil.copytree(model / "2", draft := tmp_path / "3")
            (draft / "model.safetensors").write_bytes(new_path.read_bytes()[:5000])
            draft.rename(model / "3")
            rejected(f"{model}/3/model.safetensors")
            shutil.copytree(model / "1", draft := tmp_path / "4")
            (draft / "model.py").write_text((draft / "model.py").read_text() + WRONG)
            draft.rename(model / "4")
            rejected("wrong answer")
            config = (model / "config.pbtxt").read_text()
            (model / "config.pbtxt").write_text(config + "max_batch_sise: 4")
            rejected("not a Triton model config")
            answering(new)
        assert not traffic.faults and server.restarts == 0 and len(stubs_of(server)) == 1

        triton_of(server).kill()
        eventually(lambda: server.restarts, 120)
        assert HealthCheck(server.client_arguments(), 60).check() == new.fingerprint

        for version in "234":  # a rollback
            shutil.rmtree(model / version)
        (model / "config.pbtxt").write_text(config)
        eventually(lambda: HealthCheck(server.client_arguments(), 60).check() == old.fingerprint, 120)


def test_a_version_that_fails_only_beside_the_old_one_is_rolled_back(model_file, tmp_path, caplog):
    """As when a GPU has no room for two copies."""
    old, new = model_file(**SMALL)[1], model_file(**SMALL, seed=1)[1]
    write_repository(old, tmp_path / "out", backend="cpu")
    write_repository(new, tmp_path / "new", backend="cpu")
    with serve(tmp_path / "out") as server:
        with (tmp_path / "new/conan/1/model.py").open("a") as code:
            print(f"import os; assert os.getppid() != {server.pid}, 'out of memory'", file=code)
        (tmp_path / "new/conan/1").rename(tmp_path / "out/conan/2")
        eventually(lambda: "didn't load beside the old" in caplog.text, 120)
        assert server.fingerprint == old.fingerprint and server.restarts == 0
        assert 1 <= sum("failed to load 'conan' version 2" in line for line in server.log) <= 2


def test_an_error_during_a_reload_keeps_the_old_version(model_file, tmp_path, caplog, monkeypatch):
    old = model_file(**SMALL)[1]
    write_repository(old, tmp_path / "out", backend="cpu")
    with serve(tmp_path / "out") as server:
        monkeypatch.setattr(server, "await_parameter", lambda *_: 1 / 0)
        write_repository(model_file(**SMALL, seed=1)[1], tmp_path / "out", backend="cpu", layout=Layout(version=2))
        eventually(lambda: "keeps serving: ZeroDivisionError" in caplog.text, 120)
        triton_of(server).kill()
        eventually(lambda: server.restarts, 120)
        assert server.fingerprint == old.fingerprint


def test_an_export_with_every_option_runs_in_a_bare_tritonserver(model_file, tmp_path):
    path, checkpoint = model_file(**SMALL)
    options = "--name faces --model-version 7 --queue-delay-us 200 --max-batch 16 --instances 2 --max-queue 99"
    done = command("export", path, "--format", "repository", "--backend", "cpu", *options.split(), "-o", tmp_path / "m")
    assert done.returncode == 0, done.stderr
    found, ports = find_server(), Endpoints(http=None, metrics=None).resolve_ports()
    line = [found.program, f"--model-repository={tmp_path}/m", *(f"--{k}={v}" for k, v in found.folders.items())]
    line += ["--grpc-address=127.0.0.1", f"--grpc-port={ports.grpc}", "--allow-http=false", "--allow-metrics=false"]
    with subprocess.Popen(line, env=found.environment) as triton:
        try:
            with Client(url := f"127.0.0.1:{ports.grpc}", model="faces") as client:
                client.wait_until_ready(120)
                cases.check(client, checkpoint, "around short tiles")
            with nvidia("grpc").InferenceServerClient(url) as raw:
                config, metadata = raw.get_model_config("faces").config, raw.get_model_metadata("faces")
        finally:
            triton.terminate()
    assert (list(metadata.versions), config.max_batch_size, config.instance_group[0].count) == (["7"], 16, 2)
    assert config.dynamic_batching.max_queue_delay_microseconds == 200
    assert (config.parameters["max_queue"].string_value, triton.returncode) == ("99", 0)


def test_a_version_or_a_model_is_added_and_edits_are_kept(model_file, tmp_path):
    old, new = model_file(**SMALL)[1], model_file(**SMALL, seed=1, row_norm=[0.1, 50.0])[1]
    write_repository(old, out := tmp_path / "out", layout=Layout(instances=3))
    config = read_config(out / "conan")
    config.dynamic_batching.preserve_ordering = True
    write_config(config, out / "conan")
    write_repository(new, out, layout=Layout(version=2, max_queue=5))
    write_repository(new, out, layout=Layout(name="other"))
    config = read_config(out / "conan")
    assert (config.instance_group[0].count, config.dynamic_batching.preserve_ordering) == (3, True)
    assert [config.parameters[key].string_value for key in ("max_queue", "row_norm")] == ["5", "0.1,50.0"]
    assert sorted(path.name for path in out.glob("*/*")) == ["1", "1", "2", "config.pbtxt", "config.pbtxt"]

    before = tree(out)
    for checkpoint, options, words in [
        (new, {}, "isn't empty"),
        (new, {"layout": Layout(version=2)}, "has a version 2"),
        (new, {"layout": Layout(version=3), "precision": "int8"}, "precision: it has fp32, and this export int8"),
        (model_file(**{**SMALL, "dim": 192})[1], {"layout": Layout(version=3)}, "differs in its dimension"),
    ]:
        with pytest.raises(InputError, match=words):
            write_repository(checkpoint, out, **options)
        assert tree(out) == before


def test_a_config_that_needs_no_change_keeps_its_comments(model_file, tmp_path):
    write_repository(model_file(**SMALL)[1], out := tmp_path / "out")
    config = out / "conan/config.pbtxt"
    config.write_text(text := config.read_text() + "# a comment\n")
    write_repository(model_file(**SMALL, seed=1)[1], out, layout=Layout(version=2))
    assert config.read_text() == text


def test_a_native_version_brings_its_own_warm_up(model_file, tmp_path):
    pytest.importorskip("onnxruntime")
    write_repository(model_file(**SMALL)[1], out := tmp_path / "out", backend="onnx", max_rows=8)
    before = tree(out)
    layout = Layout(version=2, max_batch=4, max_queue=9)
    write_repository(model_file(**SMALL, row_norm=[0.1, 50.0])[1], out, backend="onnx", max_rows=8, layout=layout)
    config, after = read_config(out / "conan"), tree(out)
    assert after.keys() - before.keys() == {"conan/2", "conan/2/model.onnx"}
    assert after["conan/warmup/embeddings-8"] != before["conan/warmup/embeddings-8"]
    assert [sample.batch_size for sample in config.model_warmup] == [1, 4]
    assert config.dynamic_batching.default_queue_policy.max_queue_size == 9


@pytest.mark.parametrize(
    "given",
    [
        {"name": "../x"},
        {"name": ".x"},
        {"name": "a b"},
        {"name": ""},
        {"version": 0},
        {"instances": 0},
        {"max_queue": 0},
    ],
)
def test_a_bad_layout_is_refused(given):
    with pytest.raises(InputError, match=next(iter(given))):
        Layout(**given)
