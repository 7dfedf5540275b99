"""Starting and stopping: `serve`, and how it finds a server."""

import hashlib
import json
import os
import platform
import signal
import socket
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import urllib3

from conan_engine import Client, UnavailableError
from conan_engine.backends import cuda_is_usable
from conan_export.repository import Layout, write_repository
from conan_export.serving import install, serve
from conan_export.serving.process import run_folder
from helpers import cases
from helpers.servers import (
    ANY_PORTS,
    HELD,
    PROTOCOLS,
    SLOW,
    SMALL,
    Footprint,
    add_model,
    certificates,
    eventually,
    metric,
    served_fingerprint,
    serving,
    skip_draining,
    triton_of,
)
from helpers.support import assert_matches_oracle, command, faces, random_checkpoint

pytestmark = pytest.mark.server

wheel_only = pytest.mark.skipif(bool(install.server_on_path()), reason="a tritonserver is on PATH")


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    skip_draining(monkeypatch)


def test_kept_versions_are_announced_and_nothing_is_left_after_sigkill(model_file, tmp_path):
    old, new = model_file(**SMALL, seed=1)[1], model_file(**SMALL)[1]
    write_repository(old, tmp_path / "out", backend="cpu")
    write_repository(new, tmp_path / "out", backend="cpu", layout=Layout(version=2))
    with serving(tmp_path / "out", tmp_path / "scratch", "--keep-versions", 2) as process:
        ready = json.loads(process.stdout.readline())
        assert ready["versions"] == {"2": ready["fingerprint"], "1": str(old.fingerprint)}
        assert (ready["fingerprint"], ready["engine"], ready["device"]) == (str(new.fingerprint), "cpu", "cpu")
        assert metric(ready["metrics"], "conan_engine_info", engine="cpu", precision="fp32", device="cpu") == 2
        with Client(ready["grpc"]) as client:
            cases.check(client, new, "1, 2 and 3 rows")
        footprint = Footprint(process.pid)
        assert len(footprint.alive()) >= 4 and footprint.regions()
        os.killpg(process.pid, signal.SIGKILL)
        eventually(lambda: not footprint.alive())
    assert not footprint.regions() and not list((tmp_path / "scratch").iterdir())


def test_the_next_server_removes_what_a_killed_container_left_and_spares_a_live_one(model_file, tmp_path, monkeypatch):
    path, checkpoint = model_file(**SMALL)
    files, scratch = certificates(tmp_path / "tls"), tmp_path / "scratch"
    with serving(path, scratch, "--tls-cert", files.certificate, "--tls-key", files.key) as process:
        assert process.stdout.readline()
        footprint, before = Footprint(process.pid), set(scratch.iterdir())
        monkeypatch.setattr("tempfile.tempdir", str(scratch))
        with serve(path) as neighbour, Client(neighbour.grpc_url) as client:
            family = [psutil.Process(process.pid), *footprint.processes]
            for one in family:  # so that no watchdog outlives another process
                one.suspend()
            regions, folders = footprint.regions(), set(scratch.iterdir()) - before
            for one in family:
                one.kill()
            process.wait()
            eventually(lambda: not footprint.alive())
            assert regions and list(scratch.glob("*/server-key")) and before < set(scratch.iterdir())
            with run_folder():
                pass
            assert set(scratch.iterdir()) == folders and Footprint(triton_of(neighbour).ppid()).regions()
            eventually(lambda: not footprint.regions())  # another test's server may be sweeping them
            cases.check(client, checkpoint, "1, 2 and 3 rows")
    assert not list(scratch.iterdir())


