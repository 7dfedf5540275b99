"""The paper's equation 12, and its cross-batch memory."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Labelled(NamedTuple):
    vectors: Tensor  # [B, D]
    people: Tensor  # [B]
    roles: Tensor  # [B]

    def before(self, older: Labelled | None) -> Labelled:
        return self if older is None else Labelled(*map(torch.cat, zip(self, older, strict=True)))

    def newest(self, count: int) -> Labelled:
        """Without gradients, to be remembered."""
        return Labelled(*(part[:count].detach() for part in self))


def supervised_contrastive(
    batch: Labelled, temperature: float, *, across_roles: bool = True, memory: Labelled | None = None
) -> Tensor:
    """The mean over the batch's templates that have a mate; 0 if none has.

    Each is compared with all others of the batch and the memory or, as in a search, with those of the other role.
    """
    others = batch.before(memory)
    kinds = others.roles if across_roles else torch.arange(len(others.roles), device=others.roles.device)
    is_compared = kinds[: len(batch.roles), None] != kinds
    is_mate = (batch.people[:, None] == others.people) & is_compared
    logits = batch.vectors @ others.vectors.T / temperature
    surprise = logits.masked_fill(~is_compared, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True) - logits
    mates = is_mate.sum(1)
    losses = torch.where(is_mate, surprise, 0).sum(1) / mates.clamp(min=1)
    return losses.sum() / mates.count_nonzero().clamp(min=1)
