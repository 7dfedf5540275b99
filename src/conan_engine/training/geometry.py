"""What the rows show before any learning. Every trained method starts from it, CoNAN and the baselines alike."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from conan_engine.data import Dataset
from conan_engine.training.batch import Batch

_POWER = 0.25
_FLOOR = 0.01
_TUNED_DIM = 512


@dataclass(frozen=True, eq=False)
class Geometry:
    """The rows of one probe template differ in quality and in noise, but not in who they show.

    So the directions in which they spread are those to read weights from, and those to trust least in a match.
    """

    sample: Batch
    centre: Tensor  # [D]: the mean probe row
    axes: Tensor  # [D, D]: as columns, by rising spread
    spreads: Tensor  # [D]: the variance within a probe template along each axis, about 1 for a typical one

    @classmethod
    def measure(cls, templates: Dataset, scale: float) -> Geometry:
        sample = Batch(templates, scale, torch.device("cpu"))
        is_probe = sample.is_probe[sample.template_of_row]
        offsets = (sample.rows - sample.statistics["mean"][sample.template_of_row])[is_probe]
        variances, axes = torch.linalg.eigh((offsets.T @ offsets).double())
        # The term added makes all axes equal where every template is a single row.
        shares = F.normalize(variances.clamp(min=0) + 1e-12, p=1, dim=0)
        # Many extractors fill only a part of their D dimensions: this counts the ones in use.
        used = torch.special.entr(shares).sum().exp()
        return cls(sample, sample.rows[is_probe].mean(0), axes.float(), (shares * used).float())

    @property
    def dim(self) -> int:
        return len(self.centre)

    @property
    def pace(self) -> float:
        """Adam moves each of a vector's D numbers alike. Times this, the vector moves as far at any D."""
        return float((_TUNED_DIM / self.dim) ** 0.5)

    def shaping(self) -> Tensor:
        """[D, D], symmetric. A direction that scores rows is learnt through it, so fastest where rows differ."""
        return self._along((self.spreads + _FLOOR) ** _POWER) * self.pace

    def whitening(self, strength: float) -> Tensor:
        """[D, D], symmetric: it shrinks the noisy directions. Strength 0 gives the identity."""
        return torch.eye(self.dim) + self._along((1 + strength * self.spreads) ** -0.5 - 1)

    def _along(self, factors: Tensor) -> Tensor:
        return self.axes * factors @ self.axes.T
