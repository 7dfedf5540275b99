"""One real Triton server for the whole session, with a model for each purpose."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import urllib3

from conan_engine import Client
from conan_engine.protocol import PADDED
from conan_export.repository import write_repository
from conan_export.repository.config import declare_tensors, read_config, write_config
from conan_export.serving import serve
from conan_export.serving.process import TritonProcess
from conan_export.serving.server import Server
from helpers.cases import STRICT
from helpers.support import random_checkpoint
from helpers.traffic import nvidia, triton_inputs

SMALL = {"dim": 128, "hidden": [64, 64]}
PROTOCOLS = ("grpc", "http")
ANY_PORTS = ("--http-port", "0", "--grpc-port", "0", "--metrics-port", "0")
GATHERED = 12
"""The models named `gathering…` run nothing until this many templates are waiting."""
SLOW, CRASH, MISSHAPEN, RESTLESS, REPLACED, NEWER, HANG, HELD, POISON, COSTLY, OLDER = range(101, 112)
"""The faults of triton_models/faulty.py. SLOW, HANG and HELD make `.busy` in the model's folder; HELD awaits `.go`."""


@dataclass
class Fleet:
    server: Server
    repository: Path
    checkpoints: dict

    def url(self, protocol):
        return getattr(self.server, f"{protocol}_url")

    def client(self, protocol, model="conan", **options):
        return Client(self.url(protocol), model=model, **options)

    def raw(self, protocol):
        """NVIDIA's own client."""
        return nvidia(protocol).InferenceServerClient(self.url(protocol).removeprefix("http://"))

    def infer(self, protocol, model, embeddings, lengths, role):
        """One request through NVIDIA's own client, exactly as given."""
        lengths, role = (np.array(values, np.int32).reshape(-1, 1) for values in (lengths, role))
        return self.send(protocol, model, {"embeddings": embeddings, "lengths": lengths, "role": role})

    def send(self, protocol, model, arrays, **options):
        """One request with any inputs, through NVIDIA's own client."""
        with self.raw(protocol) as client:
            return client.infer(model, triton_inputs(protocol, **arrays), **options)

    def requests(self, model):
        """How many requests the model has answered. Triton counts each just after it has sent the response."""
        with self.raw("grpc") as client:
            return client.get_inference_statistics(model).model_stats[0].inference_stats.success.count

    def executions(self, model):
        """How many batches the model has run."""
        with self.raw("grpc") as client:
            return client.get_inference_statistics(model).model_stats[0].execution_count


def keep_only_padded(folder):
    """Gives a model the tensors that version 0.1 exported."""
    config = read_config(folder)
    declare_tensors(config, [PADDED], config.input[0].dims[-1])
    config.input[0].allow_ragged_batch = True
    write_config(config, folder)


@contextmanager
def holding(server, model):
    """Makes the model hold each batch that asks for HELD until the block ends. Yields a wait for the first of them."""
    folder = server.repository / model
    for note in (".busy", ".go"):
        (folder / note).unlink(missing_ok=True)
    try:
        yield lambda: eventually((folder / ".busy").exists)
    finally:
        (folder / ".go").touch()


