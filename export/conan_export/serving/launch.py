"""Serves a checkpoint or a repository on a supervised server, once its answers have been checked."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from conan_engine.backends import BACKENDS, EXPORTS, check_backend, checkpoint_backends, why_cuda_is_unusable
from conan_engine.checkpoint import Checkpoint
from conan_engine.engine import Engine
from conan_engine.errors import ConanError, InputError, Setting, UnavailableError
from conan_engine.files import PathLike
from conan_engine.protocol import CROPS, MODEL_NAME, RECOGNISER
from conan_engine.result import Result
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import CONFIG_FILE, read_config
from conan_export.repository.descriptions import read_model
from conan_export.serving.endpoints import PRIVATE, Endpoints
from conan_export.serving.install import server_on_path
from conan_export.serving.placement import check_placement, warn_of_unused_gpu
from conan_export.serving.process import run_folder
from conan_export.serving.security import Security
from conan_export.serving.server import Server, Timeouts, Versions, public_paths_in_errors, run_server
from conan_export.serving.supervisor import Supervisor, in_background
from conan_export.serving.versions import StagedRepository, served_versions

if TYPE_CHECKING:
    from conan_faces.recogniser import ModelFile

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 1e-1}
"""Well above each precision's error bound, as this check is for corruption and must never stop a sound server."""
_MAX_VERSIONS = 100


@contextmanager
def serve(
    model: PathLike,
    *,
    backend: str | None = None,
    precision: str | None = None,
    check_row_norm: bool = True,
    max_rows: int | None = None,
    keep_versions: int | None = None,
    layout: Layout | None = None,
    endpoints: Endpoints | None = None,
    security: Security | None = None,
    shared_memory: bool = False,
    timeouts: Timeouts | None = None,
    require_gpu: bool = False,
    recogniser: "ModelFile | None" = None,
) -> Iterator[Server]:
    """Serves a checkpoint or an exported repository until the block ends, by default on free loopback ports.

    The block starts once the self-test has passed on each open port. While it runs, a server that fails
    is restarted, and a repository's new versions are loaded. The newest `keep_versions` of them stay loaded, for
    requests that name an older one. By default the model's config decides, which as exported keeps one.
    With `require_gpu`, a model that would run on the CPU is an error, also after a restart or in a new version.
    With a `recogniser`, a checkpoint's server also takes crops.
    """
    if keep_versions is not None and not (isinstance(keep_versions, int) and 1 <= keep_versions <= _MAX_VERSIONS):
        raise InputError(f"1 to {_MAX_VERSIONS} versions can be kept, not {keep_versions!r}", Setting("keep_versions"))
    model, layout, security = Path(model), layout or Layout(), security or Security()
    endpoints = security.restrict(endpoints or Endpoints(), shared_memory)
    endpoints.resolve_ports()  # before any slow work
    with ExitStack() as stack:
        scratch = stack.enter_context(run_folder())
        if model.is_dir():
            settings = backend, precision, check_row_norm, max_rows, replace(layout, name=None), recogniser
            if settings != (None, None, True, None, Layout(), None):
                raise InputError(f"{model} is a repository, which has its settings built in: export it again")
            staged = StagedRepository(model.absolute(), _model_name(model, layout.name), scratch, keep_versions)
            folder = staged.live / staged.name
        elif keep_versions not in (None, 1) and model.exists():
            raise InputError(f"{model} has one version: to keep several, serve a repository", Setting("keep_versions"))
        else:
            staged, folder = None, scratch / "repository" / (layout.name or MODEL_NAME)
            options = {
                "check_row_norm": check_row_norm,
                "max_rows": max_rows,
                "layout": layout,
                "recogniser": recogniser,
            }
            _write(model, folder.parent, backend or "auto", precision or "fp32", require_gpu, **options)
        _require_backend(read_config(folder).backend)

        def place(started: Server) -> None:  # also after a restart, as Triton turns to the CPU if the GPU has gone
            started.placement = check_placement(started.loaded_config(started.model), require_gpu)

        run = partial(run_server, model=folder.name, security=security, timeouts=timeouts, on_start=place)
        with public_paths_in_errors(folder.parent, model.absolute()):
            starting = run(folder.parent, endpoints, shared_memory=shared_memory, poll=bool(staged))
            server = stack.enter_context(starting)
        server.versions = _verify(server, folder)
        stack.enter_context(in_background(Supervisor(server).run))

        def trial(candidate: Path, cancel: threading.Event) -> Versions:
            _require_backend(read_config(candidate).backend)
            with run(candidate.parent, PRIVATE, cancel=cancel) as second:
                try:
                    return _verify(second, candidate)
                finally:
                    second.stop(drain=False)

        if staged:
            stack.enter_context(in_background(partial(staged.watch, server, trial)))
        yield server


