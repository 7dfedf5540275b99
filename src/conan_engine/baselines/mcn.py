"""The Multicolumn Network (Xie and Zisserman, BMVC 2018)."""

import torch
from torch import Tensor, nn

from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method, RowPCA
from conan_engine.training.settings import Settings

_LR_SCALE = 100.0
_BIAS_LR_SCALE = 200.0


class MCN(Method):
    """Weights a row by its visual quality, times its content quality given the mean. It starts near mean pooling."""

    def __init__(self, pca: RowPCA, settings: Settings, *, probe_layer: bool) -> None:
        super().__init__(pca, settings, probe_layer=probe_layer)
        self.uses_pooled_loss = probe_layer
        self.directions = nn.Parameter(torch.randn(3, pca.dim) * 0.1)  # zeros would keep the two qualities equal
        self.biases = nn.Parameter(torch.zeros(2))

    def lr_scale(self, name: str) -> float:
        return _BIAS_LR_SCALE if name == "biases" else _LR_SCALE

    def pool(self, batch: PackedBatch) -> Tensor:
        directions = self.directions @ self.preconditioner
        logits = batch.rows @ directions[:2].T - directions[:2] @ self.centre + self.biases
        visual_logit, content_logit = logits.T
        visual = torch.sigmoid(visual_logit)
        mean_logit = (batch.weighted_mean(visual) - self.centre) @ directions[2]
        content = torch.sigmoid(content_logit + mean_logit[batch.template_of_row])
        return batch.weighted_mean(visual * content)
