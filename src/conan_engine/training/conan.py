"""CoNAN for training: the network of `conan_engine.model` on a packed batch, reparametrised so that it learns faster.

The rows are scaled, the summary is standardised, the context is preconditioned and has an `agreement` term, and the
probe layer reads centred vectors. `to_checkpoint` folds all of that into the plain network's tensors.
"""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.model import CoNAN
from conan_engine.training.agreement import Agreement, agreement_rank
from conan_engine.training.attention import initialise_attention, key_projection, summarise
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method, RowPCA, dropout, mlp_lr_scale
from conan_engine.training.rescaling import for_scaled_rows
from conan_engine.training.settings import Settings

_SUMMARY_GAIN = 0.15  # small inputs keep the MLP simple, which suits new subjects better
_CONTEXT_GAIN = 2.0
_FIRST_BIAS_STD = 0.3
_LR_SCALES = {"network": 2, "gate": 10, "query_steps": 15, "constant_step": 15, "agreement": 100}


class PackedCoNAN(Method):
    """CoNAN, initialised from the checkpoint `start`, or else with weights from the agreement term alone.

    The context is `gate * constant + mlp(summary) + agreement(summary)`. Only its direction counts, so the scalar gate,
    which reads the last hidden layer, decides for each template how much the other two terms matter.
    """

    summary_centre: Tensor
    anchor: Tensor  # the constant's initial value
    context_scaling: Tensor  # [D, D]: the preconditioner, on the context's scale

    def __init__(self, pca: RowPCA, settings: Settings, config: Config, start: Checkpoint | None = None) -> None:
        super().__init__(pca, settings)
        self._config, self._dropout, self._row_scale = config, settings.dropout, pca.scale
        self._summary_gain = _SUMMARY_GAIN * config.dim**0.5
        rank = 0 if start else agreement_rank(config)  # a checkpoint has the term among its ordinary units
        self.agreement = Agreement(pca, config, self._summary_gain) if rank else None
        self.network = CoNAN(replace(config, hidden=tuple(width - 2 * rank for width in config.hidden)))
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
        self.constant_step = nn.Parameter(torch.zeros(config.dim))
        self.gate = nn.Parameter(torch.zeros(1, self.network.layers[-1].in_features))

        with torch.no_grad():
            self.register_buffer("summary_centre", self._summary(pca.sample).mean(0))
        self.register_buffer("anchor", pca.spare_axis.clone())  # it gives all rows nearly the same weight
        self.register_buffer("context_scaling", self.preconditioner * _CONTEXT_GAIN * config.temperature)
        if start is not None:
            self._load(for_scaled_rows(start, 1 / pca.scale), pca.sample)

    def lr_scale(self, name: str) -> float:
        return _LR_SCALES[name.partition(".")[0]] * mlp_lr_scale(self.get_parameter(name))

    def pool(self, batch: PackedBatch) -> Tensor:
        config = self._config
        context = F.normalize(self._context((self._summary(batch) - self.summary_centre) * self._summary_gain), dim=1)
        weights = batch.softmax(batch.dot(batch.unit_rows, context) / config.temperature)
        return batch.pool(batch.unit_rows if config.pool_unit_rows else batch.rows, weights)

    def _context(self, summary: Tensor) -> Tensor:
        """Returns the context [B, D] of a standardised summary."""
        *hidden, last = self.network.layers
        values = summary
        for layer in hidden:
            values = dropout(F.leaky_relu(layer(values), self._config.negative_slope), self._dropout, self.training)
        context: Tensor = (1 + values @ self.gate.T) * self._constant + last(values) @ self.context_scaling
        return context + self.agreement(summary) if self.agreement else context

    @property
    def _constant(self) -> Tensor:
        return self.anchor + self.constant_step @ self.context_scaling

    @property
    def _to_key(self) -> Tensor:
        return key_projection(self.network, self.query_steps @ self.preconditioner)

    def _summary(self, batch: PackedBatch) -> Tensor:
        return summarise(self.network, self._to_key, batch)

    @torch.no_grad()
    def to_checkpoint(self) -> Checkpoint:
        """Returns the plain network that computes the same vectors from unscaled rows."""
        exact, config = deepcopy(self).to("cpu", torch.float64), self._config
        state = {name.removeprefix("network."): tensor for name, tensor in exact.state_dict().items()}
        state["attention.in_proj_weight"][config.dim : 2 * config.dim] = exact._to_key.flatten(0, 1)
        *hidden, last = exact.network.layers
        weight = exact.context_scaling @ last.weight + exact._constant[:, None] * exact.gate
        bias = exact.context_scaling @ last.bias + exact._constant
        layers: list[tuple[Tensor, Tensor]] = [*((layer.weight, layer.bias) for layer in hidden), (weight, bias)]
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