def test_running_requests_finish_despite_a_second_ctrl_c_and_nothing_is_left(model_file, tmp_path):
    _, checkpoint = model_file(**SMALL)
    add_model(tmp_path, "slow", checkpoint, code="faulty.py", layout=Layout(max_batch=1))  # in the model's own queue
    rows = faces(np.random.default_rng(0), 3, 128)
    rows[0, 0] = SLOW
    with serving(tmp_path, scratch := tmp_path.with_suffix(".scratch")) as process, ThreadPoolExecutor() as pool:
        ready = json.loads(process.stdout.readline())
        footprint = Footprint(process.pid)
        assert len(footprint.alive()) >= 3 and footprint.regions()
        with Client(ready["grpc"], model="slow") as client:
            call = pool.submit(client.aggregate, [rows], role="probe")
            eventually((tmp_path / "slow" / ".busy").exists)
            os.killpg(process.pid, signal.SIGINT)
            assert_matches_oracle(call.result(), checkpoint, [rows], "probe")
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (0, "stopped\n")
    assert not footprint.regions() and not list(scratch.iterdir())
    eventually(lambda: not footprint.alive(), 2)


def test_sigterm_drains_the_queue_and_exits_with_0_despite_idle_connections(model_file, tmp_path):
    _, checkpoint = model_file(**SMALL)
    add_model(tmp_path, "held", checkpoint, code="faulty.py", layout=Layout(max_batch=1))
    rows = faces(np.random.default_rng(0), 3, 128)
    rows[0, 0] = HELD
    with serving(tmp_path, tmp_path.with_suffix(".scratch"), "--drain-timeout", 4) as process:
        ready = json.loads(process.stdout.readline())
        clients = [Client(ready[protocol], model="held", retry_for=0) for protocol in PROTOCOLS * 2]
        assert all(client.limits for client in clients)  # two stay idle
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(client.aggregate, [rows], role="probe") for client in clients[:2]]
            eventually((tmp_path / "held" / ".busy").exists)
            eventually(lambda: metric(ready["metrics"], "conan_queued_requests") >= 1)
            process.send_signal(signal.SIGTERM)
            eventually(lambda: not _answers(ready["http"]))
            (tmp_path / "held" / ".go").touch()
            for call in calls:
                assert_matches_oracle(call.result(), checkpoint, [rows], "probe")
        assert process.wait() == 0
        for client in clients:
            client.close()


def test_sigterm_stops_it_whichever_thread_gets_the_signal(model_file, tmp_path):
    with serving(model_file(**SMALL)[0], tmp_path / "scratch", "--drain-timeout", 1) as process:
        json.loads(process.stdout.readline())
        main = psutil.Process(process.pid)
        eventually(lambda: main.status() == psutil.STATUS_SLEEPING)
        os.kill(min(thread.id for thread in main.threads() if thread.id != process.pid), signal.SIGTERM)
        assert process.wait(60) == 0


def _answers(url):
    with suppress(urllib3.exceptions.HTTPError), urllib3.PoolManager() as pool:
        return pool.request("GET", f"{url}/v2/health/live", retries=False)


