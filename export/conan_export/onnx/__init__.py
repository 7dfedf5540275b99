"""Writes a checkpoint as an ONNX file.

`graph` builds the model from `inputs` (validation, padding and sums over rows) and `statistics`, in the notation of
`nodes`. A change to the network goes in `graph`. `verification` compares an export with the `cpu` backend.
"""

from pathlib import Path

from onnx import checker, helper

from conan_engine.backends import onnx as backend
from conan_engine.backends.known_answer import known_answer_entries
from conan_engine.backends.labels import BLANK_DIGEST, Label, seal_onnx
from conan_engine.checkpoint import Checkpoint
from conan_engine.files import PathLike, atomic
from conan_engine.folding import fold
from conan_export import ExportResult
from conan_export.onnx.graph import build_model
from conan_export.onnx.verification import verify

__all__ = ["export_onnx"]


def export_onnx(
    checkpoint: Checkpoint, path: PathLike, *, precision: str = "fp32", check_row_norm: bool = True
) -> ExportResult:
    """Writes an ONNX file, which appears only after ONNX Runtime has run it and agreed with the `cpu` backend."""
    with atomic(path) as draft:
        model = build_model(fold(checkpoint, check_row_norm=check_row_norm), precision)
        label = Label.of(checkpoint, precision, check_row_norm)
        helper.set_model_props(model, label.entries() | known_answer_entries(model, label) | BLANK_DIGEST)
        draft.write_bytes(seal_onnx(model.SerializeToString()))
        checker.check_model(draft, full_check=True)
        error = verify(backend.load(draft, precision, check_row_norm), checkpoint)
    return ExportResult(Path(path), checkpoint.fingerprint, precision, error)
