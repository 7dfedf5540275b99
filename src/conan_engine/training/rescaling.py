"""Changes to a checkpoint's tensors that suit it to another scale of rows, or to int8."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from conan_engine.backends.cpu import INT8_BLOCK
from conan_engine.checkpoint import Checkpoint
from conan_engine.data import Dataset
from conan_engine.model import CoNAN
from conan_engine.training.attention import attention_values, summarise
from conan_engine.training.batch import PackedBatch

_SIZE_FLOOR = 0.3
_INT8_LEVELS = 127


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


def equalised(checkpoint: Checkpoint, sample: Dataset) -> Checkpoint:
    """Returns an equivalent checkpoint that loses less accuracy in int8, by the activations on `sample`.

    int8 gives a layer's inputs one scale, so small ones lose their digits beside large ones. As in SmoothQuant (Xiao
    et al., 2023), each attention value and hidden unit is multiplied by a factor, and its outgoing weights are divided
    by it.
    """
    network, batch = CoNAN.from_checkpoint(checkpoint), PackedBatch(sample, 1, torch.device("cpu"))
    config, attention = network.config, network.attention
    to_key = attention.in_proj_weight.view(3, config.heads, -1, config.dim)[1]
    activations = [summarise(network, to_key, batch).requires_grad_()]
    for layer in network.layers[:-1]:
        activations.append(F.leaky_relu(layer(activations[-1]), config.negative_slope))
    pooled = batch.pool_by_context(network.layers[-1](activations[-1]), config)
    vectors = F.normalize(torch.where(batch.is_probe[:, None], network.probe(pooled), pooled))
    noise = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(vectors, activations, noise)

    with torch.no_grad():
        if "attention" in config.summary:
            value_gradients = gradients[0][:, : config.dim] @ attention.out_proj.weight
            factors = _factors(attention_values(network, to_key, batch), value_gradients)
            attention.in_proj_weight[-config.dim :] *= factors[:, None]
            attention.in_proj_bias[-config.dim :] *= factors
            attention.out_proj.weight.div_(factors)
        for index, (layer, following) in enumerate(pairwise(network.layers), 1):
            factors = _factors(activations[index], gradients[index])
            layer.weight.mul_(factors[:, None])
            layer.bias.mul_(factors)
            following.weight.div_(factors)
    return network.to_checkpoint()


@torch.no_grad()
def with_int8_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with its MLP's weights rounded as int8 rounds them, so that only activations differ there.

    The backends fold the attention's output projection into the first layer, so that is done here first.
    """
    network, dim = CoNAN.from_checkpoint(checkpoint), checkpoint.config.dim
    first, projection = network.layers[0], network.attention.out_proj
    if "attention" in checkpoint.config.summary:
        first.bias.addmv_(first.weight[:, :dim], projection.bias)
        first.weight[:, :dim] = first.weight[:, :dim] @ projection.weight
        projection.load_state_dict({"weight": torch.eye(dim), "bias": torch.zeros(dim)})
    for layer in network.layers:
        for block in torch.split(layer.weight, min(dim, INT8_BLOCK) if layer is first else INT8_BLOCK, 1):
            step = block.abs().amax(1, keepdim=True) / _INT8_LEVELS
            block.copy_((block / step).round().nan_to_num() * step)
    return network.to_checkpoint()


def _factors(activations: Tensor, gradients: Tensor) -> Tensor:
    """Returns the factors [K] for `activations` [B, K], given the vectors' `gradients` [B, K] with respect to them.

    The rounding error grows with a template's largest activation, for which the 4-norm stands in, and its effect with
    the gradients' norm. These powers minimise the product. The sizes have a floor, since a unit that the sample hardly
    activates may be fully active for other templates.
    """
    sizes, effects = (
        (F.normalize(norms, p=1, dim=0) * len(norms)).clamp(min=_SIZE_FLOOR)
        for norms in (activations.norm(p=4, dim=0), gradients.norm(dim=0))
    )
    factors: Tensor = (effects / sizes**2) ** (1 / 3)
    return factors
