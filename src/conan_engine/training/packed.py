"""The network of `conan_engine.model` on many templates at once, with no padded rows and no key or value per row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from conan_engine.engine import statistics
from conan_engine.model import CoNAN
from conan_engine.templates import ROLES, Integers, present
from conan_kernels import STATISTICS


@dataclass(frozen=True, eq=False)
class Batch:
    """B templates of R rows in all. The longest has N."""

    rows: Tensor  # [R, D]
    owners: Tensor  # [R]: each row's template
    starts: Tensor  # [B]: each template's first row
    present: Tensor  # [B, N]
    roles: Tensor  # [B]
    statistics: Tensor  # [B, 6, D]; they need no gradient, so the engine's kernels make them

    @classmethod
    def pack(
        cls, rows: NDArray[np.float32], lengths: Integers, roles: NDArray[np.int32], device: torch.device
    ) -> Batch:
        owners = np.repeat(np.arange(len(lengths)), lengths)
        starts, mask = np.cumsum(lengths) - lengths, present(lengths, int(lengths.max()))
        on_device = torch.as_tensor(rows, device=device)
        arrays = (on_device, owners, starts, mask, roles.astype(np.int64), statistics(on_device, lengths=lengths))
        return cls(*(torch.as_tensor(array, device=device) for array in arrays))

    def padded(self, logits: Tensor) -> Tensor:
        """[R, ...] -> [B, N, ...], with -inf where there is no row."""
        empty = logits.new_full((*self.present.shape, *logits.shape[1:]), -torch.inf)
        return empty.index_put((self.present,), logits)

    def pool(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[R, D] and [R] -> each template's weighted sum, [B, D]."""
        every_row = torch.arange(len(rows), device=rows.device)
        return F.embedding_bag(every_row, rows, self.starts, mode="sum", per_sample_weights=weights)


def forward(model: CoNAN, batch: Batch) -> tuple[Tensor, Tensor]:
    """Unit vectors [B, D] and weights [R]."""
    config = model.config
    parts = dict(zip(STATISTICS, batch.statistics.unbind(1), strict=True))
    parts["token"] = F.embedding(batch.roles, model.tokens)
    if "attention" in config.summary:
        parts["attention"] = _attend(model, batch, parts["token"])
    summary = torch.cat([parts[name] for name in config.summary], dim=1)
    context = F.normalize(model.context(summary), dim=1)

    unit_rows = F.normalize(batch.rows, dim=1)
    cosines = torch.linalg.vecdot(unit_rows, F.embedding(batch.owners, context))
    weights = batch.padded(cosines / config.temperature).softmax(1)[batch.present]
    pooled = batch.pool(unit_rows if config.pool_unit_rows else batch.rows, weights)
    is_probe = batch.roles[:, None] == ROLES.index("probe")
    return F.normalize(torch.where(is_probe, model.probe(pooled), pooled), dim=1), weights


def _attend(model: CoNAN, batch: Batch, tokens: Tensor) -> Tensor:
    """[B, D], by the algebra of `conan_engine.folding`, here with gradients. `tokens` [B, D] has each template's."""
    dim, heads = model.config.dim, model.config.heads
    to_query, to_key, to_value = model.attention.in_proj_weight.view(3, heads, -1, dim)
    query_bias, _, value_bias = model.attention.in_proj_bias.view(3, heads, -1)
    query = torch.einsum("hcd,rd->rhc", to_query, model.tokens) + query_bias
    queries = torch.einsum("rhc,hcd->rhd", query, to_key) / (dim // heads) ** 0.5

    def logits(rows: Tensor, roles: Tensor) -> Tensor:
        first, second = torch.einsum("nd,rhd->rnh", rows, queries)
        return torch.where(roles[:, None] == 0, first, second)

    of_rows = batch.padded(logits(batch.rows, batch.roles[batch.owners]))
    shares = torch.cat([logits(tokens, batch.roles)[:, None], of_rows], dim=1).softmax(1)
    pooled = torch.stack([batch.pool(batch.rows, head) for head in shares[:, 1:][batch.present].T], dim=1)
    pooled = pooled + shares[:, 0, :, None] * tokens[:, None]
    attended: Tensor = model.attention.out_proj(
        (torch.einsum("bhd,hcd->bhc", pooled, to_value) + value_bias).flatten(1)
    )
    return attended
