"""The network of `conan_engine.model` on many templates at once, in the coordinates in which it learns best.

Here the summary is centred and scaled, the context is shaped, and the probe layer reads centred vectors. All three are
linear, so they fold into the checkpoint's own tensors, and out of them for fine-tuning.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.model import CoNAN
from conan_engine.training.batch import Batch
from conan_engine.training.geometry import Geometry
from conan_engine.training.method import Method, dropout, mlp_rate
from conan_engine.training.settings import Settings

_CONTEXT_GAIN = 2.0


class PackedCoNAN(Method):
    summary_centre: Tensor
    anchor: Tensor

    def __init__(self, geometry: Geometry, settings: Settings, config: Config) -> None:
        """It starts as mean pooling does: its context points where a template's rows differ least."""
        super().__init__(geometry, settings)
        self._dropout = settings.dropout
        self.network = CoNAN(config)
        del self.network.probe
        for layer in self._layers:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        nn.init.zeros_(self._layers[-1].weight)

        self._summary_gain = config.dim**0.5  # for numbers of about 1, where a row has length 1
        with torch.no_grad():
            self.register_buffer("summary_centre", self._summary(geometry.sample).mean(0))
        self.register_buffer("anchor", geometry.axes[:, 0].clone())
        self.shaping *= _CONTEXT_GAIN * config.temperature

    @property
    def _layers(self) -> list[nn.Linear]:
        return [layer for layer in self.network.mlp if isinstance(layer, nn.Linear)]

    def relative_rate(self, name: str) -> float:
        return mlp_rate(self.get_parameter(name)) if name.startswith("network.mlp.") else 1

    def pool(self, batch: Batch) -> Tensor:
        config = self.network.config
        summary = (self._summary(batch) - self.summary_centre) * self._summary_gain
        context = F.normalize(self.anchor + self._context(summary) @ self.shaping, dim=1)
        weights = batch.softmax(batch.dot(batch.unit_rows, context) / config.temperature)
        return batch.pool(batch.unit_rows if config.pool_unit_rows else batch.rows, weights)

    def _context(self, values: Tensor) -> Tensor:
        """The MLP, with dropout after each layer."""
        *hidden, last = self._layers
        for layer in hidden:
            values = F.leaky_relu(layer(values), self.network.config.negative_slope)
            values = dropout(values, self._dropout, self.training)
        return dropout(last(values), self._dropout, self.training)

    def _summary(self, batch: Batch) -> Tensor:
        names = self.network.config.summary
        parts = batch.statistics | {"token": F.embedding(batch.roles, self.network.tokens)}
        if "attention" in names:
            parts["attention"] = self._attend(batch, parts["token"])
        return torch.cat([parts[name] for name in names], dim=1)

    def _attend(self, batch: Batch, tokens: Tensor) -> Tensor:
        """[B, D], by the algebra of `conan_engine.folding`, here with gradients. `tokens` [B, D] has each one's."""
        attention, dim, heads = self.network.attention, self.network.config.dim, self.network.config.heads
        to_query, to_key, to_value = attention.in_proj_weight.view(3, heads, -1, dim)
        query_bias, _, value_bias = attention.in_proj_bias.view(3, heads, -1)
        query = torch.einsum("hcd,rd->rhc", to_query, self.network.tokens) + query_bias
        queries = torch.einsum("rhc,hcd->rhd", query, to_key) / (dim // heads) ** 0.5

        def logits(rows: Tensor, roles: Tensor) -> Tensor:
            first, second = torch.einsum("nd,rhd->rnh", rows, queries)
            return torch.where(roles[:, None] == 0, first, second)

        shares = batch.softmax(
            logits(batch.rows, batch.roles[batch.template_of_row]), rival=logits(tokens, batch.roles)
        )
        token_share = 1 - batch.total(shares)
        pooled = torch.stack([batch.pool(batch.rows, head) for head in shares.T], dim=1)
        pooled = pooled + token_share[:, :, None] * tokens[:, None]
        attended: Tensor = attention.out_proj((torch.einsum("bhd,hcd->bhc", pooled, to_value) + value_bias).flatten(1))
        return attended

    def to_checkpoint(self) -> Checkpoint:
        """The plain network that computes the same."""
        state = {name.removeprefix("network."): t.to("cpu", torch.float64) for name, t in self.state_dict().items()}
        last = f"mlp.{len(self._layers) - 1}"
        state["mlp.0.weight"] *= self._summary_gain
        state["mlp.0.bias"] -= state["mlp.0.weight"] @ state["summary_centre"]
        state[f"{last}.weight"] = state["shaping"] @ state[f"{last}.weight"]
        state[f"{last}.bias"] = state["shaping"] @ state[f"{last}.bias"] + state["anchor"]
        state["probe.bias"] -= state["probe.weight"] @ state["centre"]
        config = self.network.config
        return Checkpoint(config, {name: state[name].float().numpy() for name in config.shapes})

    @torch.no_grad()
    def start_from(self, checkpoint: Checkpoint, geometry: Geometry) -> None:
        """The inverse of `to_checkpoint`."""
        assert self.probe is not None
        plain = CoNAN.from_checkpoint(checkpoint)
        self.probe.load_state_dict(plain.probe.state_dict())
        del plain.probe
        self.network.load_state_dict(plain.state_dict())
        summary = self._summary(geometry.sample)
        self.summary_centre.copy_(summary.mean(0))
        # The gains are set for a context of about unit length. Its length changes no weight.
        length = self.network.context(summary).norm(dim=1).median()
        first, last = self._layers[0], self._layers[-1]
        self.shaping *= length
        last.weight.copy_(torch.linalg.solve(self.shaping.double(), last.weight.double()))
        self.anchor.copy_(last.bias)
        last.bias.zero_()
        first.bias.addmv_(first.weight, self.summary_centre)
        first.weight /= self._summary_gain
        self.probe.bias.addmv_(self.probe.weight, self.centre)
