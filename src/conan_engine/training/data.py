"""The training and validation data of a run, checked and measured before the first batch."""

import hashlib
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.data.extractor import require_extractor, require_one_extractor
from conan_engine.errors import Cause, InputError, TemplateError
from conan_engine.row_sketch import RowSketch
from conan_engine.training.method import RowPCA
from conan_engine.training.mixing import MixedBatch, mix
from conan_engine.training.sampling import Sampler, hold_out, mated_subjects, sample, with_random_roles
from conan_engine.training.settings import Settings
from conan_kernels.status import MAX_MAGNITUDE

_PCA_VALUES = 1 << 24
_SKETCH_ROWS = 8192
_ROW_NORM_MARGIN = 1.5  # under 2, so that a model whose training rows had a norm of 2 refuses unit rows


class TrainingData:
    """The data of a run, without the templates that have no usable face. The rows stay on disk.

    Training sees the rows divided by `scale`, their typical norm, so that one set of defaults suits every extractor.
    """

    def __init__(self, data: Dataset, val: Dataset | None, seed: int, check_extractor: bool = True) -> None:
        rng = np.random.default_rng(seed)
        data = _usable(data, rng)
        data, val = hold_out(data, rng) if val is None else (data, _usable(val, rng))
        mated_subjects(data, "the training data")
        self.training, self._check_extractor = data, check_extractor
        self._hashes = {"the training rows": data.extractor_hash, "the validation rows": val.extractor_hash}
        self.validation = sample(val, "the validation data", rng)
        self._training_norms = _mean_row_norms(data)
        self.scale = float(np.median(self._training_norms))
        self.row_sketch, self.extractor_hash = _sketch(data), data.extractor_hash
        self._norms = np.concatenate([self._training_norms, self.check(val, "validation")])
        self._prepare_batches(rng)

    def _prepare_batches(self, rng: np.random.Generator) -> None:
        _, for_pca = next(sample(self.training, "the training data", rng).chunks(_PCA_VALUES))
        self.pca = RowPCA(for_pca, self.scale)
        self.sampler = Sampler(self.training)

    def transformed(self, transform: Callable[[Dataset], Dataset], rng: np.random.Generator) -> Self:
        """Returns a copy whose training and validation templates have been through `transform`. `scale` stays."""
        other = copy(self)
        other.training, other.validation = transform(self.training), transform(self.validation)
        other._prepare_batches(rng)
        return other

    def batch(self, number: int, settings: Settings) -> MixedBatch:
        """Draws a run's batch of this number, and adds close-ups and intruders to it."""
        rng = np.random.default_rng([settings.seed, 2, number])
        subjects = self.sampler.subjects(number, settings)
        drawn = self.sampler.draw(subjects, rng, settings.least_kept, settings.composed)
        return mix(*drawn, settings, self.pca.sharpness.numpy(), rng)

    def check(self, other: Dataset, name: str) -> NDArray[np.float64]:
        """Refuses data that is unlike the training rows, and returns its templates' mean row norms."""
        if other.dim != self.training.dim:
            raise InputError(f"the {name} rows have dimension {other.dim}, and the training rows {self.training.dim}")
        if self._check_extractor:
            require_one_extractor({f"the {name} rows": other.extractor_hash, **self._hashes})
        norms = _mean_row_norms(other)
        low, high = _row_norm_range(self._training_norms)
        if not low <= (scale := float(np.median(norms))) <= high:
            raise InputError(
                f"the {name} rows have a norm of about {scale:.3g}, and the training rows {self.scale:.3g}: "
                "both must come from one extractor, scaled alike"
            )
        if self._check_extractor:
            require_extractor(other, self, f"the {name} rows")
        return norms

    def checkpoint_config(self, settings: Settings, start: Config | None) -> Config:
        """Returns the config to train: a new one, or for fine-tuning `start`, which must suit this data."""
        dim = self.training.dim
        low, high = _row_norm_range(self._norms)
        sketch, digest = self.row_sketch, self.extractor_hash
        if start is None:
            return replace(settings.config(dim), row_norm=(low, high), row_sketch=sketch, extractor_hash=digest)
        if self._check_extractor:
            require_one_extractor({**self._hashes, "the checkpoint to start from": start.extractor_hash})
        if start.dim != dim:
            raise InputError(f"the rows have dimension {dim}, and the checkpoint to start from {start.dim}")
        if start.row_norm:
            start_low, start_high = start.row_norm
            if not start_low <= self.scale <= start_high:
                raise InputError(
                    f"the rows have a norm of about {self.scale:.3g}, and the checkpoint to start from takes "
                    f"{start_low:g} to {start_high:g}: both must come from one extractor, scaled alike"
                )
            low, high = min(low, start_low), max(high, start_high)
        if self._check_extractor:  # unchecked rows may be another extractor's
            require_extractor(self.training, start)
            sketch, digest = start.row_sketch or sketch, start.extractor_hash or digest
        extractor = settings.extractor or start.extractor
        return replace(start, extractor=extractor, row_norm=(low, high), row_sketch=sketch, extractor_hash=digest)

    def digest(self) -> str:
        """Returns a hash that changes with the rows and with their labels."""
        digest = hashlib.sha256(self._norms.data)
        for dataset in (self.training, self.validation):
            for part in (dataset.row_indices, dataset.lengths, dataset.roles, dataset.people, dataset.media):
                if part is not None:
                    digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()


def _usable(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Returns the templates that have a face, with random roles if they have none."""
    if dataset.fingerprint is not None:
        raise InputError("the data holds vectors that are aggregated already, not an extractor's rows")
    dataset = dataset.with_faces().without_empty()
    return dataset if dataset.has_roles else with_random_roles(dataset, rng)


def _mean_row_norms(dataset: Dataset) -> NDArray[np.float64]:
    """Returns each template's mean row norm, [T]. The same pass refuses the values that an engine would."""
    norms = np.empty(len(dataset))
    for span, chunk in dataset.chunks():
        rows = chunk.rows().astype(np.float64)
        is_valid = np.maximum(rows.max(1), -rows.min(1)) <= MAX_MAGNITUDE
        if not is_valid.all():
            raise TemplateError(str(chunk.template_ids[chunk.template_of_row[is_valid.argmin()]]), Cause.MAGNITUDE)
        row_norms = np.sqrt(np.vecdot(rows, rows))
        norms[span] = np.add.reduceat(row_norms, chunk.offsets[:-1]) / chunk.lengths
    return norms


def _row_norm_range(norms: NDArray[np.float64]) -> tuple[float, float]:
    """Returns the range of these norms, widened by the margin and rounded to three digits."""
    return float(f"{norms.min() / _ROW_NORM_MARGIN:.3g}"), float(f"{norms.max() * _ROW_NORM_MARGIN:.3g}")


def _sketch(dataset: Dataset) -> str | None:
    """Returns the encoded row sketch, measured on three quarters of the subjects and confirmed on the others."""
    is_held_out = dataset.people % 4 == 0
    rows = dataset.select(np.flatnonzero(~is_held_out)).sample_rows(_SKETCH_ROWS)
    held_out = dataset.select(np.flatnonzero(is_held_out)).sample_rows(_SKETCH_ROWS)
    sketch = RowSketch.measure(rows, held_out)
    return sketch.encode() if sketch else None
