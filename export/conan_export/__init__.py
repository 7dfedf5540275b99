"""Takes a checkpoint into production. Each of the four jobs is a subpackage, which imports its own dependencies.

- `onnx` writes an ONNX file, and `tensorrt` builds a TensorRT plan, for the input sizes of a `profile.Profile`.
- `repository` writes a Triton model repository, and `serving` runs a Triton server on one.

Every writer verifies its output and returns an `ExportResult`. A new graph format is another subpackage here,
a branch in `export_graph`, and a backend in `conan_engine.backends` that runs it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conan_engine.backends import BACKENDS
from conan_engine.errors import needs_extra

if TYPE_CHECKING:
    from conan_engine.checkpoint import Checkpoint

__all__ = ["ExportResult", "export_graph"]


@dataclass(frozen=True)
class ExportResult:
    """An ONNX file, a plan or a repository that has been written, and the outcome of its verification."""

    path: Path
    fingerprint: int
    precision: str
    error: float | None  # a graph's largest distance from the reference; None if no graph was run
    verified: bool = True  # false only for a plan that was built with no GPU to run it


def export_graph(checkpoint: "Checkpoint", path: Path, backend: str, **options: Any) -> ExportResult:
    """Calls `export_onnx` or `export_plan`, and names the extra to install if it can't be imported."""
    with needs_extra(BACKENDS[backend].extra):
        if backend == "onnx":
            from conan_export.onnx import export_onnx

            return export_onnx(checkpoint, path, **options)
        from conan_export.tensorrt import export_plan

        return export_plan(checkpoint, path, **options)
