"""New versions of a served model, and repositories for a Triton server that someone else runs."""

import shutil
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import oracle_backend
import pytest

from conan_engine import Client, Engine, InputError
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config, version_folders, write_config
from conan_export.repository.descriptions import read_model
from conan_export.serving import serve, versions
from conan_export.serving.endpoints import Endpoints
from conan_export.serving.install import Installation, find_server
from helpers import cases
from helpers.servers import (
    PROTOCOLS,
    SMALL,
    eventually,
    metric,
    served_fingerprint,
    skip_draining,
    stubs_of,
    triton_of,
)
from helpers.support import command, faces
from helpers.traffic import Traffic, make_calls, nvidia, triton_inputs

pytestmark = pytest.mark.server

WRONG = """
from conan_engine import Engine
Engine.run = lambda self, templates, run=Engine.run: (lambda out: out.vectors.fill(0) or out)(run(self, templates))
"""


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(versions, "_POLL_SECONDS", 0.1)
    skip_draining(monkeypatch)


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def naming(server, version, engine):
    """NVIDIA's clients, which call one version on both protocols, and must get that version's answer every time."""
    rows, over, answered = faces(np.random.default_rng(0), 3, 128), threading.Event(), Counter()
    expected = engine.aggregate([rows], role="probe").vectors
    arrays = {"embeddings": rows[None], "lengths": np.int32([[3]]), "role": np.int32([[0]])}

    def call(protocol):
        library, url = nvidia(protocol), getattr(server, f"{protocol}_url").removeprefix("http://")
        inputs = triton_inputs(protocol, **arrays)
        with library.InferenceServerClient(url) as client:
            while not over.wait(0.005):
                answer = client.infer("conan", inputs, model_version=str(version))
                assert answer.as_numpy("fingerprint") == engine.fingerprint
                assert np.linalg.norm(answer.as_numpy("vectors") - expected) <= 1e-5
                answered[protocol] += 1

    def flows():
        before = answered.copy()
        eventually(lambda: all(answered[one] > before[one] + 5 for one in PROTOCOLS) or any(x.done() for x in calls))

    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(call, protocol) for protocol in PROTOCOLS]
        try:
            flows()
            yield
            flows()
        finally:
            over.set()
    for one in calls:
        one.result()


def loaded(server):
    with nvidia("grpc").InferenceServerClient(server.grpc_url) as raw:
        return sorted(map(int, raw.get_model_metadata("conan").versions))


def test_versions_change_under_load_and_broken_ones_never_serve(model_file, tmp_path, caplog):
    (old_path, old), (new_path, new) = model_file(**SMALL), model_file(**SMALL, seed=1, row_norm=[0.1, 50.0])
    repository, model = tmp_path / "repository", tmp_path / "repository/conan"
    write_repository(old, repository, backend="cpu")
    engines = [Engine.load(path, "cpu") for path in (old_path, new_path)]
    traffic = Traffic(make_calls(engines, [(1, 1, 40)] * 4 + [(40, 1, 200), (600, 1, 2)]), pause=0.05)

    def rejected(words):
        eventually(lambda: any(words in line and "keeps serving" in line for line in caplog.messages), 120)

    def answering(checkpoint):
        eventually(lambda: served_fingerprint(server) == checkpoint.fingerprint, 120)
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
            (draft / "model.py").write_text((draft / "model.py").read_text() + oracle_backend.PATCH + WRONG)
            draft.rename(model / "4")
            rejected("wrong answer")
            config = (model / "config.pbtxt").read_text()
            (model / "config.pbtxt").write_text(config + "max_batch_sise: 4")
            rejected("not a Triton model config")
            answering(new)
        assert not traffic.faults and server.restarts == 0 and len(stubs_of(server)) == 1
        assert server.versions == {2: new.fingerprint}

        for version in "234":  # a rollback
            shutil.rmtree(model / version)
        (model / "config.pbtxt").write_text(config)
        eventually(lambda: server.versions == {1: old.fingerprint}, 120)
        assert served_fingerprint(server) == old.fingerprint


