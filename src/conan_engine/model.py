"""The paper's network, one template at a time. Training and the backends compute the same function faster."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.arguments import ROLES, role_code
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import Cause, InputError, TemplateError


class CoNAN(nn.Module):
    """The network as a torch module. Its state dict has the checkpoint's names and shapes."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Parameter(torch.randn(len(ROLES), config.dim) / config.dim**0.5)
        self.attention = nn.MultiheadAttention(config.dim, config.heads)
        self.mlp = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(config.widths))
        self.probe = nn.Linear(config.dim, config.dim)
        nn.init.eye_(self.probe.weight)
        nn.init.zeros_(self.probe.bias)

    def forward(self, rows: Tensor, role: str | int) -> tuple[Tensor, Tensor]:
        """Returns the unit vector [D] and the weights [N] of the [N, D] rows of a "probe" (0) or "gallery" (1)."""
        if (code := role_code(role)) >= len(ROLES):
            raise TemplateError(0, Cause.ROLE)
        if not (isinstance(rows, Tensor) and rows.is_floating_point()):
            raise TemplateError(0, Cause.TYPE, "isn't a torch tensor of floats")
        rows = rows.to(self.tokens.dtype)
        if rows.shape[1:] != (self.config.dim,):
            raise TemplateError(0, Cause.DIMENSION, f"its shape is {list(rows.shape)}, not [N, {self.config.dim}]")
        if not len(rows):
            raise TemplateError(0, Cause.NO_ROWS)
        token = self.tokens[code]
        sequence = torch.vstack([token, rows])
        attended, _ = self.attention(sequence[:1], sequence, sequence, need_weights=False)
        parts = {"attention": attended[0], "token": token, **statistics(rows)}
        context = self.context(torch.cat([parts[name] for name in self.config.summary]))

        unit_rows = F.normalize(rows, dim=-1)
        weights = torch.softmax(unit_rows @ F.normalize(context, dim=-1) / self.config.temperature, dim=0)
        pooled = weights @ (unit_rows if self.config.pool_unit_rows else rows)
        return F.normalize(self.probe(pooled) if ROLES[code] == "probe" else pooled, dim=-1), weights

    def context(self, summary: Tensor) -> Tensor:
        """Runs the MLP, from the summary [..., parts * D] to the context [..., D]."""
        *hidden, last = self.mlp
        for layer in hidden:
            summary = F.leaky_relu(layer(summary), self.config.negative_slope)
        context: Tensor = last(summary)
        return context

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> CoNAN:
        """Returns a model in evaluation mode, with a copy of the checkpoint's weights."""
        with torch.device("meta"):
            model = cls(checkpoint.config)
        model.load_state_dict({name: torch.tensor(tensor) for name, tensor in checkpoint.tensors.items()}, assign=True)
        return model.eval()

    def to_checkpoint(self) -> Checkpoint:
        """Returns a copy of the weights, which further training doesn't change."""
        state = self.state_dict().items()
        return Checkpoint(self.config, {name: t.to("cpu", torch.float32, copy=True).numpy() for name, t in state})


def statistics(rows: Tensor) -> dict[str, Tensor]:
    """Returns the six statistics of one template's [N, D] tensor by name, each [D] and differentiable."""
    if not isinstance(rows, Tensor) or rows.ndim != 2:
        raise InputError("conan_engine.model.statistics takes one template, as an [N, D] tensor")
    return {
        "max": rows.amax(0),
        "min": rows.amin(0),
        "mean": rows.mean(0),
        "var": rows.var(0, correction=0),
        # Only on the CPU does torch give the smallest of equally frequent values.
        "mode": rows.cpu().mode(0).values.to(rows.device),
        "median": rows.median(0).values,
    }
