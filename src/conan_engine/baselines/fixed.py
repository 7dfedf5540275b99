"""The two poolings that learn nothing themselves, so that a probe layer can be trained behind them."""

import torch
from torch import Tensor

from conan_engine.evaluation.baselines import media_shares
from conan_engine.training.batch import Batch
from conan_engine.training.method import Method


class MeanPooling(Method):
    def pool(self, batch: Batch) -> Tensor:
        return batch.statistics["mean"]


class MediaPooling(Method):
    def pool(self, batch: Batch) -> Tensor:
        shares = torch.as_tensor(media_shares(batch.templates), dtype=torch.float32, device=batch.rows.device)
        return batch.weighted_mean(shares)
