"""An exported ONNX file, in ONNX Runtime on the CPU."""

from __future__ import annotations

import hashlib
import os
from importlib import import_module
from pathlib import Path

from conan_engine import wire
from conan_engine.backends.exported import ExportedBackend, Label
from conan_engine.errors import CheckpointError

# From its import on, ONNX Runtime otherwise reports usage to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime = import_module("onnxruntime")

DIGEST_KEY = "sha256"
DIGEST_SIZE = 64
"""The last metadata entry, and so the file's last bytes, is the hexadecimal SHA-256 of all the bytes before it."""

_MAX_BATCH = 256
_BATCH_VALUES = 1 << 21


def sealed(model: bytes) -> bytes:
    """The serialized model with the right digest at its end."""
    body = model[:-DIGEST_SIZE]
    return body + hashlib.sha256(body).hexdigest().encode()


def load(path: Path, precision: str | None, check_row_norm: bool) -> ExportedBackend:
    model = path.read_bytes()
    if model != sealed(model):
        is_ours = b"conan-engine" in model[:DIGEST_SIZE]  # the producer's name
        problem = "damaged or edited since it was exported" if is_ours else "not written by `conan-engine export`"
        raise CheckpointError(f"{path}: {problem}")
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False  # it keeps a plan for every input shape that it has met
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    label = Label.read(path, session.get_modelmeta().custom_metadata_map)
    label.require(path, precision, check_row_norm)
    names = [port.name for port in wire.OUTPUTS]

    def infer(inputs: wire.Tensors) -> wire.Tensors:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return ExportedBackend(label, infer, _MAX_BATCH, wire.MAX_SERVED_ROWS, _BATCH_VALUES // label.config.dim)
