"""What every export returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ExportResult:
    """An ONNX file, a plan or a repository that has been written, and the outcome of its verification."""

    path: Path
    fingerprint: int
    precision: str
    error: float | None  # a graph's largest distance from the reference; None if no graph was run
    verified: bool = True  # false only for a plan that was built with no GPU to run it
