"""The protocol that every backend follows, and the choice among them."""

from __future__ import annotations

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

from conan_engine.errors import needs_extra

if TYPE_CHECKING:
    from conan_engine.config import Config
    from conan_engine.result import Outputs
    from conan_engine.templates import Templates

EXTRAS = {"cpu": "serve", "cuda": "gpu", "onnx": "export", "tensorrt": "tensorrt"}
"""Each backend is the module of its name, and needs this extra."""
EXPORTS = {".onnx": "onnx", ".plan": "tensorrt", ".engine": "tensorrt"}
"""The suffixes of exported files, and the backend that runs each."""


class Backend(Protocol):
    """A backend's module has `load(path, precision, check_row_norm) -> Backend`; `precision` None is the default.

    A backend pickles as its model and its settings, and is built anew where it is unpickled.

    `cpu` and `cuda` also have `statistics(templates) -> ([B, 6, D], status [B])`.
    """

    config: Config
    fingerprint: int
    precision: str
    max_rows: int

    def run(self, templates: Templates) -> Outputs:
        """Takes one template or any number, in bounded memory, from any thread. Bad values get a status."""
        ...


@cache
def backend_module(name: str) -> ModuleType:
    with needs_extra(EXTRAS[name]):
        return import_module(f"{__name__}.{name}")


def cuda_obstacle() -> str | None:
    """Why the `cuda` backend can't run here, and what to do about it; None if it can."""
    # The driver's device files come first, so that a machine with no GPU never pays for importing torch.
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return "no NVIDIA GPU is visible: install its driver, or give the container one with --gpus"
    if not (find_spec("torch") and find_spec("triton")):
        return "torch or Triton-lang is missing: install conan-engine with its 'gpu' extra"
    torch = import_module("torch")
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU: install a CUDA build of torch that suits the driver"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than Ampere (compute capability 8.0)"
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton-lang builds its launcher with a C compiler: install gcc and Python's headers"
    return None


def cuda_is_usable() -> bool:
    return cuda_obstacle() is None
