"""The Multicolumn Network (Xie and Zisserman, BMVC 2018): a row's own quality, times its quality beside the rest."""

import torch
from torch import Tensor, nn

from conan_engine.training.batch import Batch
from conan_engine.training.geometry import Geometry
from conan_engine.training.method import Method
from conan_engine.training.settings import Settings

_RATE = 100.0
_BIAS_RATE = 200.0


class MCN(Method):
    def __init__(self, geometry: Geometry, settings: Settings, *, probe_layer: bool) -> None:
        """Near zero, which is mean pooling. Equal starts would keep the two qualities equal."""
        super().__init__(geometry, settings, probe_layer=probe_layer)
        self.gains_from_pooled_loss = probe_layer
        self.directions = nn.Parameter(torch.randn(3, geometry.dim) * 0.1)
        self.biases = nn.Parameter(torch.zeros(2))

    def relative_rate(self, name: str) -> float:
        return _BIAS_RATE if name == "biases" else _RATE

    def pool(self, batch: Batch) -> Tensor:
        directions = self.directions @ self.shaping
        own, beside = (batch.rows @ directions[:2].T - directions[:2] @ self.centre + self.biases).T
        visual = torch.sigmoid(own)
        of_mean = (batch.weighted_mean(visual) - self.centre) @ directions[2]
        content = torch.sigmoid(beside + of_mean[batch.template_of_row])
        return batch.weighted_mean(visual * content)
