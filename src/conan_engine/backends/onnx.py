"""An exported ONNX file, in ONNX Runtime on the CPU."""

from __future__ import annotations

import os
import threading
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path

from conan_engine import protocol
from conan_engine.backends.exported import ExportedBackend
from conan_engine.backends.labels import Label, check_onnx

# From its import on, ONNX Runtime otherwise reports usage to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime = import_module("onnxruntime")

_MAX_BATCH = 256
_BATCH_VALUES = 1 << 21
_SMALL_VALUES = 1 << 16


def load(path: Path, precision: str | None, check_row_norm: bool) -> ExportedBackend:
    return _open(path, path.read_bytes(), precision, check_row_norm)


def _open(path: Path, model: bytes, precision: str | None, check_row_norm: bool) -> ExportedBackend:
    check_onnx(path, model)
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False  # it keeps a plan for every input shape that it has met
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    label = Label.read(path, session.get_modelmeta().custom_metadata_map)
    label.require(path, precision, check_row_norm)
    names = [port.name for port in protocol.PADDED.outputs]
    locks: dict[int, threading.Lock] = {}  # by process, as a fork can copy one that is held

    def infer(inputs: protocol.Tensors) -> protocol.Tensors:
        # A large batch uses every core already, and ONNX Runtime never frees the memory of its busiest moment.
        is_large = inputs["embeddings"].size > _SMALL_VALUES
        with locks.setdefault(os.getpid(), threading.Lock()) if is_large else nullcontext():
            return dict(zip(names, session.run(names, inputs), strict=True))

    reopen = partial(_open, path, model, precision, check_row_norm)
    return ExportedBackend(
        label, infer, _MAX_BATCH, protocol.MAX_SERVED_ROWS, _BATCH_VALUES // label.config.dim, reopen
    )
