"""Compares an export with the reference: the `cpu` backend, which runs the checkpoint with no graph."""

import numpy as np

from conan_engine.backends import backend_module
from conan_engine.backends.exported import ExportedBackend
from conan_engine.backends.known_answer import TOLERANCES, example_request, invalid_requests, largest_error
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import Cause, ConanError
from conan_engine.templates import Templates

_SHAPES = ((1, 1), (2, 2), (5, 3), (7, 33), (3, 65), (2, 2049))


class VerificationError(ConanError, RuntimeError):
    """An export that is wrong, and so was not written."""


def verify(exported: ExportedBackend, checkpoint: Checkpoint, *more_shapes: tuple[int, int]) -> float:
    """Returns the largest error of a vector or a weight over batches of several (B, N), or raises if one is wrong."""
    reference = backend_module("cpu").CpuBackend(checkpoint, "fp32", check_row_norm=False)
    shapes = {(min(b, exported.max_batch), min(n, exported.max_rows)) for b, n in (*_SHAPES, *more_shapes)}
    worst = 0.0
    for batch, width in sorted(shapes):
        inputs = example_request(checkpoint.config, batch, width)
        templates = Templates.read(inputs["embeddings"], inputs["lengths"], inputs["role"], checkpoint.config.dim)
        expected, found = reference.run(templates), exported.infer(inputs)
        where = f"on a batch of {batch} x {width} rows"
        if (found["fingerprint"] != checkpoint.fingerprint).any():
            raise VerificationError(f"the export gives the wrong fingerprint {where}")
        if found["status"].any() or expected.status.any():
            cause = Cause(max(found["status"].max(), expected.status.max()))
            raise VerificationError(f"the model refuses valid templates {where}, with status {cause.name}")
        weights = np.zeros((batch, width), np.float32)
        weights[np.arange(width) < inputs["lengths"]] = expected.weights
        error = largest_error(found, {"vectors": expected.vectors, "weights": weights})
        if not error <= TOLERANCES[exported.precision]:
            raise VerificationError(f"the {exported.precision} export is {error:.1e} from the reference {where}")
        worst = max(worst, error)
    for cause, inputs in invalid_requests(checkpoint.config, min(exported.max_rows, 3)):
        found = exported.infer(inputs)
        if found["status"].item() != cause or found["vectors"].any() or found["weights"].any():
            raise VerificationError(f"the export doesn't answer a bad template with zeros and status {cause.name}")
    return worst