def _write(model: Path, repository: Path, backend: str, precision: str, require_gpu: bool, **options: Any) -> None:
    """Exports a checkpoint as a repository, for a backend that can run here."""
    if graph_backend := EXPORTS.get(model.suffix.lower()):
        raise InputError(f"{model} is an exported graph: serve its checkpoint", Setting("backend", graph_backend))
    checkpoint = Checkpoint.load(model)
    check_backend(backend, precision)
    if require_gpu and backend == "cpu":
        raise UnavailableError("a GPU is required, but the backend is cpu", Setting("require_gpu"), Setting("backend"))
    capable = checkpoint_backends(precision) if backend == "auto" else [backend]
    # Left to Triton, `auto` would give each GPU an instance, even where the cuda engine can't run.
    backend = "cuda" if "cuda" in capable else capable[0]
    if backend == "cuda" and (reason := why_cuda_is_unusable()):
        if require_gpu:
            raise UnavailableError(f"a GPU is required, but {reason}", Setting("require_gpu"))
        if "cpu" not in capable:
            fault = f"the cuda backend can't run here for {precision}: {reason}"
            raise UnavailableError(fault, Setting("backend"), Setting("precision"))
        warn_of_unused_gpu(reason)
        backend = "cpu"
    _require_backend(BACKENDS[backend].triton_backend)
    write_repository(checkpoint, repository, backend=backend, precision=precision, **options)


def _model_name(repository: Path, name: str | None) -> str:
    """Returns the model to supervise: the one that was named, or else the only one, or else `conan`."""
    names = [config.parent.name for config in repository.glob(f"[!.]*/{CONFIG_FILE}")]
    own = set(names) - {one + step.model_suffix for one in names for step in (RECOGNISER, CROPS)}
    wanted = name or (own.pop() if len(own) == 1 else MODEL_NAME)
    if wanted not in names:
        settings = [Setting("Layout.name")] if names and not name else []
        raise InputError(f"{repository} isn't a repository of CoNAN: it has no {wanted}/{CONFIG_FILE}", *settings)
    return wanted


def _require_backend(backend: str) -> None:
    if backend != "python" and not server_on_path():
        raise UnavailableError(
            f"the {backend} backend needs a tritonserver on PATH, as in NVIDIA's container: "
            "the server in NVIDIA's wheel has only the python backend"
        )


def _verify(server: Server, folder: Path) -> Versions:
    """Runs the self-test on each loaded version, and returns their fingerprints."""
    versions = served_versions(folder)
    return {int(one.name): _verify_version(server, one, one == versions[-1]) for one in reversed(versions)}


def _verify_version(server: Server, version: Path, is_newest: bool) -> int | None:
    """Runs the self-test on each open port, and returns the fingerprint. It is None if the version can't be called."""
    fingerprint = None
    if not is_newest:  # a client finds it by the fingerprint in its file
        if (model := read_model(version)) is None:
            return None
        fingerprint = model.fingerprint
    try:
        for url in filter(None, (server.http_url, server.grpc_url)):
            templates, roles, result = server.health_check(url=url, fingerprint=fingerprint).self_test()
    except ConanError as error:
        raise UnavailableError(f"version {version.name} failed its self-test: {error.message}") from None
    _compare_with_checkpoint(version, templates, roles, result)
    return result.fingerprint


def _compare_with_checkpoint(version: Path, templates: list[Any], roles: list[str], result: Result) -> None:
    """Fails unless a version's answer is the one that the CPU engine computes from its checkpoint."""
    # A native model has no checkpoint, and was verified when exported. An image for the cuda engine may lack Numba.
    if (path := version / CHECKPOINT_FILE).is_file() and find_spec("numba"):
        expected = Engine.load(path, "cpu").aggregate(templates, role=roles)
        distance = np.linalg.norm(result.vectors - expected.vectors, axis=1).max()
        precision = read_config(version.parent).parameters["precision"].string_value or "fp32"
        if result.fingerprint != expected.fingerprint or not distance <= _TOLERANCES[precision]:
            raise UnavailableError(f"the answer of version {version.name} to the self-test isn't its checkpoint's")
