"""A method with everything that changes while it learns."""

from __future__ import annotations

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conan_engine.arguments import Integers
from conan_engine.data import Dataset
from conan_engine.training.batch import Batch
from conan_engine.training.loss import Labelled, supervised_contrastive
from conan_engine.training.method import Method
from conan_engine.training.settings import Settings

_CHUNK_VALUES = 1 << 22
_NEWEST_SHARE = 0.1


class Learner:
    """What is validated and kept is `average`, a running mean of the weights that Adam visits."""

    def __init__(self, method: Method, settings: Settings, scale: float, device: torch.device) -> None:
        self._settings, self._scale, self._device = settings, scale, device
        self._method = method.to(device)
        self._optimiser = method.optimiser()
        self._memory: Labelled | None = None
        self.average = deepcopy(method).requires_grad_(False).eval()
        self._best: dict[str, Tensor] = {}

    def step(self, templates: Dataset, people: Integers) -> None:
        """`people` [B] numbers the subjects alike in every batch."""
        settings = self._settings
        rows = Batch(templates, self._scale, self._device)
        pooled = self._method.pool(rows)
        batch = self._labelled(self._method.finish(pooled, rows), people, templates)
        loss = supervised_contrastive(
            batch, settings.loss_temperature, across_roles=settings.across_roles, memory=self._memory
        )
        if self._method.gains_from_pooled_loss:
            # Normalising and the probe layer both hide false detections from the loss, so the weights would keep them.
            bare = batch._replace(vectors=pooled.flatten(1) / math.sqrt(pooled[0].numel() / templates.dim))
            loss += settings.pooled_loss * supervised_contrastive(bare, settings.loss_temperature, across_roles=False)
        self._optimiser.zero_grad()
        torch.autograd.backward(loss + self._method.penalty())
        self._optimiser.step()
        self._memory = batch.before(self._memory).newest(settings.memory)
        for mean, newest in zip(self.average.parameters(), self._method.parameters(), strict=True):
            mean.lerp_(newest.detach(), _NEWEST_SHARE)

    def validate(self, val: Dataset) -> float:
        """The loss between probes and gallery templates. It moves smoothly, where TAR on a few people jumps."""
        found = self._labelled(self.vectors(val), val.people, val)
        return float(supervised_contrastive(found, self._settings.loss_temperature))

    def vectors(self, templates: Dataset) -> Tensor:
        """[T, width], on the CPU. A template with no rows gets zeros."""
        chunks = templates.without_empty().chunks(_CHUNK_VALUES)
        found = torch.cat([self.average(Batch(chunk, self._scale, self._device)).cpu() for _, chunk in chunks])
        places = torch.from_numpy(np.flatnonzero(templates.lengths))
        return found.new_zeros(len(templates), found.shape[1]).index_copy_(0, places, found)

    def keep_as_best(self) -> None:
        self._best = deepcopy(self.average.state_dict())

    def return_to_best(self) -> None:
        self.average.load_state_dict(self._best)

    def state(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        return parts | {"best": self._best, "memory": self._memory and tuple(self._memory)}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._best = state["best"]
        self._memory = state["memory"] and Labelled(*(part.to(self._device) for part in state["memory"]))

    def _parts(self) -> dict[str, Any]:
        return {"method": self._method, "average": self.average, "optimiser": self._optimiser}

    def _labelled(self, vectors: Tensor, people: Integers, templates: Dataset) -> Labelled:
        return Labelled(*(torch.as_tensor(part, device=self._device) for part in (vectors, people, templates.roles)))
