"""A small summary of the training rows, by which a file of another extractor's rows can be recognised.

It holds the mean of the unit rows, and a few of their principal directions. A direction's *use* is the mean square of
the unit rows along it, times D, so a random direction has the use 1. The stored ones are the least used, where the
extractor barely uses them, and otherwise the most used. To another extractor's rows they are random directions.

A file is refused only if its mean is unrelated to the stored one and its use of the directions is like chance. Either
alone also happens with another camera, or with a file of good photos only.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

_BYTES = 2048  # with the rest of the config, this fits into the name of a TensorRT plan
_SILENT_USE, _QUIET_USE, _BUSY_USE = 0.05, 0.25, 3
_FOREIGN_EXTRA_USE = 0.5
_BUSY_DIRECTIONS = 3
_LEAST_MEAN_NORM = 0.25
_MEAN_NORM_RATIO = 1.5
_MANY_PEOPLE = 20


@dataclass(frozen=True, eq=False)
class RowSketch:
    mean: Rows  # [D]
    directions: Rows  # [k, D] unit vectors
    own_use: float = 1.0  # of those directions, by the same extractor's rows of other people

    @classmethod
    def measure(cls, rows: Rows, held_out: Rows) -> RowSketch | None:
        """Sketches `rows` [N, D]. None if `held_out`, the rows of other people, have too little in common with them."""
        units, others, dim = _unit(rows), _unit(held_out), rows.shape[1]
        count = max(min(_BYTES // dim - 1, dim // 8), 1)
        by_rising_use = np.linalg.eigh(units.T @ units)[1].T

        def sketch_of(directions: Rows) -> RowSketch:
            rounded = cls.decode(cls(units.mean(0), directions).encode(), dim)
            return replace(rounded, own_use=rounded._use(others))

        if (quiet := sketch_of(by_rising_use[:count])).own_use <= _QUIET_USE:
            return quiet
        busy = sketch_of(by_rising_use[-min(count, _BUSY_DIRECTIONS) :])
        has_mean = np.linalg.norm(busy.mean) >= _LEAST_MEAN_NORM and busy._is_related(others.mean(0))
        return busy if has_mean and busy.own_use >= _BUSY_USE else None

    def rules_out(self, rows: Rows, people: int) -> bool:
        """Whether `rows` [N, D], which show at least so many `people`, are plainly another extractor's."""
        # A few faces can look foreign by chance, unless the directions are all but unused.
        if not len(rows) or (people < _MANY_PEOPLE and self.own_use > _SILENT_USE):
            return False
        units = _unit(rows)
        if self._is_related(mean := units.mean(0)):
            return False
        if self.own_use < 1:
            return self._use(units) >= self.own_use + _FOREIGN_EXTRA_USE
        # Good photos lack the busy directions of poor ones too, and a camera can shift their mean. So the rows must
        # also be about as far from isotropic as the training rows, both in their mean and around it.
        ratio, count = float(np.linalg.norm(mean) / np.linalg.norm(self.mean)), len(self.directions)
        if not (1 / _MEAN_NORM_RATIO <= ratio <= _MEAN_NORM_RATIO and self._use(units) <= self.own_use**0.25):
            return False
        largest_variances = np.linalg.eigvalsh(np.cov(units, rowvar=False))[-count:]
        return bool(largest_variances.mean() * len(mean) >= self.own_use / 3)

    def encode(self) -> str:
        """Base64 of the mean's norm and `own_use` as float16, then int8 [1 + k, D]: the mean and the directions."""
        vectors = np.vstack([self.mean, self.directions])
        codes = np.rint(127 * vectors / np.maximum(np.abs(vectors).max(1, keepdims=True), 1e-30))
        scalars = np.array([np.linalg.norm(self.mean), self.own_use], "<f2")
        return base64.b64encode(scalars.tobytes() + codes.astype(np.int8).tobytes()).decode()

    @classmethod
    def decode(cls, text: str, dim: int) -> RowSketch:
        """The inverse of `encode`. Raises ValueError for anything else."""
        stored = base64.b64decode(text, validate=True)
        mean_norm, own_use = np.frombuffer(stored, "<f2", 2).tolist()
        vectors = _unit(np.frombuffer(stored, np.int8, offset=4).reshape(-1, dim).astype(np.float64))
        if len(vectors) < 2:
            raise ValueError("no directions")
        return cls(vectors[0] * mean_norm, vectors[1:], own_use)

    def _use(self, units: Rows) -> float:
        return float(np.square(units @ self.directions.T).mean() * len(self.mean))

    def _is_related(self, mean: Rows) -> bool:
        """Whether the two means are more in line than random directions, whose cosine is about 1 / sqrt(D)."""
        return bool(abs(_unit(mean) @ _unit(self.mean)) > min(3.5 / len(mean) ** 0.5, 0.5))


def _unit(vectors: Rows) -> Rows:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30))
