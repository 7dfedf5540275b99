"""The Neural Aggregation Network (Yang et al., CVPR 2017)."""

import torch
from torch import Tensor, nn

from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method, RowPCA
from conan_engine.training.settings import Settings

GAIN = 4.0
_LR_SCALE = 30.0
_TRANSFER_LR_SCALE = 3.0


class NAN(Method):
    """Two attention blocks, the first of which gives the second its query. It starts as mean pooling."""

    uses_pooled_loss = False

    def __init__(self, pca: RowPCA, settings: Settings, *, probe_layer: bool) -> None:
        super().__init__(pca, settings, probe_layer=probe_layer)
        self.query = nn.Parameter(torch.zeros(pca.dim))
        self.transfer = nn.Linear(pca.dim, pca.dim)
        nn.init.zeros_(self.transfer.weight)
        nn.init.zeros_(self.transfer.bias)

    def lr_scale(self, name: str) -> float:
        return _TRANSFER_LR_SCALE if name == "transfer.weight" else _LR_SCALE

    def pool(self, batch: PackedBatch) -> Tensor:
        query = GAIN * self.query @ self.preconditioner
        first = batch.pool(batch.rows, batch.softmax(batch.rows @ query))
        query = GAIN * torch.tanh(self.transfer(first - self.centre)) @ self.preconditioner
        return batch.pool(batch.rows, batch.softmax(batch.dot(batch.rows, query)))
