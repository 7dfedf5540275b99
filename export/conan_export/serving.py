"""From a checkpoint or a repository to a running server whose answers have been checked."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from conan_engine import wire
from conan_engine.backends import cuda_is_usable
from conan_engine.checkpoint import Checkpoint
from conan_engine.client import Client
from conan_engine.engine import Engine
from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import PathLike
from conan_engine.serving.install import server_on_path
from conan_engine.serving.known import check_known_answer, known_request
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_engine.serving.server import Endpoints, Server, run_server
from conan_export.repository import write_repository
from conan_export.repository_config import CONFIG_FILE, NATIVE_FILES, ModelConfig, read_config

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 1e-1}
"""Wide of each precision's bound, as this check is for corruption and must never stop a sound server."""


@contextmanager
def serve(
    model: PathLike,
    *,
    backend: str | None = None,
    precision: str | None = None,
    check_row_norm: bool = True,
    max_rows: int | None = None,
    endpoints: Endpoints | None = None,
    shared_memory: bool = False,
) -> Iterator[Server]:
    """Serves a checkpoint or an exported repository until the block ends, by default on free loopback ports.

    The block starts once a known request has had the right answer over both protocols.
    """
    model, endpoints = Path(model), endpoints or Endpoints()
    endpoints.claim()  # before any slow work
    with tempfile.TemporaryDirectory(prefix="conan-serve-") as scratch:
        if model.is_dir():
            if (backend, precision, check_row_norm, max_rows) != (None, None, True, None):
                raise InputError(f"{model} is a repository, which has its settings built in: export it again")
            repository = model
        else:
            repository = Path(scratch, "repository")
            _write(model, repository, backend or "auto", precision or "fp32", check_row_norm, max_rows)
        folder = _model_folder(repository)
        config = read_config(folder)
        _require_backend(config.backend)
        with run_server(repository, endpoints, shared_memory=shared_memory, scratch=scratch) as server:
            _check(server, folder, config)
            yield server


def _write(model: Path, repository: Path, backend: str, precision: str, check: bool, max_rows: int | None) -> None:
    if model.suffix.lower() in (".onnx", ".plan", ".engine"):
        raise InputError(f"{model} is an exported graph: serve its checkpoint, with --backend onnx or tensorrt")
    checkpoint = Checkpoint.load(model)
    if backend in NATIVE_FILES:
        _require_backend(backend)
    elif backend == "auto" and precision == "fp32":
        # Triton alone would start an instance for each GPU that it sees, even where the cuda engine can't run.
        backend = "cuda" if cuda_is_usable() else "cpu"
    elif (backend == "cuda" or (backend, precision) == ("auto", "fp16")) and not cuda_is_usable():
        raise UnavailableError("the cuda backend can't run here: `conan-engine doctor` says why")
    write_repository(
        checkpoint, repository, backend=backend, precision=precision, check_row_norm=check, max_rows=max_rows
    )


def _model_folder(repository: Path) -> Path:
    """The model named `conan`, or else the only one."""
    folders = [config.parent for config in repository.glob(f"*/{CONFIG_FILE}")]
    if repository / wire.MODEL_NAME in folders:
        return repository / wire.MODEL_NAME
    if len(folders) != 1:
        raise InputError(f"{repository} isn't a repository of CoNAN: it has no {wire.MODEL_NAME}/{CONFIG_FILE}")
    return folders[0]


def _require_backend(backend: str) -> None:
    if backend != "python" and not server_on_path():
        raise UnavailableError(
            f"the {backend} backend needs a tritonserver on PATH, as in NVIDIA's container: "
            "the server in NVIDIA's wheel has only the python backend"
        )


def _check(server: Server, folder: Path, config: ModelConfig) -> None:
    reference = _reference(folder)
    for url in (server.grpc_url, server.http_url):
        with Client(url, model=folder.name) as client:
            limits = client.limits
            row_norm = reference.config.row_norm if reference else limits.row_norm
            templates, roles = known_request(limits.dim, row_norm, limits.max_rows)
            result = client.aggregate(templates, role=roles)
        check_known_answer(templates, roles, result)
        if reference:
            expected = reference.aggregate(templates, role=roles)
            error = np.linalg.norm(result.vectors - expected.vectors, axis=1).max()
            tolerance = _TOLERANCES[config.parameters["precision"].string_value or "fp32"]
            if result.fingerprint != expected.fingerprint or not error <= tolerance:
                raise UnavailableError("the server's answer to a known request isn't the checkpoint's")
    server.model, server.fingerprint = folder.name, result.fingerprint


def _reference(folder: Path) -> Engine | None:
    """The CPU engine on the newest version's checkpoint. A native model has none, and was verified when exported."""
    paths = [path for path in folder.glob(f"*/{CHECKPOINT_FILE}") if path.parent.name.isdecimal()]
    if not paths or not find_spec("numba"):  # an image for the cuda engine need not have Numba
        return None
    return Engine.load(max(paths, key=lambda path: int(path.parent.name)), "cpu")
