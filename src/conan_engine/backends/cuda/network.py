"""CoNAN as a sequence of kernel launches on one ragged batch."""

import numpy as np
import torch
from torch import Tensor

from conan_engine.folding import Folded
from conan_kernels import STATISTICS
from conan_kernels.cuda.dense import DenseLayers
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import RaggedBatch


class Network:
    """A model's weights on one GPU. `folded` must have its values merged into the first layer."""

    def __init__(self, gpu: Gpu, folded: Folded, half: bool) -> None:
        config, attention = folded.config, folded.attention
        self._gpu = gpu
        self._config = config
        self._row_norm = folded.row_norm
        self._heads = config.heads if attention else 0
        arrays = (attention.tokens, attention.queries, attention.token_logits) if attention else ()
        self._attention = [torch.tensor(array, device=gpu.device) for array in arrays]
        # All six statistics are always computed, so an ablated summary picks its parts out of them.
        parts = [*range(self._heads), *(self._heads + index for index in folded.statistics)]
        self._parts = None if len(folded.statistics) == len(STATISTICS) else torch.tensor(parts, device=gpu.device)
        layers = [(layer.weight, layer.bias) for layer in folded.layers]
        is_half = [half and index not in config.float32_layers for index in range(len(layers))]
        self._mlp = DenseLayers(gpu, layers, config.negative_slope, is_half)
        self._probe = DenseLayers(gpu, [(folded.probe_weight, np.tile(folded.probe_bias, (2, 1)))], 1.0, half=[False])

    def __call__(self, batch: RaggedBatch, status: Tensor) -> None:
        """Writes `status` [B], and the vectors and weights where the table says. Doesn't wait for the GPU."""
        config = self._config
        count = len(batch)
        if self._heads:
            summary = batch.summarise(*self._attention)
        else:
            summary = self._gpu.empty(count, len(STATISTICS) * config.dim)
            batch.statistics(summary)
        statistics = summary[:, self._heads * config.dim :]
        if self._parts is not None:
            summary = summary.view(count, -1, config.dim).index_select(1, self._parts).flatten(1)
        pooled, states = batch.weigh(self._mlp(batch.table, summary), config.temperature, config.pool_unit_rows)
        batch.finish(statistics, pooled, self._probe(batch.table, pooled), states, status, self._row_norm)
