"""The two pooling methods without parameters, as modules, so that a probe layer can be trained after them."""

import torch
from torch import Tensor

from conan_engine.evaluation.vectors import media_weights
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method


class MeanPooling(Method):
    """The mean of the rows."""

    def pool(self, batch: PackedBatch) -> Tensor:
        return batch.statistics["mean"]


class MediaPooling(Method):
    """The mean within each medium, and then over the media."""

    def pool(self, batch: PackedBatch) -> Tensor:
        weights = torch.as_tensor(media_weights(batch.templates), dtype=torch.float32, device=batch.rows.device)
        return batch.weighted_mean(weights)
