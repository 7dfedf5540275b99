"""What the training loop needs of a way to pool rows."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.training.batch import Batch
from conan_engine.training.geometry import Geometry
from conan_engine.training.settings import Settings

_TUNED_WIDTH = 256


class Method(nn.Module):
    """A subclass pools. The probe layer, its start and its rate are the same for all."""

    centre: Tensor
    shaping: Tensor
    gains_from_pooled_loss = True

    def __init__(self, geometry: Geometry, settings: Settings, *, probe_layer: bool = True) -> None:
        super().__init__()
        self.register_buffer("centre", geometry.centre.clone())
        self.register_buffer("shaping", geometry.shaping())
        self._probe_rate = settings.probe_learning_rate * geometry.pace**2
        self._rate = settings.learning_rate
        self.probe = nn.Linear(geometry.dim, geometry.dim) if probe_layer else None
        if self.probe is not None:
            self.probe.load_state_dict(
                {"weight": geometry.whitening(settings.whitening), "bias": torch.zeros(geometry.dim)}
            )

    def pool(self, batch: Batch) -> Tensor:
        """[B, D]; or [B, K, D], whose K parts are joined into one longer vector."""
        raise NotImplementedError

    def relative_rate(self, name: str) -> float:
        """The learning rate of the parameter of that name, as a multiple of the setting."""
        return 1

    def penalty(self) -> Tensor | float:
        """Added to the loss."""
        return 0

    def forward(self, batch: Batch) -> Tensor:
        """A unit vector for each template."""
        return self.finish(self.pool(batch), batch)

    def finish(self, pooled: Tensor, batch: Batch) -> Tensor:
        """What `pool` gave, through the probe layer and normalised."""
        pooled = pooled.view(len(batch.roles), -1, len(self.centre))
        if self.probe is not None:
            pooled = torch.where(batch.is_probe[:, None, None], self.probe(pooled - self.centre), pooled)
        return F.normalize(pooled.flatten(1), dim=1)

    def optimiser(self) -> torch.optim.Adam:
        groups: dict[float, list[Tensor]] = {}
        for name, tensor in self.named_parameters():
            rate = self._probe_rate if name.startswith("probe.") else self._rate * self.relative_rate(name)
            groups.setdefault(rate, []).append(tensor)
        return torch.optim.Adam([{"params": group, "lr": rate} for rate, group in groups.items()], fused=True)


def mlp_rate(tensor: Tensor) -> float:
    """A layer with more inputs moves each weight less, so that one learning rate suits every width."""
    return _TUNED_WIDTH / tensor.shape[1] if tensor.dim() == 2 else 1


def dropout(values: Tensor, share: float, training: bool) -> Tensor:
    """Drawn on the CPU, whose generator the loop seeds, whatever the device."""
    return values * (torch.rand(values.shape) >= share).to(values.device) / (1 - share) if training else values
