"""The paper's equation 12."""

import torch
from torch import Tensor


def supervised_contrastive(vectors: Tensor, people: Tensor, temperature: float, roles: Tensor | None = None) -> Tensor:
    """The mean over the templates that have a mate, for unit `vectors` [B, D] of `people` [B]; 0 if none has.

    Each template is compared with all others, or given `roles` [B], with those of the other role, as in a search.
    """
    kinds = torch.arange(len(people), device=people.device) if roles is None else roles
    is_compared = kinds[:, None] != kinds
    is_mate = (people[:, None] == people) & is_compared
    logits = vectors @ vectors.T / temperature
    surprise = logits.masked_fill(~is_compared, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True) - logits
    mates = is_mate.sum(1)
    losses = torch.where(is_mate, surprise, 0).sum(1) / mates.clamp(min=1)
    return losses.sum() / mates.count_nonzero().clamp(min=1)
