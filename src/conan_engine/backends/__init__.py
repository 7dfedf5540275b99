"""The backends, each of which runs a model in one way, and the table that describes them.

`cpu` and `cuda` run a checkpoint. `onnx` and `tensorrt` run an exported file through `exported`, once its `labels` and,
for a rewritten ONNX file, its `known_answer` have been checked.

To add a backend, write a module here whose `load` returns a `Backend`, and give it a row in `BACKENDS`.
`Engine.load`, the commands' help and the repository writer all read that table.
"""

from __future__ import annotations

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from conan_engine.config import Config
    from conan_engine.result import Outputs
    from conan_engine.templates import Templates


class BackendSpec(NamedTuple):
    """What is known of a backend without importing it."""

    extra: str  # the extra that installs its dependencies
    precisions: tuple[str, ...]  # the first is the default
    triton_backend: str  # what runs it inside a Triton server
    triton_kind: str  # the kind of its instance group there
    suffixes: tuple[str, ...] = ()  # of the exported files that it runs; none if it runs a checkpoint


BACKENDS = {
    "cpu": BackendSpec("serve", ("fp32", "int8"), "python", "KIND_CPU"),
    "cuda": BackendSpec("gpu", ("fp32", "fp16"), "python", "KIND_GPU"),
    "onnx": BackendSpec("export", ("fp32", "fp16"), "onnxruntime", "KIND_AUTO", (".onnx",)),
    "tensorrt": BackendSpec("tensorrt", ("fp32", "fp16"), "tensorrt", "KIND_GPU", (".plan", ".engine")),
}
CHECKPOINT_BACKENDS = [name for name, spec in BACKENDS.items() if not spec.suffixes]
"""The backends that run a checkpoint, as opposed to an exported file."""
EXPORTS = {suffix: name for name, spec in BACKENDS.items() for suffix in spec.suffixes}
"""The suffixes of exported files, and the backend that runs each."""


class Backend(Protocol):
    """A loaded model. It pickles as the model and its settings, and is built again where it is unpickled.

    A backend's module has `load(path, precision, check_row_norm) -> Backend`, where a `precision` of None means the
    default. `cpu` and `cuda` also have `statistics(templates) -> ([B, 6, D], status [B])`.
    """

    config: Config
    fingerprint: int
    precision: str
    max_rows: int

    def run(self, templates: Templates) -> Outputs:
        """Computes one template or any number, in bounded memory, from any thread. Bad values get a status."""


def check_backend(name: str, precision: str | None = None) -> None:
    """Refuses an unknown backend, or a precision that it doesn't have. `auto` has those of `cpu` and `cuda`."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}: choose from auto, {', '.join(BACKENDS)}")
    names = CHECKPOINT_BACKENDS if name == "auto" else [name]
    choices = dict.fromkeys(choice for one in names for choice in BACKENDS[one].precisions)
    if precision not in (None, *choices):
        raise InputError(f"the {name} backend has no precision {precision!r}: choose from {', '.join(choices)}")


def checkpoint_backends(precision: str) -> list[str]:
    """Returns the backends that run a checkpoint in this precision, among which `auto` chooses."""
    return [name for name in CHECKPOINT_BACKENDS if precision in BACKENDS[name].precisions]


@cache
def backend_module(name: str) -> ModuleType:
    """Imports a backend. If a dependency is missing, the error names the extra to install."""
    with needs_extra(BACKENDS[name].extra):
        return import_module(f"{__name__}.{name}")


def gpu_is_visible() -> bool:
    """Returns whether the NVIDIA driver's device files are there, which is known without importing torch."""
    return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))


def why_cuda_is_unusable(index: int | None = None) -> str | None:
    """Returns why the `cuda` backend can't run on a GPU (by default the current one) and what to do, or else None."""
    if not gpu_is_visible():
        return "no NVIDIA GPU is visible: install its driver, or give the container access to one"
    if not (find_spec("torch") and find_spec("triton")):
        return "torch or Triton-lang is missing: install conan-engine with its 'gpu' extra"
    torch = import_module("torch")
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU: install a CUDA build of torch that suits the driver"
    if torch.cuda.get_device_capability(index) < (7, 5):
        return f"the {torch.cuda.get_device_name(index)} is older than Turing (compute capability 7.5)"
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton-lang builds its launcher with a C compiler: install gcc and Python's headers"
    return None


def cuda_is_usable() -> bool:
    return why_cuda_is_unusable() is None
