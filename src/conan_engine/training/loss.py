"""The losses: the paper's supervised contrastive loss (its equation 12), distillation, and one on intruders."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# By role: the cosine to an intruder that costs nothing. Some must be allowed, as unrelated vectors have some by chance.
_TOLERANCES = (0.1, 0.25)


class LabelledVectors(NamedTuple):
    """The vectors of B templates, with their labels."""

    vectors: Tensor  # [B, D]
    subjects: Tensor  # [B]
    roles: Tensor  # [B]

    def followed_by(self, other: LabelledVectors | None) -> LabelledVectors:
        return self if other is None else LabelledVectors(*map(torch.cat, zip(self, other, strict=True)))


def supervised_contrastive(
    batch: LabelledVectors, temperature: float, *, across_roles: bool = True, memory: LabelledVectors | None = None
) -> Tensor:
    """Returns the mean loss of the batch's templates that have a mate, or 0 if none has.

    Each is compared with all other templates of the batch and the memory, or only with those of the other role.
    """
    others = batch.followed_by(memory)
    groups = others.roles if across_roles else torch.arange(len(others.roles), device=others.roles.device)
    is_compared = groups[: len(batch.roles), None] != groups
    is_mate = (batch.subjects[:, None] == others.subjects) & is_compared
    logits = batch.vectors @ others.vectors.T / temperature
    log_denominator = logits.masked_fill(~is_compared, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True)
    mates = is_mate.sum(1)
    losses = torch.where(is_mate, log_denominator - logits, 0).sum(1) / mates.clamp(min=1)
    return losses.sum() / mates.count_nonzero().clamp(min=1)


def distillation(vectors: Tensor, targets: Tensor) -> Tensor:
    """Returns the mean cosine distance of unit vectors [B, K * D] from their targets [B, D], repeated K times."""
    parts = vectors.shape[1] // targets.shape[1]
    cosines: Tensor = torch.linalg.vecdot(vectors, targets.tile(parts)) / parts**0.5
    return 1 - cosines.mean()


def intrusion(vectors: Tensor, intruders: Tensor, roles: NDArray[np.int32]) -> Tensor:
    """Returns the mean amount by which a unit vector's cosine to its intruder's exceeds a tolerance."""
    cosines = torch.linalg.vecdot(vectors, intruders)
    excess: Tensor = (cosines - vectors.new_tensor(np.take(_TOLERANCES, roles))).relu()
    return excess.mean()