def add_model(repository, name, checkpoint, *, code=None, gathering=False, padded=False, backend="cpu", **options):
    """Exports a model, and changes only its name and what the arguments ask for."""
    with tempfile.TemporaryDirectory() as scratch:
        write_repository(checkpoint, Path(scratch, "exported"), backend=backend, **options)
        folder = Path(shutil.move(Path(scratch, "exported", "conan"), repository / name))
    config = read_config(folder)
    config.name = name
    if code:
        config.backend, config.default_model_filename = "python", ""
        config.parameters["notes"].string_value = str(folder)
        shutil.copy(Path(__file__).with_name("triton_models") / code, folder / "1" / "model.py")
    if gathering:
        config.dynamic_batching.preferred_batch_size[:] = [GATHERED]
        config.dynamic_batching.max_queue_delay_microseconds = 20_000_000
    write_config(config, folder)
    if padded:
        keep_only_padded(folder)


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    repository, strict = tmp_path_factory.mktemp("repository"), {**SMALL, **STRICT}
    models = {
        "conan": ({}, {}),
        "d128": (SMALL, {"backend": "auto"}),
        "d192": ({**SMALL, "dim": 192}, {}),
        "trained": ({"hidden": [16], "row_norm": [12.5, 31.5]}, {}),  # `train` always sets a row_norm
        "strict": (strict, {"max_rows": 1000}),
        "gathering": ({**SMALL, "row_norm": STRICT["row_norm"]}, {"gathering": True, "code": "faulty.py"}),
        "faulty": (SMALL, {"code": "faulty.py"}),
        "padded": (SMALL, {"code": "faulty.py", "padded": True}),
    }
    if find_spec("onnxruntime"):
        models["native"] = (SMALL, {"backend": "onnx", "code": "graph.py", "max_rows": 5000})
        models["native-strict"] = (strict, {"backend": "onnx", "code": "graph.py"})
    checkpoints = {name: random_checkpoint(**settings) for name, (settings, _) in models.items()}
    for name, (_, options) in models.items():
        add_model(repository, name, checkpoints[name], **options)
    with serve(repository) as server:
        yield Fleet(server, repository, checkpoints)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


def metric(url, name, **labels):
    """The sum of the series that have these labels."""
    lines = urllib3.request("GET", url, headers={"Connection": "close"}).data.decode().splitlines()
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    return sum(float(x.split()[-1]) for x in lines if x.startswith(name + "{") and all(one in x for one in wanted))


def served_fingerprint(server):
    """The fingerprint of the model that answers now."""
    with Client(**server.client_arguments(), timeout=60, retry_for=60, shared_memory=False) as client:
        return client.aggregate([], role="gallery").fingerprint


def triton_of(server):
    return psutil.Process(server.process.pid)


def stubs_of(server):
    """The processes of the models' instances."""
    return triton_of(server).children()


def certificates(folder, names="IP:127.0.0.1,DNS:localhost"):
    """An authority, and the certificates that it signed for a server and for a client, made as users make them."""
    folder.mkdir(exist_ok=True)

    def make(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{name}.key"]
        line = ["openssl", "req", "-x509", *key, "-out", f"{name}.crt", "-days", "2", "-subj", f"/CN={name}", *options]
        subprocess.run(line, cwd=folder, check=True, capture_output=True)
        return folder / f"{name}.crt", folder / f"{name}.key"

    ca, _ = make("ca")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:false", "-addext"]
    certificate, key = make("server", *signed, "extendedKeyUsage=serverAuth", "-addext", f"subjectAltName={names}")
    client = make("client", *signed, "extendedKeyUsage=clientAuth")
    return SimpleNamespace(ca=ca, certificate=certificate, key=key, client_certificate=client[0], client_key=client[1])


@contextmanager
def serving(model, scratch, *options, env=None):
    """`serve` in a process group of its own, as in a terminal, with its temporary files in `scratch`."""
    scratch.mkdir()
    line = [sys.executable, "-m", "conan_cli", "serve", model, "--json", *ANY_PORTS, *map(str, options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "TMPDIR": str(scratch), **(env or {})}
    with subprocess.Popen(line, env=environment, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def skip_draining(monkeypatch):
    """Triton takes 2 s to stop in good order, even when idle."""
    monkeypatch.setattr(TritonProcess, "stop", lambda run, drain, stop=TritonProcess.stop: stop(run, drain=False))


def unused_port():
    """A loopback socket that holds its port and accepts nothing: connecting to it is refused."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder


class Footprint:
    """The descendants of a process, and their files in /dev/shm, as they are now."""

    def __init__(self, pid):
        self.processes = psutil.Process(pid).children(recursive=True)
        self.prefixes = set()
        for process in self.processes:
            try:
                self.prefixes |= {part.split("=")[-1] for part in process.cmdline() if "shm-region-prefix" in part}
            except psutil.NoSuchProcess:
                continue

    def regions(self):
        return [path for prefix in self.prefixes for path in Path("/dev/shm").glob(f"{prefix}*")]

    def alive(self):
        return [process for process in self.processes if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
