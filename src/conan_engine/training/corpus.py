"""The data of a run, checked and measured before the first batch."""

from __future__ import annotations

import hashlib
from functools import cached_property

import numpy as np

from conan_engine.data import Dataset
from conan_engine.data.aggregation import require_extractor
from conan_engine.errors import InputError
from conan_engine.row_sketch import RowSketch
from conan_engine.training.geometry import Geometry
from conan_engine.training.sampling import Sampler, hold_out, mated_people, sample, with_drawn_roles
from conan_engine.training.scaling import mean_row_norms, row_norm_bounds

_GEOMETRY_VALUES = 1 << 24
_SKETCH_ROWS = 8192


class Corpus:
    """Rows stay on disk. Templates with no usable face are left out."""

    def __init__(self, data: Dataset, val: Dataset | None, seed: int, check_extractor: bool = True) -> None:
        rng = np.random.default_rng(seed)
        data = _usable(data, rng)
        self.data, val = hold_out(data, rng) if val is None else (data, _usable(val, rng))
        data = self.data
        mated_people(data, "the training data", 2)
        self.validation = sample(val, "the validation data", rng)
        self._for_geometry = next(sample(data, "the training data", rng).chunks(_GEOMETRY_VALUES))[1]

        self._norms = mean_row_norms(data)
        self.scale = float(np.median(self._norms))
        self.row_sketch, self._check_extractor = _sketch(data), check_extractor
        self.norms = np.concatenate([self._norms, self.check(val, "validation")])
        self.sampler = Sampler(data)

    def check(self, other: Dataset, name: str) -> np.ndarray:
        """The mean row norms of `other`, which must be of the training rows' kind."""
        if other.dim != self.data.dim:
            raise InputError(f"the {name} rows have dimension {other.dim}, and the training rows {self.data.dim}")
        norms = mean_row_norms(other)
        low, high = row_norm_bounds(self._norms)
        if not low <= (scale := float(np.median(norms))) <= high:
            raise InputError(
                f"the {name} rows have a norm of about {scale:.3g}, and the training rows {self.scale:.3g}: "
                "both must come from one extractor, scaled alike"
            )
        if self._check_extractor:
            require_extractor(other, self.row_sketch, f"the {name} rows")
        return norms

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.measure(self._for_geometry, self.scale)

    @cached_property
    def digest(self) -> str:
        """It changes with the rows and with their labels."""
        parts = [self.norms]
        for dataset in (self.data, self.validation):
            parts += [dataset.row_indices, dataset.lengths, dataset.roles, dataset.people]
            parts += [] if dataset.media is None else [dataset.media]
        digest = hashlib.sha256()
        for part in parts:
            digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()


def _usable(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    if dataset.fingerprint is not None:
        raise InputError("the data holds vectors that are aggregated already, not an extractor's rows")
    dataset = dataset.with_faces().without_empty()
    return dataset if dataset.has_roles else with_drawn_roles(dataset, rng)


def _sketch(dataset: Dataset) -> str | None:
    """Measured on three quarters of the people, and confirmed on the others."""
    is_held_out = np.unique(dataset.people, return_inverse=True)[1] % 4 == 0
    rows, held_out = (
        dataset.select(np.flatnonzero(part)).sample_rows(_SKETCH_ROWS) for part in (~is_held_out, is_held_out)
    )
    sketch = RowSketch.measure(rows, held_out)
    return sketch.encode() if sketch else None
