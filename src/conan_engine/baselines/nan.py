"""The Neural Aggregation Network (Yang et al., CVPR 2017): two attention blocks, the second asked by the first."""

import torch
from torch import Tensor, nn

from conan_engine.training.batch import Batch
from conan_engine.training.geometry import Geometry
from conan_engine.training.method import Method
from conan_engine.training.settings import Settings

GAIN = 4.0
_BIAS_RATE = 30.0
_TRANSFER_RATE = 3.0


class NAN(Method):
    gains_from_pooled_loss = False

    def __init__(self, geometry: Geometry, settings: Settings, *, probe_layer: bool) -> None:
        """All zeros, which is mean pooling."""
        super().__init__(geometry, settings, probe_layer=probe_layer)
        self.query = nn.Parameter(torch.zeros(geometry.dim))
        self.transfer = nn.Linear(geometry.dim, geometry.dim)
        nn.init.zeros_(self.transfer.weight)
        nn.init.zeros_(self.transfer.bias)

    def relative_rate(self, name: str) -> float:
        return _TRANSFER_RATE if name == "transfer.weight" else _BIAS_RATE

    def pool(self, batch: Batch) -> Tensor:
        first = batch.pool(batch.rows, batch.softmax(batch.rows @ (GAIN * self.query @ self.shaping)))
        query = GAIN * torch.tanh(self.transfer(first - self.centre)) @ self.shaping
        return batch.pool(batch.rows, batch.softmax(batch.dot(batch.rows, query)))
