"""Verifies an import against outputs of the original model, as no public code fixes CoNAN's details."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conan_engine.arguments import ROLES
from conan_engine.checkpoint import Checkpoint
from conan_engine.data.arrays import open_npz
from conan_engine.data.table_files import naming
from conan_engine.errors import CheckpointError, InputError, Setting
from conan_engine.files import PathLike
from conan_engine.model import CoNAN
from conan_engine.templates import Templates

_REQUIRED = ("rows", "lengths", "role", "vectors")
_MIN_DISTINCT_ROWS = 3
"""With fewer distinct rows, several statistics coincide, and a wrong order of the summary could pass."""


class Reference:
    """Templates, with the outputs that the original model gave for them."""

    def __init__(self, arrays: dict[str, NDArray[Any]]) -> None:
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
            if not any(len(np.unique(templates[index], axis=0)) >= _MIN_DISTINCT_ROWS for index in indices):
                raise InputError(f"it needs a {role} template of at least {_MIN_DISTINCT_ROWS} different rows")
        norms = np.linalg.norm(arrays["vectors"].astype(np.float64), axis=1, keepdims=True)
        if not norms.all():
            raise InputError("vectors holds a vector of zeros")
        self.templates = templates
        self.vectors = arrays["vectors"] / norms  # [T, D]
        self.weights = arrays.get("weights")  # [sum(lengths)]

    @classmethod
    def load(cls, path: PathLike) -> Reference:
        """Reads an .npz file of `rows`, `lengths`, `role`, `vectors` and optionally `weights`."""
        if not (path := Path(path)).is_file():
            raise InputError(f"{path}: no such file")
        arrays = open_npz(path)
        with naming(path):
            return cls({name: np.array(arrays[name]()) for name in (*_REQUIRED, "weights") if name in arrays})

    def check(self, checkpoint: Checkpoint, tolerance: float) -> float:
        """Returns the largest difference in a vector (Euclidean) or a weight, and refuses one above `tolerance`."""
        if not 0 < tolerance < 1:
            raise InputError(f"the tolerance must be above 0 and below 1, not {tolerance}")
        if self.templates.dim != checkpoint.config.dim:
            raise InputError(f"the reference has dimension {self.templates.dim}, and the model {checkpoint.config.dim}")
        differences = self._differences(checkpoint)
        if np.isnan(differences).any():
            raise InputError(f"reference template {np.isnan(differences).argmax()} gives NaN: check its rows")
        if differences.max() <= tolerance:
            return float(differences.max())
        hint, setting = self._diagnose(checkpoint, tolerance)
        raise CheckpointError(
            f"the imported model differs from the reference on {(differences > tolerance).sum()} of {len(differences)} "
            f"templates, by up to {differences.max():.2g} (the tolerance is {tolerance:g}): {hint}",
            setting,
        )

    def _diagnose(self, checkpoint: Checkpoint, tolerance: float) -> tuple[str, Setting]:
        """Tries undoing each common mistake, and returns advice with the setting that it concerns."""
        config, tensors = checkpoint.config, checkpoint.tensors
        candidates: dict[str, list[Any]] = {
            "pool_unit_rows": [True, False],
            "heads": [heads for heads in (1, 2, 4, 8, 16) if config.dim % heads == 0],
            "temperature": [0.067, 0.1],
            "negative_slope": [0, 0.01, 0.1, 0.2],
        }
        for name, values in candidates.items():
            for value in values:
                other = replace(config, **{name: value})
                if other != config and self._differences(Checkpoint(other, tensors)).max() <= tolerance:
                    return "they agree with another setting", Setting(name, value)
        swapped = tensors | {"tokens": tensors["tokens"][::-1].copy()}
        if self._differences(Checkpoint(config, swapped)).max() <= tolerance:
            return "they agree with the probe and gallery tokens swapped", Setting("key_map")
        return "check the summary's order, the other settings and the key map", Setting("summary")

    @torch.no_grad()
    def _differences(self, checkpoint: Checkpoint) -> NDArray[np.float64]:
        """Returns each template's largest difference from the reference, [T]."""
        model = CoNAN.from_checkpoint(checkpoint)
        offsets = self.templates.offsets
        differences = np.empty(len(self.templates))
        for index, role in enumerate(self.templates.roles):
            rows = torch.from_numpy(self.templates[index].astype(np.float32))
            vector, weights = model(rows, ROLES[role])
            differences[index] = np.linalg.norm(vector.numpy() - self.vectors[index])
            if self.weights is not None:
                expected = self.weights[offsets[index] : offsets[index + 1]]
                gap = np.abs(weights.numpy() - expected).max()
                differences[index] = np.maximum(differences[index], gap)
        return differences
