"""CoNAN for training: the network of `conan_engine.model` on a packed batch, reparametrised so that it learns faster.

The rows are scaled, the summary is standardised, the context is preconditioned, and the probe layer reads centred
vectors. All four are linear, so `to_checkpoint` folds them into the plain network's tensors.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.model import CoNAN
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method, RowPCA, dropout, mlp_lr_scale
from conan_engine.training.settings import Settings

_CONTEXT_GAIN = 2.0


class PackedCoNAN(Method):
    """CoNAN, initialised from the checkpoint `start`, or else close to mean pooling."""

    summary_centre: Tensor
    anchor: Tensor  # a constant that is added to the context

    def __init__(self, pca: RowPCA, settings: Settings, config: Config, start: Checkpoint | None = None) -> None:
        super().__init__(pca, settings)
        self._dropout, self._row_scale = settings.dropout, pca.scale
        self.network = CoNAN(config)
        del self.network.probe
        for layer in self._layers:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        nn.init.zeros_(self._layers[-1].weight)

        self._summary_gain = config.dim**0.5  # gives elements of about 1, as the rows have about unit length
        with torch.no_grad():
            self.register_buffer("summary_centre", self._summary(pca.sample).mean(0))
        # A template's rows differ least along this axis, so they start with nearly equal weights.
        self.register_buffer("anchor", pca.axes[:, 0].clone())
        self.preconditioner.mul_(_CONTEXT_GAIN * config.temperature)
        if start is not None:
            self._load(for_scaled_rows(start, 1 / pca.scale), pca.sample)

    @property
    def _layers(self) -> list[nn.Linear]:
        return [layer for layer in self.network.mlp if isinstance(layer, nn.Linear)]

    def lr_scale(self, name: str) -> float:
        return mlp_lr_scale(self.get_parameter(name)) if name.startswith("network.mlp.") else 1

    def pool(self, batch: PackedBatch) -> Tensor:
        config = self.network.config
        summary = (self._summary(batch) - self.summary_centre) * self._summary_gain
        context = F.normalize(self.anchor + self._context(summary) @ self.preconditioner, dim=1)
        weights = batch.softmax(batch.dot(batch.unit_rows, context) / config.temperature)
        return batch.pool(batch.unit_rows if config.pool_unit_rows else batch.rows, weights)

    def _context(self, values: Tensor) -> Tensor:
        """Applies the MLP, with dropout after each layer."""
        *hidden, last = self._layers
        for layer in hidden:
            values = F.leaky_relu(layer(values), self.network.config.negative_slope)
            values = dropout(values, self._dropout, self.training)
        return dropout(last(values), self._dropout, self.training)

    def _summary(self, batch: PackedBatch) -> Tensor:
        names = self.network.config.summary
        parts = batch.statistics | {"token": F.embedding(batch.roles, self.network.tokens)}
        if "attention" in names:
            parts["attention"] = self._attend(batch, parts["token"])
        return torch.cat([parts[name] for name in names], dim=1)

    def _attend(self, batch: PackedBatch, tokens: Tensor) -> Tensor:
        """Returns the attention output [B, D] for each template's token [B, D], as `conan_engine.folding` does."""
        attention = self.network.attention
        dim, heads = self.network.config.dim, self.network.config.heads
        to_query, to_key, to_value = attention.in_proj_weight.view(3, heads, -1, dim)
        query_bias, _, value_bias = attention.in_proj_bias.view(3, heads, -1)
        query = torch.einsum("hcd,rd->rhc", to_query, self.network.tokens) + query_bias
        queries = torch.einsum("rhc,hcd->rhd", query, to_key) / (dim // heads) ** 0.5

        def logits(rows: Tensor, roles: Tensor) -> Tensor:
            as_probe, as_gallery = torch.einsum("nd,rhd->rnh", rows, queries)
            return torch.where(roles[:, None] == 0, as_probe, as_gallery)

        row_logits = logits(batch.rows, batch.roles[batch.template_of_row])
        row_weights = batch.softmax(row_logits, extra_logit=logits(tokens, batch.roles))
        token_weight = 1 - batch.sum(row_weights)
        pooled = torch.stack([batch.pool(batch.rows, head) for head in row_weights.T], dim=1)
        pooled = pooled + token_weight[:, :, None] * tokens[:, None]
        values = torch.einsum("bhd,hcd->bhc", pooled, to_value) + value_bias
        attended: Tensor = attention.out_proj(values.flatten(1))
        return attended

    def to_checkpoint(self) -> Checkpoint:
        """Returns the plain network that computes the same vectors from unscaled rows."""
        state = {name.removeprefix("network."): t.to("cpu", torch.float64) for name, t in self.state_dict().items()}
        last = f"mlp.{len(self._layers) - 1}"
        preconditioner = self.preconditioner.to("cpu", torch.float64)
        state["mlp.0.weight"] *= self._summary_gain
        state["mlp.0.bias"] -= state["mlp.0.weight"] @ state["summary_centre"]
        state[f"{last}.weight"] = preconditioner @ state[f"{last}.weight"]
        state[f"{last}.bias"] = preconditioner @ state[f"{last}.bias"] + state["anchor"]
        state["probe.bias"] -= state["probe.weight"] @ state["centre"]
        config = self.network.config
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
        # The gains are set for a context of about unit length. Its length changes no weight.
        length = self.network.context(summary).norm(dim=1).median()
        first, last = self._layers[0], self._layers[-1]
        self.preconditioner.mul_(length)
        last.weight.copy_(torch.linalg.solve(self.preconditioner.double(), last.weight.double()))
        self.anchor.copy_(last.bias)
        last.bias.zero_()
        first.bias.addmv_(first.weight, self.summary_centre)
        first.weight /= self._summary_gain
        self.probe.bias.addmv_(self.probe.weight, self.centre)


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
