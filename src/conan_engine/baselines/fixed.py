"""The methods without parameters. Each names the function, `untrained`, that stands for it without a probe layer."""

import torch
from torch import Tensor

from conan_engine.evaluation.vectors import mean_pooling, media_pooling, media_weights
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method


class MeanPooling(Method):
    """The mean of the rows."""

    untrained = mean_pooling

    def pool(self, batch: PackedBatch) -> Tensor:
        return batch.statistics["mean"]


class MediaPooling(Method):
    """The mean within each medium, and then over the media."""

    untrained = media_pooling

    def pool(self, batch: PackedBatch) -> Tensor:
        weights = torch.as_tensor(media_weights(batch.templates), dtype=torch.float32, device=batch.rows.device)
        return batch.weighted_mean(weights)
