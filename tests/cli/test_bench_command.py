"""`conan-engine bench`, in process and against the real server."""

import base64
import json
import math
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from subprocess import PIPE

import numpy as np
import pytest

from conan_bench.workload import Workload, write_perf_input
from conan_cli.options.bench import TargetOptions
from conan_export.repository import Layout, write_repository
from conan_export.serving.security import Security
from conan_export.serving.server import run_server
from helpers.servers import Footprint, certificates, eventually, skip_draining
from helpers.support import command, faces

pytestmark = pytest.mark.slow

SHORT = ("--duration", 0.2, "--warmup", 0.05, "--timeout", 120)
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["numba", "torch", "safetensors", "matplotlib", "pandas", "pyarrow", "onnx"]))
from conan_cli.main import main
main()
"""
PAUSING = """
import sys
from conan_bench.sweep import Sweep
from conan_cli.main import main
run = Sweep.run
Sweep.run = lambda sweep, target, progress: run(sweep, target, lambda step: (progress(step), sys.stdin.read()))
main()
"""


def without_extras(*arguments):
    line = [sys.executable, "-c", WITHOUT_EXTRAS, "bench", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def after_one_step(*arguments, pause=False):
    """With `pause`, the command then waits until its standard input is closed."""
    line = [sys.executable, *(("-c", PAUSING) if pause else ("-m", "conan_cli")), "bench", *map(str, arguments)]
    with subprocess.Popen(line, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            assert any("templates/s" in text for text in process.stderr)
            yield process
        finally:
            process.kill()


def write_data(path, spoiled=None):
    """Writes nine float16 templates, in which template `t<i>` has i rows, and returns the options that read them."""
    owners = np.repeat(np.arange(1, 10), np.arange(1, 10))
    rows = faces(np.random.default_rng(0), len(owners), 128).astype(np.float16)
    rows[owners == spoiled, 0] = np.inf
    np.save(path, rows)
    path.with_suffix(".csv").write_text(
        "track,role\n" + "".join(f"t{i},{('probe', 'gallery')[i % 2]}\n" for i in owners)
    )
    return "--data", path, "--column", "template_id=track"


def test_a_model_in_process(model_file, tmp_path):
    path, checkpoint = model_file(dim=128, row_norm=[20, 30])
    output, plot = tmp_path / "bench.json", tmp_path / "bench.svg"
    loads = ("--concurrency", "1,3", "--rate", 50, "--rows", "mixed", "--batch", 4, "--duration", 0.05, "--warmup", 0)
    target = ("--p99", 60_000, "--repeats", 1, "--target-rate", 1e9)
    done = command("bench", path, *loads, *target, "--senders", 4, "-o", output, "--plot", plot)
    assert done.returncode == 3, done.stderr
    report = json.loads(output.read_text())
    steps, best = report["steps"], report["highest_rate"]["step"]
    assert report["target"]["fingerprint"] == str(checkpoint.fingerprint)
    assert [(step["concurrency"], step["rate"]) for step in steps[:3]] == [(1, None), (3, None), (None, 50)]
    assert steps[2]["requests"] == 2 and len(steps) > 3
    assert steps[0]["templates_per_second"] == pytest.approx(4 * steps[0]["answered"] / steps[0]["seconds"])
    # On a busy machine, every rate may build a backlog.
    assert best is None or (best in steps[3:] and report["sizing"]["servers_needed"] == math.ceil(1e9 / best["rate"]))
    assert "3 at once" in done.stdout and "within a p99 of 60000 ms" in done.stdout and "queue" not in done.stdout
    assert "Fixed arrival rate" in plot.read_text()


def test_a_data_file_in_two_precisions(model_file, tmp_path):
    options = ("--precision", "fp32,int8", "--concurrency", 1, "--batch", 2, *SHORT, "--json")
    reports = report_of(command("bench", model_file(dim=128)[0], *write_data(tmp_path / "X.npy"), *options))[
        "precisions"
    ]
    assert [report["target"]["precision"] for report in reports] == ["fp32", "int8"]
    assert reports[0]["distance"]["max"] == 0 < reports[1]["distance"]["max"] < 5e-2
    assert all(report["workload"]["dtype"] == "float16" and report["steps"][0]["answered"] for report in reports)


def test_a_refused_template_of_a_data_file_is_named(fleet, tmp_path):
    done = command("bench", "--url", fleet.url("grpc"), "--name", "d128", *write_data(tmp_path / "X.npy", 7), *SHORT)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and "template 't7'" in done.stderr


def test_a_running_server_with_no_extras(fleet, protocol):
    target = ("--url", fleet.url(protocol), "--name", "strict")
    report = report_of(without_extras(*target, "--concurrency", 2, "--rate", 20, "--batch", 3, *SHORT, "--json"))
    assert report["target"]["shared_memory"] is False
    for step in report["steps"]:
        assert step["fingerprints"] == [str(fleet.checkpoints["strict"].fingerprint)]
        # The server counted the same requests, so the warm-up is in neither account.
        assert step["server"]["requests"] == step["answered"] == step["requests"] - step["unsent"] > 0
        assert step["server"]["batch"] >= 3 and step["server"]["compute_ms"] > 0


def test_both_addresses_of_one_server_count_once(fleet):
    target = ("--url", f"{fleet.url('grpc')},{fleet.url('http')}", "--name", "d128")
    report = report_of(command("bench", *target, "--concurrency", 2, *SHORT, "--json"))
    [step] = report["steps"]
    assert report["target"]["servers"] == 1 and step["server"]["requests"] == step["answered"] > 0


@pytest.mark.server
def test_a_protected_server_that_is_overloaded_and_then_goes_away(model_file, tmp_path, monkeypatch):
    skip_draining(monkeypatch)
    keys, token = certificates(tmp_path / "keys"), tmp_path / "token"
    token.write_text("a-token-for-this-test")
    security = Security(certificate=keys.certificate, key=keys.key, token=token.read_text())
    write_repository(model_file(dim=128)[1], tmp_path / "repository", backend="cpu", layout=Layout(max_queue=1))
    with ExitStack() as stack:
        # It is unsupervised, as a health check could fill the queue.
        server = stack.enter_context(run_server(tmp_path / "repository", security=security))
        target = ("--url", server.grpc_url, "--tls-ca", keys.ca, "--token-file", token, *SHORT)

        def overloaded_step():
            done = command("bench", *target, "--concurrency", 64, "--rows", 2000, "--duration", 1, "--json")
            [step] = report_of(done)["steps"]
            assert token.read_text() not in done.stdout + done.stderr
            return step if step["refused"] and step["answered"] else None

        step = eventually(overloaded_step, 300)
        assert step["answered"] + step["refused"] == step["requests"] and step["server"]

        with after_one_step(*target, "--concurrency", "1,1", "-o", tmp_path / "bench.json", pause=True) as process:
            stack.close()
            table, _ = process.communicate()
    last = json.loads((tmp_path / "bench.json").read_text())["steps"][-1]
    assert process.returncode == 1 and "x UnreachableError, such as" in table
    assert (last["answered"], last["latency_ms"], last["server"]) == (0, None, None)
    assert last["errors"] == {"UnreachableError": last["requests"]}


@pytest.mark.server
def test_its_own_server_can_use_shared_memory(model_file, monkeypatch):
    skip_draining(monkeypatch)
    options = TargetOptions(serve="grpc", precision="fp32", shared_memory=True, timeout=120)
    with ExitStack() as stack:
        described = options.with_model(model_file(dim=128)[0]).open(Workload("4096"), stack).describe()
    assert described["shared_memory"] is True and described["precision"] == "fp32"


def test_several_processes_share_a_schedule(fleet, tmp_path):
    arguments = ("--url", fleet.url("grpc"), "--name", "d128", "--processes", 2, "--rate", 55, *SHORT, "--json")
    [step] = report_of(command("bench", *arguments, *write_data(tmp_path / "X.npy")))["steps"]
    assert step["requests"] == 11 and step["answered"] == step["server"]["requests"] == 11 - step["unsent"]


@pytest.mark.server
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_its_own_server_and_processes_end_with_it(model_file, tmp_path, ending):
    endless = ("--concurrency", ",".join("2" * 5000), "--processes", 2, *SHORT)
    with after_one_step(model_file(dim=128)[0], "--serve", "http", *endless, "-o", tmp_path / "b.json") as process:
        footprint = Footprint(process.pid)
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1] and process.returncode
    assert footprint.processes and not (tmp_path / "b.json").exists()
    eventually(lambda: not footprint.alive() and not footprint.regions())


def read_entry(entry):
    embeddings = entry["embeddings"]
    return np.frombuffer(base64.b64decode(embeddings["content"]["b64"]), np.float32).reshape(embeddings["shape"])


def test_the_server_accepts_the_perf_analyzer_input(fleet, tmp_path):
    target = ("--url", fleet.url("grpc"), "--name", "strict")
    done = without_extras(*target, "--rows", "2-9", "--batch", 4, "--perf-input", tmp_path / "input.json")
    assert done.returncode == 0, done.stderr
    entries = json.loads((tmp_path / "input.json").read_text())["data"][:4]
    columns = ([entry[name] for entry in entries] for name in ("lengths", "role"))
    answer = fleet.infer("grpc", "strict", np.stack([read_entry(entry) for entry in entries]), *columns)
    np.testing.assert_allclose(answer.as_numpy("weights").sum(1), 1, rtol=1e-5)


def test_the_perf_analyzer_input_has_a_native_models_sizes(tmp_path):
    requests = Workload("1-20").requests(4, 20, None)
    write_perf_input(requests, (8, 16, 20), tmp_path / "input.json")
    for entry, request in zip(json.loads((tmp_path / "input.json").read_text())["data"], requests, strict=False):
        rows, [length] = read_entry(entry), entry["lengths"]
        assert len(rows) == min(width for width in (8, 16, 20) if width >= length)
        np.testing.assert_array_equal(rows[:length], request.rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either a model file or --url"),
        ("--url 127.0.0.1:8001 --serve grpc", "go with a model file (see --serve grpc)"),
        ("MODEL --tls-ca ca.pem", "go with --url"),
        ("MODEL --rows 9-2", "(see --rows)"),
        ("MODEL --processes 2", "needs --serve"),
        ("MODEL --shared-memory", "needs --serve"),
        ("MODEL --backend cpu --precision fp32,fp16", "has no precision 'fp16'"),
        ("MODEL --rows 4 --data X.npy", "either --rows or --data"),
        ("MODEL --table X.csv", "go with --data"),
        ("MODEL --target-rate 100", "(see --p99)"),
        ("MODEL --p99 20 --servers 2", "go with --target-rate"),
        ("MODEL --rate nan", "must come to 1 to"),
        ("MODEL --concurrency 1,x", "whole numbers"),
        ("MODEL --duration nan", "--duration"),
        ("MODEL -o MODEL", "different files"),
        ("MODEL --plot bench.png", "'report' extra"),
        ("MODEL", "'serve' extra"),
    ],
)
def test_a_mistake_gets_one_line(model_file, arguments, message):
    done = without_extras(*(model_file(dim=128)[0] if word == "MODEL" else word for word in arguments.split()))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and message in done.stderr
