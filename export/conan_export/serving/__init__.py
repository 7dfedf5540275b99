"""From a checkpoint or a repository to a supervised server whose answers have been checked."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from conan_engine import protocol
from conan_engine.backends import EXPORTS, cuda_is_usable
from conan_engine.checkpoint import Checkpoint
from conan_engine.client import Client
from conan_engine.engine import Engine
from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import PathLike
from conan_engine.protocol import check_self_test
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import CONFIG_FILE, NATIVE_FILES, read_config
from conan_export.serving.health import Monitor
from conan_export.serving.install import server_on_path
from conan_export.serving.security import Security
from conan_export.serving.server import Endpoints, Server, Timeouts, run_server
from conan_export.serving.supervisor import supervising
from conan_export.serving.versions import Stage, newest_checkpoint

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 1e-1}
"""Wide of each precision's bound, as this check is for corruption and must never stop a sound server."""
_CHECK_SECONDS = 60


@contextmanager
def serve(
    model: PathLike,
    *,
    backend: str | None = None,
    precision: str | None = None,
    check_row_norm: bool = True,
    max_rows: int | None = None,
    layout: Layout | None = None,
    endpoints: Endpoints | None = None,
    security: Security | None = None,
    shared_memory: bool = False,
    timeouts: Timeouts | None = None,
) -> Iterator[Server]:
    """Serves a checkpoint or an exported repository until the block ends, by default on free loopback ports.

    The block starts once a known request has had the right answer on each open port. While it runs, a server that fails
    is restarted, and a repository's new versions are loaded.
    """
    model, layout, security = Path(model), layout or Layout(), security or Security()
    endpoints = security.allowed(endpoints or Endpoints(), shared_memory)
    endpoints.claim()  # before any slow work
    run = partial(run_server, security=security, timeouts=timeouts)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="conan-serve-")))
        if model.is_dir():
            settings = backend, precision, check_row_norm, max_rows, replace(layout, name=None)
            if settings != (None, None, True, None, Layout()):
                raise InputError(f"{model} is a repository, which has its settings built in: export it again")
            stage = Stage(model.absolute(), _model_name(model, layout.name), scratch)
            folder = stage.live / stage.name
        else:
            stage, folder = None, scratch / "repository" / (layout.name or protocol.MODEL_NAME)
            options = {"check_row_norm": check_row_norm, "max_rows": max_rows, "layout": layout}
            _write(model, folder.parent, backend or "auto", precision or "fp32", **options)
        _require_backend(read_config(folder).backend)
        starting = run(folder.parent, endpoints, shared_memory=shared_memory, poll=bool(stage), scratch=scratch)
        try:
            server = stack.enter_context(starting)
        except UnavailableError as error:
            raise UnavailableError(str(error).replace(str(folder.parent), str(model.absolute()))) from None
        server.fingerprint = _check(server, folder)
        stack.enter_context(supervising(server))

        def trial(candidate: Path, cancel: threading.Event) -> int:
            _require_backend(read_config(candidate).backend)
            with run(candidate.parent, Endpoints(http=None, metrics=None), cancel=cancel) as apart:
                try:
                    return _check(apart, candidate)
                finally:
                    apart.run.stop(drain=False)

        if stage:
            stack.enter_context(stage.following(server, trial))
        yield server


def _write(model: Path, repository: Path, backend: str, precision: str, **options: Any) -> None:
    if model.suffix.lower() in EXPORTS:
        raise InputError(f"{model} is an exported graph: serve its checkpoint, with --backend onnx or tensorrt")
    checkpoint = Checkpoint.load(model)
    if backend in NATIVE_FILES:
        _require_backend(backend)
    elif backend == "auto" and precision == "fp32":
        # Triton alone would start an instance for each GPU that it sees, even where the cuda engine can't run.
        backend = "cuda" if cuda_is_usable() else "cpu"
    elif (backend == "cuda" or (backend, precision) == ("auto", "fp16")) and not cuda_is_usable():
        raise UnavailableError("the cuda backend can't run here: `conan-engine doctor` says why")
    write_repository(checkpoint, repository, backend=backend, precision=precision, **options)


def _model_name(repository: Path, name: str | None) -> str:
    """The one asked for, or else `conan`, or else the only one."""
    names = [config.parent.name for config in repository.glob(f"[!.]*/{CONFIG_FILE}")]
    wanted = name or (names[0] if len(names) == 1 else protocol.MODEL_NAME)
    if wanted not in names:
        hint = ": name the model with --name" if names and not name else ""
        raise InputError(f"{repository} isn't a repository of CoNAN: it has no {wanted}/{CONFIG_FILE}{hint}")
    return wanted


def _require_backend(backend: str) -> None:
    if backend != "python" and not server_on_path():
        raise UnavailableError(
            f"the {backend} backend needs a tritonserver on PATH, as in NVIDIA's container: "
            "the server in NVIDIA's wheel has only the python backend"
        )


def _check(server: Server, folder: Path) -> int:
    """The fingerprint of the model in `folder`, once its answers are known to be right."""
    server.model = folder.name
    templates, roles, result = Monitor(server.access, _CHECK_SECONDS).ask()
    if server.http_url:
        with Client(server.http_url, model=server.model) as client:
            check_self_test(templates, roles, client.aggregate(templates, role=roles))
    # A native model has no checkpoint, and was verified when exported. An image for the cuda engine may lack Numba.
    if (path := newest_checkpoint(folder)) and find_spec("numba"):
        expected = Engine.load(path, "cpu").aggregate(templates, role=roles)
        error = np.linalg.norm(result.vectors - expected.vectors, axis=1).max()
        tolerance = _TOLERANCES[read_config(folder).parameters["precision"].string_value or "fp32"]
        if result.fingerprint != expected.fingerprint or not error <= tolerance:
            raise UnavailableError("the server's answer to a known request isn't the checkpoint's")
    return result.fingerprint
