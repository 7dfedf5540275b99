"""A batch of templates without padding, and the per-template operations from which pooling methods are built."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from conan_engine.arguments import ROLES, row_mask
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.engine import statistics
from conan_kernels import STATISTICS
from conan_kernels.status import MIN_NORM


class PackedBatch:
    """B templates on a device, with their R rows concatenated and divided by `scale`."""

    def __init__(self, templates: Dataset, scale: float, device: torch.device) -> None:
        to_device = partial(torch.as_tensor, device=device)
        self.templates = templates
        self.rows = to_device(np.divide(templates.rows(), scale, dtype=np.float32))  # [R, D]
        self.template_of_row = to_device(templates.template_of_row)  # [R]
        self.roles = to_device(templates.roles.astype(np.int64))  # [B]
        self.is_probe = self.roles == ROLES.index("probe")
        self._starts = to_device(templates.offsets[:-1])
        self._mask = to_device(row_mask(templates.lengths, int(templates.lengths.max())))  # [B, longest]

    @cached_property
    def statistics(self) -> dict[str, Tensor]:
        """Returns the six statistics by name, each [B, D]. They need no gradient, so the engine computes them."""
        six = torch.as_tensor(statistics(self.rows, lengths=self.templates.lengths), device=self.rows.device)
        return dict(zip(STATISTICS, six.unbind(1), strict=True))

    @cached_property
    def unit_rows(self) -> Tensor:
        return F.normalize(self.rows, dim=1)

    def dot(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """Returns each row's dot product with its own template's vector: [R, D] and [B, D] -> [R]."""
        products: Tensor = torch.linalg.vecdot(rows, F.embedding(self.template_of_row, vectors))
        return products

    def softmax(self, logits: Tensor, extra_logit: Tensor | None = None) -> Tensor:
        """Takes the softmax of [R, ...] within each template. An `extra_logit` [B, ...] only joins the denominator."""
        padded = logits.new_full((*self._mask.shape, *logits.shape[1:]), -torch.inf)
        padded = padded.index_put((self._mask,), logits)
        if extra_logit is None:
            return padded.softmax(1)[self._mask]
        extended = torch.cat([extra_logit[:, None], padded], dim=1)
        return extended.softmax(1)[:, 1:][self._mask]

    def pool(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Returns each template's weighted sum: [R, D] and [R] -> [B, D]."""
        every_row = torch.arange(len(rows), device=rows.device)
        return F.embedding_bag(every_row, rows, self._starts, mode="sum", per_sample_weights=weights)

    def pool_by_context(self, contexts: Tensor, config: Config) -> Tensor:
        """Returns each template's sum under the weights that CoNAN takes from its context: [B, D] -> [B, D]."""
        weights = self.softmax(self.dot(self.unit_rows, F.normalize(contexts, dim=1)) / config.temperature)
        return self.pool(self.unit_rows if config.pool_unit_rows else self.rows, weights)

    def weighted_mean(self, weights: Tensor) -> Tensor:
        """Returns each template's mean row under non-negative weights: [R] -> [B, D]."""
        return self.pool(self.rows, weights) / self.sum(weights[:, None]).clamp(min=MIN_NORM)

    def sum(self, values: Tensor) -> Tensor:
        """Returns each template's sum: [R, K] -> [B, K]."""
        return self.pool(values, values.new_ones(len(values)))
