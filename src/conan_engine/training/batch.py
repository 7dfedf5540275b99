"""Many templates on a device, with no padded rows."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from conan_engine.arguments import ROLES, present
from conan_engine.data import Dataset
from conan_engine.engine import statistics
from conan_kernels import STATISTICS
from conan_kernels.status import MIN_NORM


class Batch:
    """B templates of R rows in all, divided by `scale`. The longest has N."""

    def __init__(self, templates: Dataset, scale: float, device: torch.device) -> None:
        def put(array: object) -> Tensor:
            return torch.as_tensor(array, device=device)

        self.templates = templates
        self.rows = put(np.divide(templates.rows(), scale, dtype=np.float32))  # [R, D]
        self.template_of_row = put(templates.template_of_row)  # [R]: each row's template
        self.roles = put(templates.roles.astype(np.int64))  # [B]
        self.is_probe = self.roles == ROLES.index("probe")
        self._starts = put(templates.offsets[:-1])
        self._present = put(present(templates.lengths, int(templates.lengths.max())))  # [B, N]

    @cached_property
    def statistics(self) -> dict[str, Tensor]:
        """Six times [B, D]. They need no gradient, so the engine's kernels make them."""
        six = torch.as_tensor(statistics(self.rows, lengths=self.templates.lengths), device=self.rows.device)
        return dict(zip(STATISTICS, six.unbind(1), strict=True))

    @cached_property
    def unit_rows(self) -> Tensor:
        return F.normalize(self.rows, dim=1)

    def dot(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """[R, D] and [B, D] -> [R]: each row with its own template's vector."""
        products: Tensor = torch.linalg.vecdot(rows, F.embedding(self.template_of_row, vectors))
        return products

    def softmax(self, logits: Tensor, rival: Tensor | None = None) -> Tensor:
        """[R, ...] -> [R, ...], within each template. A `rival` [B, ...] is one more logit, whose share is left out."""
        padded = logits.new_full((*self._present.shape, *logits.shape[1:]), -torch.inf)
        padded = padded.index_put((self._present,), logits)
        if rival is None:
            return padded.softmax(1)[self._present]
        return torch.cat([rival[:, None], padded], dim=1).softmax(1)[:, 1:][self._present]

    def pool(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[R, D] and [R] -> each template's weighted sum, [B, D]."""
        every_row = torch.arange(len(rows), device=rows.device)
        return F.embedding_bag(every_row, rows, self._starts, mode="sum", per_sample_weights=weights)

    def weighted_mean(self, shares: Tensor) -> Tensor:
        """[R], none negative -> the mean of each template's rows under them, [B, D]."""
        return self.pool(self.rows, shares) / self.total(shares[:, None]).clamp(min=MIN_NORM)

    def total(self, values: Tensor) -> Tensor:
        """[R, K] -> each template's sum, [B, K]."""
        return self.pool(values, values.new_ones(len(values)))
