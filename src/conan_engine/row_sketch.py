"""A small summary of the training rows, by which a file of another extractor's rows can be recognised.

It holds the mean of the unit rows, and a few of their principal directions. A direction's *energy* is the mean square
of the unit rows along it, times D, so a random direction has the energy 1. The weakest directions are stored if they
have almost none, and otherwise the strongest. To another extractor's rows they are random directions.

A file is refused only if its mean is unrelated to the stored one and the directions' energy is like chance. Either
alone also happens with another camera, or with a file of good photos only.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

_BYTES = 2048  # with the rest of the config, this fits into the name of a TensorRT plan
_NEGLIGIBLE_ENERGY, _LOW_ENERGY, _HIGH_ENERGY = 0.05, 0.25, 3
_FOREIGN_MARGIN = 0.5
_STRONG_DIRECTIONS = 3
_MIN_MEAN_NORM = 0.25
_MEAN_NORM_RATIO = 1.5
_MANY_PEOPLE = 20


@dataclass(frozen=True, eq=False)
class RowSketch:
    """The mean and some principal directions of an extractor's unit rows."""

    mean: Rows  # [D]
    directions: Rows  # [k, D] unit vectors
    energy: float = 1.0  # of those directions, in the same extractor's rows of other people

    @classmethod
    def measure(cls, rows: Rows, held_out: Rows) -> RowSketch | None:
        """Returns a sketch of `rows` [N, D], or None if it doesn't describe `held_out`, the rows of other people."""
        units, others = _unit(rows), _unit(held_out)
        dim = rows.shape[1]
        count = max(min(_BYTES // dim - 1, dim // 8), 1)
        by_rising_energy = np.linalg.eigh(units.T @ units)[1].T

        def sketch_of(directions: Rows) -> RowSketch:
            rounded = cls.decode(cls(units.mean(0), directions).encode(), dim)
            return replace(rounded, energy=rounded._energy_of(others))

        if (weak := sketch_of(by_rising_energy[:count])).energy <= _LOW_ENERGY:
            return weak
        strong = sketch_of(by_rising_energy[-min(count, _STRONG_DIRECTIONS) :])
        has_mean = np.linalg.norm(strong.mean) >= _MIN_MEAN_NORM and strong._is_related(others.mean(0))
        return strong if has_mean and strong.energy >= _HIGH_ENERGY else None

    def rules_out(self, rows: Rows, people: int) -> bool:
        """Returns whether `rows` [N, D], which show at least so many `people`, are plainly another extractor's."""
        # A few faces can look foreign by chance, unless the directions have almost no energy.
        if not len(rows) or (people < _MANY_PEOPLE and self.energy > _NEGLIGIBLE_ENERGY):
            return False
        units = _unit(rows)
        if self._is_related(mean := units.mean(0)):
            return False
        if self.energy < 1:
            return self._energy_of(units) >= self.energy + _FOREIGN_MARGIN
        # Good photos lack the strong directions of poor ones too, and a camera can shift their mean. So the rows must
        # also be about as far from isotropic as the training rows, both in their mean and around it.
        ratio = np.linalg.norm(mean) / np.linalg.norm(self.mean)
        if not (1 / _MEAN_NORM_RATIO <= ratio <= _MEAN_NORM_RATIO and self._energy_of(units) <= self.energy**0.25):
            return False
        largest_variances = np.linalg.eigvalsh(np.cov(units, rowvar=False))[-len(self.directions) :]
        return bool(largest_variances.mean() * len(mean) >= self.energy / 3)

    def encode(self) -> str:
        """Returns base64 of the mean's norm and `energy` as float16, then of the mean and directions as int8."""
        vectors = np.vstack([self.mean, self.directions])
        codes = np.rint(127 * vectors / np.maximum(np.abs(vectors).max(1, keepdims=True), 1e-30))
        scalars = np.array([np.linalg.norm(self.mean), self.energy], "<f2")
        return base64.b64encode(scalars.tobytes() + codes.astype(np.int8).tobytes()).decode()

    @classmethod
    def decode(cls, text: str, dim: int) -> RowSketch:
        """Reads what `encode` wrote, and raises ValueError for anything else."""
        stored = base64.b64decode(text, validate=True)
        mean_norm, energy = np.frombuffer(stored, "<f2", 2).tolist()
        vectors = _unit(np.frombuffer(stored, np.int8, offset=4).reshape(-1, dim).astype(np.float64))
        if len(vectors) < 2:
            raise ValueError("no directions")
        return cls(vectors[0] * mean_norm, vectors[1:], energy)

    def _energy_of(self, units: Rows) -> float:
        return float(np.square(units @ self.directions.T).mean() * len(self.mean))

    def _is_related(self, mean: Rows) -> bool:
        """Returns whether the two means are more nearly parallel than random directions (cosine about 1 / sqrt(D))."""
        return bool(abs(_unit(mean) @ _unit(self.mean)) > min(3.5 / len(mean) ** 0.5, 0.5))


def _unit(vectors: Rows) -> Rows:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30))
