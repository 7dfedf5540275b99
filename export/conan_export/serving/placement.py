"""Finds which engine and device a served model runs on, and keeps a GPU server from falling back to the CPU."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from conan_engine.backends import BACKENDS, gpu_is_visible
from conan_engine.errors import Setting, UnavailableError
from conan_engine.serving.model import instance_backend

_NATIVE = {spec.triton_backend: name for name, spec in BACKENDS.items() if spec.suffixes}
_logger = logging.getLogger(__name__)


class Placement(NamedTuple):
    """Where a model's instances run. Several engines or devices are joined by `+`."""

    engine: str  # a name in BACKENDS
    device: str  # such as `cpu` or `cuda:0+cuda:1`


def check_placement(config: Mapping[str, Any], require_gpu: bool) -> Placement:
    """Returns the placement of a loaded model. `config` is from Triton's API, which has resolved KIND_AUTO.

    An instance on the CPU is an error with `require_gpu`, and otherwise gets a warning if it has passed over a GPU.
    """
    asked = config.get("parameters", {}).get("backend", {}).get("string_value")
    backend = _NATIVE.get(config.get("backend", "")) or asked or config.get("backend") or config["platform"]
    engines, devices = [], []
    for group in config.get("instance_group", [{}]):
        is_gpu = group.get("kind") == "KIND_GPU"
        engines.append(instance_backend(backend, is_gpu))
        gpus = group.get("gpus", []) if is_gpu else [0] if backend == "cuda" else []
        devices += [f"cuda:{index}" for index in gpus] or ["cpu"]
    if "cpu" in devices and (require_gpu or backend in ("auto", "onnx")):
        reason = "Triton sees no GPU, or config.pbtxt has KIND_CPU"
        reason = "its backend is cpu" if backend == "cpu" else reason
        if require_gpu:
            raise UnavailableError(f"a GPU is required, but the model is on the CPU: {reason}", Setting("require_gpu"))
        warn_of_unused_gpu(reason)
    return Placement("+".join(dict.fromkeys(engines)), "+".join(dict.fromkeys(devices)))


def warn_of_unused_gpu(reason: str) -> None:
    """Warns that `auto` chose the CPU, if this machine has a GPU."""
    if gpu_is_visible():
        _logger.warning("the model runs on the CPU, though there is a GPU: %s", reason)
