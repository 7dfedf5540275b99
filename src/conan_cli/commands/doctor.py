"""`conan-engine doctor`"""

import json
from collections.abc import Callable
from functools import partial
from importlib import import_module

from conan_cli.options.output import AsJson
from conan_engine.backends import BACKENDS, backend_module, cuda_obstacle
from conan_engine.errors import UnavailableError, needs_extra


def doctor(as_json: AsJson = False) -> None:
    """Say which backends and commands can run here, and what each other one needs."""
    checks: dict[str, Callable[[], str]] = {
        "cpu": partial(_versions, "cpu", "numba"),
        "cuda": _cuda,
        "onnx": partial(_versions, "onnx", "onnxruntime"),
        "tensorrt": _tensorrt,
        "train": _train,
        "serve": _serve,
        "serve onnx, tensorrt": _serve_native,
    }
    findings = {name: _attempt(check) for name, check in checks.items()}
    if as_json:
        print(json.dumps({name: {"usable": usable, "detail": detail} for name, (usable, detail) in findings.items()}))
        return
    for name, (usable, detail) in findings.items():
        print(f"{name:<22}{'yes' if usable else 'no':<5}{detail}")


def _attempt(check: Callable[[], str]) -> tuple[bool, str]:
    """Really imports what is needed, as a package can be installed and still not load."""
    try:
        return True, check()
    except UnavailableError as error:
        return False, str(error)
    except Exception as error:
        return False, f"a package fails to load, so reinstall it: {' '.join(str(error).split())}"


def _versions(backend: str, *packages: str) -> str:
    backend_module(backend)
    with needs_extra(BACKENDS[backend].extra):
        return ", ".join(f"{name} {import_module(name).__version__}" for name in packages)


def _cuda() -> str:
    if obstacle := cuda_obstacle():
        raise UnavailableError(obstacle)
    return f"{_versions('cuda', 'torch', 'triton')}, {import_module('torch').cuda.get_device_name()}"


def _tensorrt() -> str:
    backend = backend_module("tensorrt")
    if (gpu := backend.first_gpu()) is None:
        raise UnavailableError(f"{backend.LIBRARY} is installed, but no NVIDIA GPU is visible: install its driver")
    return f"{backend.LIBRARY}, {gpu}"


def _train() -> str:
    with needs_extra("train"):
        import_module("conan_engine.model")
        return f"torch {import_module('torch').__version__}"


def _serve() -> str:
    with needs_extra("serve"):
        import_module("conan_export.serving")
    from conan_export.serving.install import REQUIREMENT, server_on_path, wheel_obstacle

    if program := server_on_path():
        return str(program)
    if obstacle := wheel_obstacle():
        raise UnavailableError(f"use NVIDIA's Triton container, as the server in its wheel won't do: {obstacle}")
    return f"the Triton server in {REQUIREMENT}, fetched on first use; loopback only"


def _serve_native() -> str:
    from conan_export.serving.install import server_on_path

    if program := server_on_path():
        return str(program)
    raise UnavailableError("Triton's own backends need a tritonserver on PATH: use NVIDIA's Triton container")
