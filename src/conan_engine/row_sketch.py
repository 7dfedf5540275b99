"""A small summary of the training rows, by which a file of another extractor's rows can be recognised.

It holds two things that depend on the extractor far more than on the camera or the people:

- The mean of the unit rows. Another extractor's mean is unrelated to it.
- A few *quiet directions*, which the extractor's rows barely use. Another extractor's rows use them as much as any.

Rows are refused only if both say so, as a file of good photos alone can have an unrelated mean too. An extractor that
uses all of its dimensions evenly has no quiet directions. For it, the mean must be unrelated yet about as long, in a
file of so many people that it can't be just their faces.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]

_BYTES = 2048  # with the rest of the config, this fits into the name of a TensorRT plan
# A direction's use is the mean square of the unit rows along it, times D: 1 for a random direction.
_QUIET_USE, _FOREIGN_USE = 0.05, 0.4
_LEAST_MEAN_NORM = 0.25
_MEAN_NORM_RATIO = 1.5
_MANY_PEOPLE = 20


@dataclass(frozen=True, eq=False)
class RowSketch:
    mean: Rows  # [D]
    quiet: Rows  # [k, D] unit vectors; k may be 0

    @classmethod
    def measure(cls, rows: Rows, held_out: Rows) -> RowSketch | None:
        """Sketches `rows` [N, D]. Only what also holds for `held_out`, other people's rows, is kept, if any."""
        units, dim = _unit(rows), rows.shape[1]
        count = max(min(_BYTES // dim - 1, dim // 8), 1)
        sketch = cls(units.mean(0), np.linalg.eigh(units.T @ units)[1].T[:count])
        sketch = cls.decode(sketch.encode(), dim)  # rounded as it will be stored
        if sketch._quiet_use(_unit(held_out)) <= _QUIET_USE:
            return sketch
        is_telling = np.linalg.norm(sketch.mean) >= _LEAST_MEAN_NORM and sketch._is_related(_unit(held_out).mean(0))
        return cls(sketch.mean, sketch.quiet[:0]) if is_telling else None

    def rules_out(self, rows: Rows, people: int) -> bool:
        """Whether `rows` [N, D], which show at least so many `people`, are plainly another extractor's."""
        if not len(rows):
            return False
        units = _unit(rows)
        if self._is_related(mean := units.mean(0)):
            return False
        if len(self.quiet):
            return self._quiet_use(units) >= _FOREIGN_USE
        ratio = float(np.linalg.norm(mean) / np.linalg.norm(self.mean))
        return people >= _MANY_PEOPLE and 1 / _MEAN_NORM_RATIO <= ratio <= _MEAN_NORM_RATIO

    def encode(self) -> str:
        """Base64 of one byte, 255 times the mean's norm, and then int8 [1 + k, D]: its direction and the quiet ones."""
        directions = np.vstack([self.mean, self.quiet])
        codes = np.rint(127 * directions / np.maximum(np.abs(directions).max(1, keepdims=True), 1e-30))
        norm = max(round(255 * float(np.linalg.norm(self.mean))), 1)
        return base64.b64encode(bytes([norm]) + codes.astype(np.int8).tobytes()).decode()

    @classmethod
    def decode(cls, text: str, dim: int) -> RowSketch:
        """The inverse of `encode`. Raises ValueError for anything else."""
        stored = base64.b64decode(text, validate=True)
        if len(stored) <= dim:
            raise ValueError("too short")
        directions = _unit(np.frombuffer(stored, np.int8, offset=1).reshape(-1, dim).astype(np.float64))
        return cls(directions[0] * stored[0] / 255, directions[1:])

    def _quiet_use(self, units: Rows) -> float:
        return float(np.square(units @ self.quiet.T).mean() * len(self.mean))

    def _is_related(self, mean: Rows) -> bool:
        """Whether the two means are closer than random directions would be, whose cosine is about 1 / sqrt(D)."""
        return bool(_unit(mean) @ _unit(self.mean) > min(3.5 / len(mean) ** 0.5, 0.5))


def _unit(vectors: Rows) -> Rows:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30))
