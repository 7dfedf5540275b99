"""Outputs saved from the owner's model. No public code fixes CoNAN's details, so only they can show an import right."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, is_zipfile

import numpy as np
import torch
from numpy.typing import NDArray

from conan_engine.arguments import ROLES
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import CheckpointError, InputError
from conan_engine.files import PathLike
from conan_engine.model import CoNAN
from conan_engine.templates import Templates

_REQUIRED = ("rows", "lengths", "role", "vectors")
_TELLING_ROWS = 3
"""With fewer distinct rows, several statistics coincide, and a wrong order of the summary could pass."""


@dataclass(frozen=True, eq=False)
class Reference:
    templates: Templates
    vectors: NDArray[np.float64]  # [T, D], unit length
    weights: NDArray[np.float64] | None  # [sum(lengths)]

    @classmethod
    def load(cls, path: PathLike) -> Reference:
        if not Path(path).is_file():
            raise InputError(f"{path}: no such file")
        try:
            if not is_zipfile(path):
                raise BadZipFile
            with np.load(path, allow_pickle=False) as file:
                arrays = {name: file[name] for name in (*_REQUIRED, "weights") if name in file}
        except (ValueError, EOFError, BadZipFile, zlib.error):
            raise InputError(f"{path}: not an .npz file of plain arrays, as numpy.savez writes one") from None
        try:
            return cls._read(arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def _read(cls, arrays: dict[str, NDArray[Any]]) -> Reference:
        if missing := [name for name in _REQUIRED if name not in arrays]:
            raise InputError(f"it lacks {', '.join(missing)}")
        templates = Templates.read(arrays["rows"], arrays["lengths"], arrays["role"], None)
        shapes = {"vectors": (len(templates), templates.dim), "weights": (int(templates.offsets[-1]),)}
        for name in sorted(arrays.keys() & shapes.keys()):
            if arrays[name].shape != shapes[name] or arrays[name].dtype.kind != "f":
                raise InputError(f"{name} must be floats of shape {list(shapes[name])}")
            if not np.isfinite(arrays[name]).all():
                raise InputError(f"{name} holds NaN or infinity")
        for code, role in enumerate(ROLES):
            indices = np.flatnonzero(templates.roles == code).tolist()
            if not any(len(np.unique(templates[index], axis=0)) >= _TELLING_ROWS for index in indices):
                raise InputError(f"it needs a {role} template of at least {_TELLING_ROWS} different rows")
        norms = np.linalg.norm(arrays["vectors"].astype(np.float64), axis=1, keepdims=True)
        if not norms.all():
            raise InputError("vectors holds a vector of zeros")
        return cls(templates, arrays["vectors"] / norms, arrays.get("weights"))

    def check(self, checkpoint: Checkpoint, tolerance: float) -> float:
        """The largest difference in a vector (Euclidean) or a weight. One above `tolerance` is an error."""
        if not 0 < tolerance < 1:
            raise InputError(f"the tolerance must be above 0 and below 1, not {tolerance}")
        if self.templates.dim != checkpoint.config.dim:
            raise InputError(f"the reference has dimension {self.templates.dim}, and the model {checkpoint.config.dim}")
        differences = self._differences(checkpoint)
        if np.isnan(differences).any():
            raise InputError(f"reference template {np.isnan(differences).argmax()} gives NaN: check its rows")
        if differences.max() <= tolerance:
            return float(differences.max())
        fixes = (fix for fix, other in _neighbours(checkpoint) if self._differences(other).max() <= tolerance)
        hint = f"they agree with {fix}" if (fix := next(fixes, "")) else "check --summary, the settings and the key map"
        raise CheckpointError(
            f"the imported model differs from the reference on {(differences > tolerance).sum()} of {len(differences)} "
            f"templates, by up to {differences.max():.2g} (the tolerance is {tolerance:g}): {hint}"
        )

    @torch.no_grad()
    def _differences(self, checkpoint: Checkpoint) -> NDArray[np.float64]:
        model, offsets = CoNAN.from_checkpoint(checkpoint), self.templates.offsets
        differences = np.empty(len(self.templates))
        for index, role in enumerate(self.templates.roles):
            vector, weights = model(torch.from_numpy(self.templates[index].astype(np.float32)), ROLES[role])
            differences[index] = np.linalg.norm(vector.numpy() - self.vectors[index])
            if self.weights is not None:
                gap = np.abs(weights.numpy() - self.weights[offsets[index] : offsets[index + 1]]).max()
                differences[index] = np.maximum(differences[index], gap)
        return differences


def _neighbours(checkpoint: Checkpoint) -> Iterator[tuple[str, Checkpoint]]:
    """The checkpoint with one likely slip undone, and how the user would say so."""
    config, tensors = checkpoint.config, checkpoint.tensors
    changes: dict[str, dict[str, Any]] = {
        "--pool-unit-rows": {"pool_unit_rows": True},
        "--no-pool-unit-rows": {"pool_unit_rows": False},
        **{f"--heads {n}": {"heads": n} for n in (1, 2, 4, 8, 16) if config.dim % n == 0},
        **{f"--temperature {t}": {"temperature": t} for t in (0.067, 0.1)},
        **{f"--negative-slope {s}": {"negative_slope": s} for s in (0, 0.01, 0.1, 0.2)},
    }
    for option, change in changes.items():
        if (other := replace(config, **change)) != config:
            yield option, Checkpoint(other, tensors)
    swapped = tensors | {"tokens": tensors["tokens"][::-1].copy()}
    yield "the probe and gallery tokens swapped in the key map", Checkpoint(config, swapped)
