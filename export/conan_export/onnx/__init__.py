"""Writes the ONNX file."""

from __future__ import annotations

from pathlib import Path

from onnx import checker, helper

from conan_engine.backends import onnx as backend
from conan_engine.backends.labels import BLANK_DIGEST, Label, seal_onnx
from conan_engine.checkpoint import Checkpoint
from conan_engine.files import PathLike, atomic
from conan_engine.folding import fold
from conan_export.onnx.graph import build_model
from conan_export.onnx.verification import Report, verify


def export_onnx(
    checkpoint: Checkpoint, path: PathLike, *, precision: str = "fp32", check_row_norm: bool = True
) -> Report:
    """The file appears only after ONNX Runtime has run it, and agreed with the reference."""
    with atomic(path) as draft:
        draft.write_bytes(_serialized(checkpoint, precision, check_row_norm))
        checker.check_model(draft, full_check=True)
        error = verify(backend.load(draft, precision, check_row_norm), checkpoint)
    return Report(Path(path), checkpoint.fingerprint, precision, error)


def _serialized(checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> bytes:
    model = build_model(fold(checkpoint, check_row_norm=check_row_norm), precision)
    entries = Label.of(checkpoint, precision, check_row_norm).entries()
    helper.set_model_props(model, entries | BLANK_DIGEST)
    return seal_onnx(model.SerializeToString())
