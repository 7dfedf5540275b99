"""The agreement term: a part of the context that is linear in the summary, and favours rows of the template's person.

A row's logit gains its dot product with a pool of the template's centred rows. That product is high for the person in
most of the faces, and near zero for anyone else. An MLP learns such a map badly from a few thousand subjects, so it is
trained with a few gains, and afterwards folded into units of the MLP that were kept free for it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from conan_engine.config import Config
from conan_engine.training.attention import value_axes
from conan_engine.training.method import RowPCA

_WIDTH_SHARE = 0.75  # the most of a hidden layer's units that the term takes
_POOLS = ("mean", "median")  # the statistics that it reads beside the attention output
_HEAD_GAINS = (1.0, -0.4)  # odd heads subtract the sharp frames, so that a frame gains little by matching itself
_LOGIT_GAIN = 20.0
_UNIT_GAIN = 4.0  # makes its units about as large as the MLP's own, with which they share a scale in int8

_block_diagonal: Callable[..., Tensor] = torch.block_diag  # which has no annotations


def agreement_rank(config: Config) -> int:
    """Returns the number of principal axes in the term. Each takes two units of every hidden layer."""
    if not {"attention", *_POOLS}.intersection(config.summary):
        return 0
    through_attention = math.ceil(config.heads / 2) * config.dim // config.heads
    return min(int(_WIDTH_SHARE / 2 * min(config.hidden, default=0)), through_attention, config.dim - 1)


class Agreement(nn.Module):
    """Maps a summary [B, parts * D], centred and multiplied by `summary_gain`, to a part of the context, [B, D]."""

    axes: Tensor  # [D, rank]
    head_axes: Tensor  # [H, rank, D / H]: which value of a head is which axis

    def __init__(self, pca: RowPCA, config: Config, summary_gain: float) -> None:
        super().__init__()
        self._config, rank = config, agreement_rank(config)
        self._decoder_gain = config.temperature * _LOGIT_GAIN / (_UNIT_GAIN * summary_gain)
        self.register_buffer("axes", pca.total.axes[:, :rank].clone())
        is_axis = value_axes(config.dim, config.heads)[:, None] == torch.arange(rank)[:, None]
        self.register_buffer("head_axes", is_axis.float())
        self.head_gains = nn.Parameter(torch.tensor(_HEAD_GAINS)[torch.arange(config.heads) % 2])
        self.statistic_gains = nn.Parameter(torch.zeros(len(_POOLS)))
        self.log_axis_gains = nn.Parameter(torch.zeros(rank))

    def forward(self, summary: Tensor) -> Tensor:
        return summary @ self._encoder().T @ self._decoder().T

    def _encoder(self) -> Tensor:
        """Returns [rank, parts * D], which combines the summary's pools on each axis."""
        blocks = {name: gain * self.axes.T for name, gain in zip(_POOLS, self.statistic_gains, strict=True)}
        blocks["attention"] = (self.head_gains[:, None, None] * self.head_axes).transpose(0, 1).flatten(1)
        unused = torch.zeros_like(self.axes.T)
        return torch.hstack([blocks.get(part, unused) for part in self._config.summary]) * _UNIT_GAIN

    def _decoder(self) -> Tensor:
        """Returns [D, rank]."""
        return self.axes * self.log_axis_gains.exp() * self._decoder_gain

    def fold(self, layers: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Returns the weights and biases of an MLP that computes the sum of this term and the MLP of `layers`.

        Each axis passes through the hidden layers as a pair of units, since f(x) - f(-x) is linear for a LeakyReLU f.
        """
        (first, first_bias), *others, (last, last_bias) = layers
        encoder, decoder = self._encoder(), self._decoder()
        identity = torch.eye(len(encoder), dtype=encoder.dtype)
        difference = torch.hstack([identity, -identity]) / (1 + self._config.negative_slope)
        passing = torch.vstack([difference, -difference])
        zeros = encoder.new_zeros(2 * len(encoder))
        return [
            (torch.vstack([first, encoder, -encoder]), torch.cat([first_bias, zeros])),
            *((_block_diagonal(weight, passing), torch.cat([bias, zeros])) for weight, bias in others),
            (torch.hstack([last, decoder @ difference]), last_bias),
        ]
