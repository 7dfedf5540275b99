"""The parts of the context network that compare a template's rows with one another.

They read the summary's *pools*, which are the attention heads' outputs, the mean and the median, on the rows' leading
principal axes. An MLP learns such maps badly from a few thousand subjects. So they treat all axes alike, are trained
with a few gains, and are afterwards folded into units of the MLP that were kept free for them.

- The *agreement term* adds a weighted sum of the pools to the context. A row's dot product with it is high for the
  person in most of the faces, and near zero for anyone else.
- A *contrast* is the L1 norm of such a sum. That of all frames minus the sharp ones is large if they show different
  people. The MLP's second layer reads the contrasts, and so can trust sharp frames more where they agree with the rest.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.config import Config
from conan_engine.training.method import RowPCA

Layers = list[tuple[Tensor, Tensor]]
"""The weight and the bias of each layer of an MLP."""

_AXES_PER_UNIT = 0.3  # an axis takes two units for the term and one for a second contrast, and some stay free
_MAX_AXES, _MAX_CONTRASTS = 192, 6
_STATISTICS = ("mean", "median")
# The initial gains of the first two sums: by head, and of the median or else the mean. Further sums start at random.
_HEAD_GAINS = ((1.0, -0.2, 0.0, 0.0), (1.0, -1.0, 0.0, 0.0))
_STATISTIC_GAIN = 0.3
_LOGIT_GAIN = 20.0
_CONTRAST_GAIN = 60.0
_CONTRAST_WEIGHT_STD = 0.2

_block_diagonal: Callable[..., Tensor] = torch.block_diag  # which has no annotations


class AgreementSize(NamedTuple):
    """The number of principal axes and of contrasts. The first contrast is that of the agreement term's own sum."""

    rank: int = 0
    contrasts: int = 0

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the largest size that leaves every hidden layer some units. Contrasts need two hidden layers."""
        if not {"attention", *_STATISTICS}.intersection(config.summary) or abs(config.negative_slope) == 1:
            return cls()
        rank = min(int(_AXES_PER_UNIT * min(config.hidden, default=0)), _MAX_AXES, config.dim - 1)
        if not rank or len(config.hidden) < 2:
            return cls(rank)
        return cls(rank, min((config.hidden[0] - rank - 1) // (rank + 2), _MAX_CONTRASTS))

    def free_widths(self, hidden: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the number of units that `Agreement.fold` leaves in each hidden layer."""
        widths = [width - 2 * self.rank for width in hidden]
        if self.contrasts:
            widths[0] -= self.rank * (self.contrasts - 1) + 2 * self.contrasts
        return tuple(widths)


