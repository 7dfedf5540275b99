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

_AXES_PER_UNIT = 0.3  # which leaves a tenth of the first layer, beside the term and one more contrast
_MAX_AXES, _MAX_CONTRASTS = 192, 6
_STATISTICS = ("mean", "median")
# The initial gains of the first two sums, by head and by statistic. Further sums start at random.
_HEAD_GAINS = ((1.0, -0.2, 0.0, 0.0), (1.0, -1.0, 0.0, 0.0))
_STATISTIC_GAINS = (0.0, 0.3)
_LOGIT_GAIN = 20.0
_CONTRAST_GAIN = 60.0
_CONTRAST_WEIGHT_STD = 0.2

_block_diagonal: Callable[..., Tensor] = torch.block_diag  # which has no annotations


class AgreementSize(NamedTuple):
    """The number of principal axes and of contrasts. The first contrast is that of the agreement term's own sum."""

    axes: int = 0
    contrasts: int = 0

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the largest size that leaves every hidden layer some units. Contrasts need two hidden layers."""
        if not {"attention", *_STATISTICS}.intersection(config.summary):
            return cls()
        axes = min(int(_AXES_PER_UNIT * min(config.hidden, default=0)), _MAX_AXES, config.dim - 1)
        if not axes or len(config.hidden) < 2:
            return cls(axes)
        return cls(axes, min((config.hidden[0] - axes - 1) // (axes + 2), _MAX_CONTRASTS))

    def free_widths(self, hidden: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the number of units that `Agreement.fold` leaves in each hidden layer."""
        of_contrasts = self.axes * max(self.contrasts - 1, 0) + 2 * self.contrasts
        return tuple(width - 2 * self.axes - (0 if index else of_contrasts) for index, width in enumerate(hidden))


class Agreement(nn.Module):
    """Reads summaries [B, parts * D] that are centred and multiplied by `summary_gain`, such as those of `sample`."""

    axes: Tensor  # [D, axes]
    contrast_centre: Tensor

    def __init__(self, pca: RowPCA, config: Config, summary_gain: float, sample: Tensor) -> None:
        super().__init__()
        self._config, self._summary_gain, self._size = config, summary_gain, AgreementSize.of(config)
        axes, contrasts = self._size
        self.register_buffer("axes", pca.total.axes[:, :axes].clone())
        gains = torch.randn(max(contrasts, 1), config.heads + len(_STATISTICS)) / 2
        for row, of_heads in zip(gains, _HEAD_GAINS, strict=False):
            row.copy_(torch.tensor([*(of_heads * config.heads)[: config.heads], *_STATISTIC_GAINS]))
        self.gains = nn.Parameter(gains)
        self.log_axis_gains = nn.Parameter(torch.zeros(2, axes))  # in the agreement term, and in the contrasts
        second_width = self._size.free_widths(config.hidden)[1] if contrasts else 1
        self.contrast_weights = nn.Parameter(torch.randn(second_width, contrasts) * _CONTRAST_WEIGHT_STD)
        self.register_buffer("contrast_centre", self._contrasts(self._sums(sample)).detach().mean(0))

    def forward(self, summary: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the agreement term [B, D], and what the contrasts add to the second layer's outputs."""
        sums = self._sums(summary)
        return sums[:, 0] @ self._decoder().T, (self._contrasts(sums) - self.contrast_centre) @ self.contrast_weights.T

    def _sums(self, summary: Tensor) -> Tensor:
        """Returns the weighted sums of the pools, [B, sums, axes]. A head has at most D / H - 1 of the axes."""
        config = self._config
        parts = dict(zip(config.summary, torch.split(summary, config.dim, 1), strict=True))
        absent = summary.new_zeros(len(summary), config.dim)
        heads = parts.get("attention", absent).reshape(len(summary), config.heads, -1)[:, :, :-1]
        pools = [F.pad(heads, (0, self._size.axes - heads.shape[2]))]  # a negative amount cuts
        pools += [(parts.get(name, absent) @ self.axes)[:, None] for name in _STATISTICS]
        return self.gains @ torch.cat(pools, 1) / self._summary_gain

    def _contrasts(self, sums: Tensor) -> Tensor:
        return sums[:, : self._size.contrasts].abs() @ self._norm_weights()

    def _norm_weights(self) -> Tensor:
        """Returns each axis's weight in a contrast."""
        return self.log_axis_gains[1].exp() * _CONTRAST_GAIN / self._size.axes

    def _decoder(self) -> Tensor:
        """Returns [D, axes], which takes the first sum to the context."""
        return self.axes * self.log_axis_gains[0].exp() * _LOGIT_GAIN * self._config.temperature

    def fold(self, layers: Layers) -> Layers:
        """Returns a plain MLP that computes what the MLP of `layers` does with this module's two additions.

        For a LeakyReLU f with the slope a, f(x) - f(-x) = (1 + a) x. So each axis of the agreement term passes through
        the hidden layers as a pair of units.
        """
        (first, first_bias), *others, (last, last_bias) = layers
        encoders = self._sums(torch.eye(first.shape[1], dtype=first.dtype)).permute(1, 2, 0)  # [sums, axes, inputs]
        identity = torch.eye(self._size.axes, dtype=first.dtype)
        difference = torch.hstack([identity, -identity]) / (1 + self._config.negative_slope)
        passing, zeros = torch.vstack([difference, -difference]), first.new_zeros(2 * self._size.axes)
        folded = [
            (torch.vstack([first, encoders[0], -encoders[0]]), torch.cat([first_bias, zeros])),
            *((_block_diagonal(weight, passing), torch.cat([bias, zeros])) for weight, bias in others),
            (torch.hstack([last, self._decoder() @ difference]), last_bias),
        ]
        return self._with_contrasts(folded[:2], encoders) + folded[2:] if self._size.contrasts else folded

    def _with_contrasts(self, layers: Layers, encoders: Tensor) -> Layers:
        """Adds the contrasts to the first two layers, whose last units are the agreement term's pairs.

        As (1 - a) |x| = 2 f(x) - (1 + a) x, a contrast needs a unit for each axis, and a pair for the total of its x.
        """
        (first, first_bias), (second, second_bias) = layers
        axes, norm_weights = self._size.axes, self._norm_weights() / (1 - self._config.negative_slope)
        length = norm_weights.norm()
        totals = norm_weights / length @ encoders  # on the scale of one axis
        units = torch.vstack([*encoders[1:], totals, -totals])
        weights = F.pad(self.contrast_weights, (0, 0, 0, 2 * axes))
        of_term, *of_others = (2 * weights[:, :, None] * norm_weights).unbind(1)
        second = second + F.pad(of_term, (len(first) - 2 * axes, axes))  # the first contrast reads the term's units
        second = torch.hstack([second, *of_others, -length * weights, length * weights])
        return [
            (torch.vstack([first, units]), F.pad(first_bias, (0, len(units)))),
            (second, second_bias - weights @ self.contrast_centre),
        ]