def test_the_previous_version_answers_through_an_upgrade_and_a_rollback(model_file, tmp_path, caplog, monkeypatch):
    """It also shows that starting and reloading need no line of Triton's log."""
    monkeypatch.setattr(Installation, "arguments", lambda *_: ["--log-info=false"])
    oracle_backend.use_in_exports(monkeypatch, tmp_path / "source")
    caplog.set_level("INFO")
    norms = {1: [0.5, 2.0], 2: [0.5, 2.0], 3: [10.0, 20.0]}  # each version's self-test needs rows of its own scale
    files = {number: model_file(**SMALL, seed=number, row_norm=norm) for number, norm in norms.items()}
    fingerprints, out = {number: one.fingerprint for number, (_, one) in files.items()}, tmp_path / "out"

    def export(number):
        write_repository(files[number][1], out, backend="cpu", layout=Layout(version=number))

    def now_serving(newest, older):
        line = f"version {newest} of conan, fingerprint {fingerprints[newest]}; also version {older}, fingerprint "
        eventually(lambda: f"now serving {line}{fingerprints[older]}" in caplog.messages, 120)
        caplog.clear()
        assert server.versions == {number: fingerprints[number] for number in (newest, older)}
        assert loaded(server) == [older, newest] and served_fingerprint(server) == fingerprints[newest]

    export(1)
    with serve(out, keep_versions=2) as server:
        with naming(server, 1, Engine.load(files[1][0], "cpu")):
            export(2)
            now_serving(2, 1)
        with naming(server, 2, Engine.load(files[2][0], "cpu")):
            export(3)
            now_serving(3, 2)
            shutil.move(out / "conan/3", tmp_path)
            now_serving(2, 1)
            with (out / "conan/1/model.py").open("a") as code:
                code.write(WRONG)
            eventually(lambda: "keeps serving: version 1 failed its self-test" in caplog.text, 120)
        assert server.restarts == 0 and "successfully loaded" not in "".join(server.process.log)

        triton_of(server).kill()
        eventually(lambda: server.restarts, 120)
        with naming(server, 1, Engine.load(files[1][0], "cpu")):
            assert loaded(server) == [1, 2] and served_fingerprint(server) == fingerprints[2]


def test_a_failed_reload_keeps_the_old_version_also_through_a_restart(model_file, tmp_path, caplog, monkeypatch):
    oracle_backend.use_in_exports(monkeypatch, tmp_path / "source")
    old, new = model_file(**SMALL)[1], model_file(**SMALL, seed=1)[1]
    write_repository(old, tmp_path / "out", backend="cpu")
    write_repository(new, tmp_path / "new", backend="cpu")
    with serve(tmp_path / "out") as server:
        code = tmp_path / "new/conan/1/model.py"  # it fails only beside the old one, as when a GPU has no room for two
        code.write_text(f"import os; assert os.getppid() != {server.process.pid}, 'out of memory'\n{code.read_text()}")
        (tmp_path / "new/conan/1").rename(tmp_path / "out/conan/2")
        eventually(lambda: "didn't load beside the old" in caplog.text, 120)
        assert served_fingerprint(server) == old.fingerprint and server.restarts == 0
        assert 1 <= sum("failed to load 'conan' version 2" in line for line in server.process.log) <= 2

        monkeypatch.setattr(server, "await_parameter", lambda *_: 1 / 0)
        write_repository(new, tmp_path / "out", backend="cpu", layout=Layout(version=3))
        eventually(lambda: "keeps serving: ZeroDivisionError" in caplog.text, 120)
        triton_of(server).kill()
        eventually(lambda: server.restarts, 120)
        assert served_fingerprint(server) == old.fingerprint and server.versions == {1: old.fingerprint}


@pytest.mark.parametrize(
    ("policy", "keep", "expected"),
    [
        ("", None, "10"),
        ("", 2, "3 10"),
        ("", 9, "1 2 3 10"),
        ("version_policy { latest { num_versions: 3 } }", None, "2 3 10"),
        ("version_policy { specific { versions: [1, 3, 4] } }", None, "1 3"),
        ("version_policy { all {} }", None, "1 2 3 10"),
    ],
)
def test_the_versions_that_are_staged(model_file, tmp_path, policy, keep, expected):
    for number in (1, 2, 3, 10):
        write_repository(model_file(**SMALL)[1], out := tmp_path / "out", layout=Layout(version=number))
    with (out / "conan/config.pbtxt").open("a") as config:
        config.write(policy)
    before, copy = tree(out), versions.StagedRepository(out, "conan", tmp_path, keep).live / "conan"
    assert [one.name for one in versions.served_versions(copy)] == expected.split()
    assert version_folders(copy) == versions.served_versions(copy) and tree(out) == before


def test_versions_that_cannot_be_kept_are_refused(model_file, tmp_path):
    path, checkpoint = model_file(**SMALL)
    write_repository(checkpoint, out := tmp_path / "out")
    with (out / "conan/config.pbtxt").open("a") as config:
        config.write("version_policy { specific { versions: [1] } }")
    for model, keep, words in [
        (out, 2, "version_policy of its own"),
        (path, 2, "serve a repository"),
        (out, 0, "not 0"),
    ]:
        with pytest.raises(InputError, match=f"{words}.*keep_versions"), serve(model, keep_versions=keep):
            pytest.fail("it was served")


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
    assert read_model(out / "conan/1").fingerprint == model_file(**SMALL)[1].fingerprint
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