class Agreement(nn.Module):
    """Reads summaries [B, parts * D] that are centred and multiplied by `summary_gain`, such as those of `sample`."""

    axes: Tensor  # [D, rank]
    contrast_centre: Tensor

    def __init__(self, pca: RowPCA, config: Config, summary_gain: float, sample: Tensor) -> None:
        super().__init__()
        self._config, self._summary_gain, self._size = config, summary_gain, AgreementSize.of(config)
        rank, contrasts = self._size
        self.register_buffer("axes", pca.total.axes[:, :rank].clone())
        gains = torch.randn(max(contrasts, 1), config.heads + len(_STATISTICS)) / 2
        statistic_gains = (0, _STATISTIC_GAIN) if "median" in config.summary else (_STATISTIC_GAIN, 0)
        for row, head_gains in zip(gains, _HEAD_GAINS, strict=False):
            row.copy_(torch.tensor([*(head_gains * config.heads)[: config.heads], *statistic_gains]))
        self.gains = nn.Parameter(gains)
        self.log_term_gains = nn.Parameter(torch.zeros(rank))
        self.log_contrast_gains = nn.Parameter(torch.zeros(rank))
        second_width = self._size.free_widths(config.hidden)[1] if contrasts else 1
        self.contrast_weights = nn.Parameter(torch.randn(second_width, contrasts) * _CONTRAST_WEIGHT_STD)
        self.register_buffer("contrast_centre", self._contrasts(self._sums(sample)).detach().mean(0))

    def forward(self, summary: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the agreement term [B, D], and what the contrasts add to the second layer's outputs."""
        sums = self._sums(summary)
        return sums[:, 0] @ self._decoder().T, (self._contrasts(sums) - self.contrast_centre) @ self.contrast_weights.T

    def _sums(self, summary: Tensor) -> Tensor:
        """Returns the weighted sums of the pools, [B, sums, rank]. A head has at most D / H - 1 of the axes."""
        config = self._config
        parts = dict(zip(config.summary, torch.split(summary, config.dim, 1), strict=True))
        absent = summary.new_zeros(len(summary), config.dim)
        heads = parts.get("attention", absent).reshape(len(summary), config.heads, -1)[:, :, :-1]
        pools = [F.pad(heads, (0, self._size.rank - heads.shape[2]))]  # a negative amount cuts
        pools += [(parts.get(name, absent) @ self.axes)[:, None] for name in _STATISTICS]
        return self.gains @ torch.cat(pools, 1) / self._summary_gain

    def _contrasts(self, sums: Tensor) -> Tensor:
        return sums[:, : self._size.contrasts].abs() @ self._norm_weights()

    def _norm_weights(self) -> Tensor:
        """Returns each axis's weight in a contrast."""
        return self.log_contrast_gains.exp() * _CONTRAST_GAIN / self._size.rank

    def _decoder(self) -> Tensor:
        """Returns [D, rank], which takes the first sum to the context."""
        return self.axes * self.log_term_gains.exp() * _LOGIT_GAIN * self._config.temperature

    def fold(self, layers: Layers) -> Layers:
        """Returns a plain MLP that computes what the MLP of `layers` does with this module's two additions.

        For a LeakyReLU f with the slope a, f(x) - f(-x) = (1 + a) x. So each axis of the agreement term passes through
        the hidden layers as a pair of units.
        """
        (first, first_bias), *others, (last, last_bias) = layers
        basis, inputs = torch.eye(dim := self._config.dim, dtype=first.dtype), first.shape[1]
        by_part = [self._sums(F.pad(basis, (start, inputs - dim - start))) for start in range(0, inputs, dim)]
        encoders = torch.cat(by_part).permute(1, 2, 0)  # [sums, rank, inputs]
        identity = torch.eye(self._size.rank, dtype=first.dtype)
        difference = torch.hstack([identity, -identity]) / (1 + self._config.negative_slope)
        passing, zeros = torch.vstack([difference, -difference]), first.new_zeros(2 * self._size.rank)
        folded = [
            (torch.vstack([first, encoders[0], -encoders[0]]), torch.cat([first_bias, zeros])),
            *((_block_diagonal(weight, passing), torch.cat([bias, zeros])) for weight, bias in others),
            (torch.hstack([last, self._decoder() @ difference]), last_bias),
        ]
        return self._with_contrasts(folded[:2], encoders) + folded[2:] if self._size.contrasts else folded

    def _with_contrasts(self, layers: Layers, encoders: Tensor) -> Layers:
        """Adds the contrasts to the first two layers, whose last units are the agreement term's pairs.

        As (1 - a) |x| = 2 f(x) - (1 + a) x, a contrast needs a unit for each axis, and a pair for the total of its x.
        The first layer's units become: free ones, +term, -term, the other contrasts, +totals and -totals.
        """
        (first, first_bias), (second, second_bias) = layers
        rank, norm_weights = self._size.rank, self._norm_weights() / (1 - self._config.negative_slope)
        length = norm_weights.norm()
        totals = norm_weights / length @ encoders  # on the scale of one axis
        units = torch.vstack([*encoders[1:], totals, -totals])
        weights = F.pad(self.contrast_weights, (0, 0, 0, 2 * rank))
        first_contrast, *other_contrasts = (2 * weights[:, :, None] * norm_weights).unbind(1)
        second = second + F.pad(first_contrast, (len(first) - 2 * rank, rank))  # it reads the units of +term
        second = torch.hstack([second, *other_contrasts, -length * weights, length * weights])
        return [
            (torch.vstack([first, units]), F.pad(first_bias, (0, len(units)))),
            (second, second_bias - weights @ self.contrast_centre),
        ]