def mistake(*arguments):
    done = command("serve", *ANY_PORTS, *arguments, timeout=120)
    assert done.returncode == 1 and not done.stdout and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def test_a_port_in_use(model_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = mistake(model_file(**SMALL)[0], "--grpc-port", port)
    assert f"the gRPC port 127.0.0.1:{port} is in use (see --grpc-port)" in message


def test_mistakes_get_one_line(model_file, tmp_path):
    path, _ = model_file(**SMALL)
    assert "no such file" in mistake(tmp_path / "absent.safetensors")
    assert "isn't a repository" in mistake(tmp_path)
    assert "settings built in" in mistake(tmp_path, "--backend", "cpu")
    assert "unknown backend" in mistake(path, "--backend", "tpu")
    if not cuda_is_usable():
        assert "the cuda backend can't run here" in mistake(path, "--backend", "cuda")


@wheel_only
def test_what_the_wheel_cannot_do_points_to_the_container(model_file):
    path, _ = model_file(**SMALL)
    assert "NVIDIA's container" in mistake(path, "--backend", "onnx")
    assert "loopback only" in mistake(path, "--host", "0.0.0.0")


def test_a_repository_without_its_checkpoint_is_not_served(model_file, tmp_path):
    write_repository(model_file(**SMALL)[1], tmp_path / "out", backend="cpu")
    (tmp_path / "out/conan/1/model.safetensors").unlink()
    assert mistake(tmp_path / "out").endswith(f"didn't start: {tmp_path}/out/conan/1/model.safetensors: no such file\n")


@pytest.mark.parametrize(
    "corruption",
    [
        "from conan_engine.serving import instance; read = instance.read_request; "
        "instance.read_request = lambda one: read(one)._replace(rows=read(one).rows[..., ::-1])",
        "from conan_engine import Engine; Engine.load = lambda _, *a, load=Engine.load, **k: load(OTHER, *a, **k)",
    ],
    ids=["tensors", "checkpoint"],
)
def test_a_server_with_wrong_answers_is_never_ready(model_file, tmp_path, corruption):
    write_repository(model_file(**SMALL)[1], tmp_path / "out", backend="cpu")
    with (tmp_path / "out/conan/1/model.py").open("a") as code:
        print(f"OTHER = {str(model_file(**SMALL, seed=1)[0])!r}", corruption, sep="\n", file=code)
    before = psutil.Process().children()
    with pytest.raises(UnavailableError, match="self-test"), serve(tmp_path / "out"):
        pytest.fail("it was served")
    assert psutil.Process().children() == before


def test_paths_with_spaces_and_quotes_stay_text(model_file, tmp_path, monkeypatch):
    _, checkpoint = model_file(**SMALL)
    (odd := tmp_path / "Jo's $HOME; (models)").mkdir()
    if (found := install.find_server()).from_wheel:
        (odd / "conan-engine").symlink_to(found.program.parents[4])
    monkeypatch.setenv("XDG_CACHE_HOME", str(odd))
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    write_repository(checkpoint, odd / "out", backend="cpu")
    with serve(odd / "out") as server:
        assert served_fingerprint(server) == checkpoint.fingerprint
    (odd / "out/conan").rename(odd / "out/my model")
    assert "unlike 'my model'" in mistake(odd / "out")


def test_a_python_that_triton_cannot_start_is_reported(model_file, tmp_path):
    write_repository(model_file(**SMALL)[1], tmp_path / "out", backend="cpu")
    stub = tmp_path / "out/conan/triton_python_backend_stub"  # Triton prefers a model's own
    stub.write_text("#!/bin/sh\necho 'stub: error while loading shared libraries: libpython3.so' >&2\nexit 127\n")
    stub.chmod(0o755)
    assert mistake(tmp_path / "out").endswith("didn't start: error while loading shared libraries: libpython3.so\n")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cuda_backend_has_one_instance_on_each_gpu(model_file, precision):
    import torch

    path, checkpoint = model_file(**SMALL)
    with serve(path, backend="cuda", precision=precision) as server, Client(server.grpc_url) as client:
        cases.check(client, checkpoint, "around short tiles", precision)
        cases.check_threads(client, checkpoint, precision)
        (templates, roles), answers = cases.case("1, 2 and 3 rows", 128), cases.expected(checkpoint, "1, 2 and 3 rows")
        crowd = client.aggregate(templates * 500, role=roles * 500)  # enough to go through the model's own queue
        cases.assert_answers(crowd, answers * 500, cases.VECTOR_BOUNDS[precision])
        stubs = [one for one in Footprint(triton_of(server).ppid()).processes if one.name().startswith("triton_python")]
        assert len(stubs) == torch.cuda.device_count()
        assert server.placement == ("cuda", "+".join(f"cuda:{index}" for index in range(len(stubs))))
        labels = {"engine": "cuda", "device": "cuda:0", "gpu": torch.cuda.get_device_name(0)}
        assert metric(server.metrics_url, "conan_engine_info", **labels) == 1


def test_a_model_imports_from_where_serve_does(tmp_path, monkeypatch):
    """As with PYTHONPATH, or after `pip install --user`."""
    (tmp_path / "elsewhere.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    (repository := tmp_path / "repository").mkdir()
    add_model(repository, "conan", random_checkpoint(**SMALL))
    with (repository / "conan" / "1" / "model.py").open("a") as code:
        code.write("import elsewhere\n")
    with serve(repository) as server:
        assert served_fingerprint(server) == random_checkpoint(**SMALL).fingerprint


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """An empty cache, and a tiny wheel of the pinned one's name and layout as all that pip can find."""
    monkeypatch.setattr(install, "server_on_path", lambda: None)
    monkeypatch.delenv(install.WHEEL_VARIABLE, raising=False)
    for name, value in {"XDG_CACHE_HOME": tmp_path / "cache", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    path, home, info = (
        tmp_path / "nvidia_pytriton-0.7.0-py3-none-any.whl",
        "pytriton/tritonserver",
        "nvidia_pytriton-0.7.0",
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{info}.dist-info/METADATA", "Metadata-Version: 2.1\nName: nvidia-pytriton\nVersion: 0.7.0\n")
        archive.writestr(f"{info}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        stub = f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub"
        for name in ("bin/tritonserver", "backends/python/libtriton_python.so", stub):
            archive.writestr(f"{home}/{name}", name)
        archive.writestr(f"{home}/backends/python/triton_python_backend_utils.py", "")
    return path


def trust(wheel, monkeypatch):
    monkeypatch.setitem(install.SHA256, platform.machine(), hashlib.sha256(wheel.read_bytes()).hexdigest())


def test_the_wheel_is_fetched_once_through_pips_settings(wheel, monkeypatch, caplog):
    trust(wheel, monkeypatch)
    caplog.set_level("INFO")
    with ThreadPoolExecutor(4) as pool:
        (found,) = set(pool.map(lambda _: install.find_server(), range(4)))
    assert found.from_wheel and os.access(found.program, os.X_OK)
    assert caplog.text.count("Downloading") == 1


def test_a_wheel_on_disk_needs_no_index(wheel, monkeypatch):
    trust(wheel, monkeypatch)
    hidden = wheel.rename(wheel.with_name("copy"))
    with pytest.raises(UnavailableError, match=f"pip couldn't download .* set {install.WHEEL_VARIABLE}"):
        install.find_server()
    monkeypatch.setenv(install.WHEEL_VARIABLE, str(hidden))
    assert install.find_server().program.read_text() == "bin/tritonserver"


def test_a_wheel_with_another_hash_is_never_unpacked(wheel, monkeypatch):
    monkeypatch.setenv(install.WHEEL_VARIABLE, str(wheel))
    with pytest.raises(UnavailableError, match="hash differs"):
        install.find_server()
    assert [path.name for path in wheel.parent.glob("cache/conan-engine/*")] == ["triton.lock"]


def test_a_server_on_path_comes_first(tmp_path, monkeypatch):
    program = tmp_path / "tritonserver"
    program.write_text("#!/bin/sh\necho '  --http-max-input-size <integer> --allow-client-shm <boolean>' >&2\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = install.find_server()
    assert (found.program, found.from_wheel) == (program, False)
    assert found.arguments(shared_memory=False)[2:] == ["--http-max-input-size=1073741824"]
    assert found.arguments(shared_memory=True)[3:] == ["--allow-client-shm=true"]


@pytest.mark.parametrize(("free", "step"), [(16 << 20, 1 << 20), (64 << 20, 2 << 20), (1 << 40, 64 << 20)])
def test_the_pool_grows_in_steps_that_suit_the_room_for_it(tmp_path, monkeypatch, free, step):
    monkeypatch.setattr(install.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    arguments = install.Installation(tmp_path / "tritonserver", from_wheel=True).arguments(shared_memory=False)
    assert f"--backend-config=python,shm-growth-byte-size={step}" in arguments


def test_the_server_has_one_heap_unless_the_user_chose(tmp_path, monkeypatch):
    installation = install.Installation(tmp_path / "tritonserver", from_wheel=False)
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert installation.environment["MALLOC_ARENA_MAX"] == "1"
    monkeypatch.setenv("MALLOC_ARENA_MAX", "4")
    assert installation.environment["MALLOC_ARENA_MAX"] == "4"
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert installation.environment["GLIBC_TUNABLES"].endswith("tcache_count=128:glibc.malloc.hugetlb=0")
