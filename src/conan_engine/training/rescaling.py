"""Changes of scale within a checkpoint that leave its vectors as they are."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from conan_engine.checkpoint import Checkpoint
from conan_engine.data import Dataset
from conan_engine.model import CoNAN
from conan_engine.training.attention import attention_values, summarise
from conan_engine.training.batch import PackedBatch

_SIZE_FLOOR = 0.1


def for_scaled_rows(checkpoint: Checkpoint, scale: float) -> Checkpoint:
    """Returns a checkpoint that gives for `scale * rows` what this one gives for `rows`."""
    config = checkpoint.config
    # The whole summary grows with the rows, so that its parts stay of similar size for a reduced precision.
    powers = np.repeat([2 if part == "var" else 1 for part in config.summary], config.dim)
    factors = {
        "tokens": scale,
        "attention.in_proj_weight": np.repeat([1 / scale, 1 / scale, 1], config.dim)[:, None],
        "attention.in_proj_bias": np.repeat([1, 1, scale], config.dim),
        "attention.out_proj.bias": scale,
        "mlp.0.weight": float(scale) ** -powers,
        "probe.bias": 1 if config.pool_unit_rows else scale,
    }
    scaled = {name: checkpoint.tensors[name] * np.asarray(factor, np.float32) for name, factor in factors.items()}
    return replace(checkpoint, tensors=checkpoint.tensors | scaled)


@torch.no_grad()
def equalised(checkpoint: Checkpoint, sample: Dataset) -> Checkpoint:
    """Returns an equivalent checkpoint that loses less accuracy in int8, by the activations on `sample`.

    int8 gives a layer's inputs one scale, so small ones lose their digits beside large ones. As in SmoothQuant (Xiao
    et al., 2023), each attention value and hidden unit is multiplied by a factor, and its outgoing weights are divided
    by it.
    """
    network, batch = CoNAN.from_checkpoint(checkpoint), PackedBatch(sample, 1, torch.device("cpu"))
    config, attention = network.config, network.attention
    to_key = attention.in_proj_weight.view(3, config.heads, -1, config.dim)[1]
    activations = summarise(network, to_key, batch)

    if "attention" in config.summary:
        outgoing = network.layers[0].weight[:, : config.dim] @ attention.out_proj.weight
        factors = _factors(attention_values(network, to_key, batch), outgoing)
        attention.in_proj_weight[-config.dim :] *= factors[:, None]
        attention.in_proj_bias[-config.dim :] *= factors
        attention.out_proj.weight.div_(factors)

    for layer, following in pairwise(network.layers):
        activations = F.leaky_relu(layer(activations), config.negative_slope)
        factors = _factors(activations, following.weight)
        layer.weight.mul_(factors[:, None])
        layer.bias.mul_(factors)
        following.weight.div_(factors)
        activations *= factors
    return network.to_checkpoint()


def _factors(activations: Tensor, outgoing: Tensor) -> Tensor:
    """Returns the factors [K] that make each column of `activations` [B, K] as large as its weights' [outputs, K].

    The sizes have a floor, since a unit that the sample hardly activates may be fully active for other templates.
    """
    sizes, weights = (
        F.normalize(values.norm(dim=0), p=1, dim=0) * values.shape[1] for values in (activations, outgoing)
    )
    factors: Tensor = (weights.clamp(min=_SIZE_FLOOR) / sizes.clamp(min=_SIZE_FLOOR)).sqrt()
    return factors
