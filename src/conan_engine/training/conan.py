"""CoNAN for training: the network of `conan_engine.model` on a packed batch, reparametrised so that it learns faster.

The rows are scaled, the summary is standardised, the context is preconditioned, and the probe layer reads centred
vectors. The MLP gets the parts of `agreement`, and shortcuts at both ends that learn faster. `to_checkpoint` folds all
of that into the plain network's tensors.
"""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.model import CoNAN
from conan_engine.training.agreement import Agreement, AgreementSize, Layers
from conan_engine.training.attention import cues, initialise_attention, key_projection, summarise
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method, RowPCA, dropout, mlp_lr_scale
from conan_engine.training.rescaling import equalised, for_scaled_rows, with_int8_weights
from conan_engine.training.settings import Settings

CONTEXT_GAIN = 2.0
DIRECTION_LR_SCALE = 15
_SUMMARY_GAIN = 0.15  # small inputs keep the MLP simple, which suits new subjects better
_FIRST_BIAS_STD = 0.3
_CUE_WEIGHT_STD = 0.3
_QUERY_GAIN = 4.0
_DIRECTION_STDS = (0.0, 0.01, 0.01)  # a direction and its gate would never learn if both started at zero
_LR_SCALES = {  # by the first prefix that a parameter's name has
    "network": 1,
    "gates": 3,
    "cue_weights": 10,
    "agreement.contrast_weights": 10,
    "directions": DIRECTION_LR_SCALE,
    "query_steps": 15,
    "query_gains": 100,
    "agreement": 100,
}


