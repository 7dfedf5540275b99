"""Holds an export to the `cpu` backend, which runs the checkpoint with no graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conan_engine import protocol
from conan_engine.arguments import present
from conan_engine.backends.exported import ExportedBackend
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.engine import Engine
from conan_engine.errors import Cause, ConanError
from conan_engine.files import temporary_folder
from conan_engine.templates import Templates

TOLERANCES = {"fp32": 2e-5, "fp16": 2e-3}
"""The export and the reference may each be 1e-5 from the exact answer."""

_SHAPES = ((1, 1), (2, 2), (5, 3), (7, 33), (3, 65), (2, 2049))


class VerificationError(ConanError, RuntimeError):
    """An export that is wrong, and so was not written."""


@dataclass(frozen=True)
class Report:
    path: Path
    fingerprint: int
    precision: str
    error: float | None  # the largest distance from the reference; None if the export could not be run

    @property
    def verified(self) -> bool:
        return self.error is not None


def verify(exported: ExportedBackend, checkpoint: Checkpoint, *more_shapes: tuple[int, int]) -> float:
    """The largest error of a vector or a weight, over batches of several (B, N) with NaN in their padding."""
    reference, rng, worst = _reference(checkpoint), np.random.default_rng(0), 0.0
    shapes = {(min(b, exported.max_batch), min(n, exported.max_rows)) for b, n in (*_SHAPES, *more_shapes)}
    for batch, width in sorted(shapes):
        inputs = _inputs(rng, checkpoint.config, batch, width)
        templates = Templates.read(inputs["embeddings"], inputs["lengths"], inputs["role"], checkpoint.config.dim)
        expected, found = reference.run(templates), exported.infer(inputs)
        where = f"on a batch of {batch} x {width} rows"
        if (found["fingerprint"] != checkpoint.fingerprint).any():
            raise VerificationError(f"the export gives the wrong fingerprint {where}")
        if found["status"].any() or expected.status.any():
            cause = Cause(max(found["status"].max(), expected.status.max()))
            raise VerificationError(f"the model refuses plain templates {where}, with status {cause.name}")
        weights = np.zeros((batch, width), np.float32)
        weights[present(templates.lengths, width)] = expected.weights
        distances = np.linalg.norm(found["vectors"] - expected.vectors, axis=1)
        error = float(np.maximum(distances.max(), np.abs(found["weights"] - weights).max()))
        if not error <= TOLERANCES[exported.precision]:
            raise VerificationError(f"the {exported.precision} export is {error:.1e} from the reference {where}")
        worst = max(worst, error)
    for cause, inputs in _bad_inputs(rng, checkpoint.config, min(exported.max_rows, 3)):
        found = exported.infer(inputs)
        if found["status"].item() != cause or found["vectors"].any() or found["weights"].any():
            raise VerificationError(f"the export doesn't answer a bad template with zeros and status {cause.name}")
    return worst


def _reference(checkpoint: Checkpoint) -> Engine:
    with temporary_folder() as folder:
        checkpoint.save(path := folder / "reference.safetensors")
        return Engine.load(path, "cpu", check_row_norm=False)


def _inputs(rng: np.random.Generator, config: Config, batch: int, width: int) -> protocol.Tensors:
    rows = rng.standard_normal((batch, width, config.dim), np.float32)
    rows += rng.standard_normal((batch, 1, config.dim), np.float32) * 2
    low, high = config.row_norm or (1.0, 1.0)
    rows *= ((low * high) ** 0.5 if low else min(1.0, high / 2)) / np.linalg.norm(rows, axis=2, keepdims=True)
    rows[:, 2::3] = rows[:, 1:-1:3]  # ties, without which the mode is the minimum
    lengths = rng.integers(1, width + 1, (batch, 1), np.int32)
    lengths[0] = width
    rows[~present(lengths, width)] = np.nan
    return {"embeddings": rows, "lengths": lengths, "role": np.arange(batch, dtype=np.int32)[:, None] % 2}


def _bad_inputs(rng: np.random.Generator, config: Config, width: int) -> Iterator[tuple[Cause, protocol.Tensors]]:
    good = _inputs(rng, config, 1, width)
    for cause, name, value in (
        (Cause.LENGTH, "lengths", width + 1),
        (Cause.LENGTH, "lengths", 0),
        (Cause.ROLE, "role", 2),
        (Cause.MAGNITUDE, "embeddings", np.nan),
        (Cause.MAGNITUDE, "embeddings", -np.inf),
    ):
        spoiled = good[name].copy()
        spoiled.flat[-1] = value
        yield cause, {**good, name: spoiled}
    if width > 1:
        yield Cause.ZERO_ROW, {**good, "embeddings": good["embeddings"] * (np.arange(width) > 0)[:, None]}