class PackedCoNAN(Method):
    """CoNAN, initialised from the checkpoint `start`, or else with weights from the agreement term alone.

    The context is the sum of a constant, the MLP's output, the agreement term, and a few `directions`, such as that of
    a frame's quality. Every template gets the first direction, and the `gates`, which read the last hidden layer, add
    more or less of each. The first layer reads the attention's `cues` beside the summary.
    """

    summary_centre: Tensor
    anchor: Tensor  # the constant
    context_scaling: Tensor  # [D, D]: the preconditioner, on the context's scale
    query_axes: Tensor  # [2, D]: along these, a query's slope on sharpness and its token's logit have their own gains
    cues: Tensor

    def __init__(self, pca: RowPCA, settings: Settings, config: Config, start: Checkpoint | None = None) -> None:
        super().__init__(pca, settings)
        self._config, self._dropout, self._row_scale = config, settings.dropout, pca.scale
        self._is_new = start is None
        self._summary_gain = _SUMMARY_GAIN * config.dim**0.5
        size = AgreementSize() if start else AgreementSize.of(config)  # a checkpoint's is folded already
        self.network = CoNAN(replace(config, hidden=size.free_widths(config.hidden)))
        del self.network.probe
        self.network.requires_grad_(False).mlp.requires_grad_()
        initialise_attention(self.network, pca)
        for layer in self.network.layers:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        nn.init.normal_(self.network.layers[0].bias, std=_FIRST_BIAS_STD)
        for tensor in self.network.layers[-1].parameters():
            nn.init.zeros_(tensor)
        self.query_steps = nn.Parameter(torch.zeros(2, config.heads, config.dim))
        self.query_gains = nn.Parameter(torch.zeros(2, config.heads, 2))
        self.register_buffer("query_axes", torch.stack([pca.sharpness, pca.spare_axis]))
        first, last = self.network.layers[0], self.network.layers[-1]
        self.directions = nn.Parameter(
            torch.tensor(_DIRECTION_STDS)[:, None] * torch.randn(len(_DIRECTION_STDS), config.dim)
        )
        self.gates = nn.Parameter(torch.zeros(len(self.directions), last.in_features))
        self.register_buffer("cues", cues(pca, config) / self._summary_gain)
        cue_weight_std = _CUE_WEIGHT_STD if size.rank else 0
        self.cue_weights = nn.Parameter(cue_weight_std * torch.randn(first.out_features, len(self.cues)))

        with torch.no_grad():
            summary = self._summary(pca.sample)
        self.register_buffer("summary_centre", summary.mean(0))
        sample = (summary - self.summary_centre) * self._summary_gain
        self.agreement = Agreement(pca, config, self._summary_gain, sample) if size.rank else None
        self.register_buffer("anchor", pca.spare_axis.clone())  # it gives all rows nearly the same weight
        self.register_buffer("context_scaling", self.preconditioner * CONTEXT_GAIN * config.temperature)
        if start is not None:
            self._load(for_scaled_rows(start, 1 / pca.scale), pca.sample)

    def lr_scale(self, name: str) -> float:
        scale = next(_LR_SCALES[prefix] for prefix in _LR_SCALES if name.startswith(prefix))
        return scale * mlp_lr_scale(self.get_parameter(name)) if name.startswith(("network", "gates")) else scale

    def pool(self, batch: PackedBatch) -> Tensor:
        summary = (self._summary(batch) - self.summary_centre) * self._summary_gain
        return batch.pool_by_context(self._context(summary), self._config)

    def _context(self, summary: Tensor) -> Tensor:
        """Returns the context [B, D] of a standardised summary."""
        term, contrast_outputs = self.agreement(summary) if self.agreement else (0, 0)
        first, *others = self.network.layers
        inputs, outputs = summary, first(summary) + summary @ self.cues.T @ self.cue_weights.T
        for index, layer in enumerate(others):
            inputs = dropout(F.leaky_relu(outputs, self._config.negative_slope), self._dropout, self.training)
            outputs = layer(inputs) + (contrast_outputs if index == 0 else 0)
        steps = outputs + self.directions[0] + inputs @ self.gates.T @ self.directions
        context: Tensor = self.anchor + steps @ self.context_scaling + term
        return context

    @property
    def _to_key(self) -> Tensor:
        steps = _QUERY_GAIN * self.query_steps @ self.preconditioner + self.query_gains @ self.query_axes
        return key_projection(self.network, steps)

    def _summary(self, batch: PackedBatch) -> Tensor:
        return summarise(self.network, self._to_key, batch)

    def finished(self, sample: Dataset, has_learned: bool = True) -> Checkpoint:
        """Returns the checkpoint to write, suited to int8. A start that fine-tuning didn't improve isn't rounded."""
        checkpoint = equalised(self.to_checkpoint(), sample)
        return with_int8_weights(checkpoint) if self._is_new or has_learned else checkpoint

    @torch.no_grad()
    def to_checkpoint(self) -> Checkpoint:
        """Returns the plain network that computes the same vectors from unscaled rows."""
        exact, config = deepcopy(self).to("cpu", torch.float64), self._config
        state = {name.removeprefix("network."): tensor for name, tensor in exact.state_dict().items()}
        state["attention.in_proj_weight"][config.dim : 2 * config.dim] = exact._to_key.flatten(0, 1)
        layers: Layers = [(layer.weight, layer.bias) for layer in exact.network.layers]
        layers[0] = layers[0][0] + exact.cue_weights @ exact.cues, layers[0][1]
        weight, bias = layers[-1][0] + exact.directions.T @ exact.gates, layers[-1][1] + exact.directions[0]
        layers[-1] = exact.context_scaling @ weight, exact.context_scaling @ bias + exact.anchor
        for number, (weight, bias) in enumerate(exact.agreement.fold(layers) if exact.agreement else layers):
            state |= {f"mlp.{number}.weight": weight.detach(), f"mlp.{number}.bias": bias.detach()}
        state["mlp.0.weight"] *= self._summary_gain
        state["mlp.0.bias"] -= state["mlp.0.weight"] @ state["summary_centre"]
        state["probe.bias"] -= state["probe.weight"] @ state["centre"]
        checkpoint = Checkpoint(config, {name: state[name].float().numpy() for name in config.shapes})
        return for_scaled_rows(checkpoint, self._row_scale)

    @torch.no_grad()
    def _load(self, checkpoint: Checkpoint, sample: PackedBatch) -> None:
        """Sets the parameters so that they compute what `checkpoint` does, by undoing the folds of `to_checkpoint`."""
        assert self.probe is not None
        plain = CoNAN.from_checkpoint(checkpoint)
        self.probe.load_state_dict(plain.probe.state_dict())
        del plain.probe
        self.network.load_state_dict(plain.state_dict())
        summary = self._summary(sample)
        self.summary_centre.copy_(summary.mean(0))
        contexts = self.network.context(summary)
        self.anchor.copy_(contexts.mean(0))
        # The gains are set for a context of about unit length. Its length changes no weight.
        self.context_scaling.mul_(contexts.norm(dim=1).median() or 1)
        first, last = self.network.layers[0], self.network.layers[-1]
        last.weight.copy_(torch.linalg.solve(self.context_scaling.double(), last.weight.double()))
        last.bias.copy_(torch.linalg.solve(self.context_scaling.double(), (last.bias - self.anchor).double()))
        first.bias.addmv_(first.weight, self.summary_centre)
        first.weight /= self._summary_gain
        self.probe.bias.addmv_(self.probe.weight, self.centre)
