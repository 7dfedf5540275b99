"""ProxyFusion (NeurIPS 2024), with the sizes, routing and proxy loss of its authors' public code."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import Method, RowPCA, dropout, mlp_lr_scale
from conan_engine.training.settings import Settings

EXPERTS, CHOSEN = 11, 4
_ROUTING_DIM = EXPERTS - 1  # the fewest in which the proxies can all be equally far apart
_PROXY_LOSS_WEIGHT = 0.01
_MARGIN, _PULL, _PUSH = 0.1, 5.0, 40.0

_DROPOUT = 0.7
MOMENT_GAIN = 0.3
GAIN = 2.5


class ProxyFusion(Method):
    """A mixture of experts: learned proxies select a few experts, and each of those pools the rows in its own way."""

    corners: Tensor
    summary_centre: Tensor

    def __init__(self, pca: RowPCA, settings: Settings, *, probe_layer: bool) -> None:
        super().__init__(pca, settings, probe_layer=probe_layer)
        dim = pca.dim
        width = min(2 * dim, max(settings.config(dim).hidden, default=dim))  # no wider than CoNAN's MLP
        self.proxies = nn.Parameter(torch.randn(2, EXPERTS, dim) / dim**0.5)
        self.routing = nn.Linear(dim, _ROUTING_DIM)
        self.experts = nn.ModuleList(_Expert(dim, width) for _ in range(EXPERTS))
        self.probe_scoring = nn.Parameter(torch.eye(dim))
        self.register_buffer("summary_centre", _moments(pca.sample).mean(0))
        self.register_buffer("corners", _simplex(EXPERTS))

    def lr_scale(self, name: str) -> float:
        return mlp_lr_scale(self.get_parameter(name)) if name.startswith("experts.") else 1

    @torch.no_grad()
    def choose(self, batch: PackedBatch) -> Tensor:
        """Returns the experts [B, CHOSEN] whose proxies are nearest to the rows, the nearest first."""
        rows = batch.sum(F.normalize(self.routing(batch.rows), dim=1))
        proxies = F.normalize(self.routing(self.proxies), dim=2)[batch.roles]
        return torch.einsum("bc,bec->be", rows, proxies).topk(CHOSEN).indices

    def pool(self, batch: PackedBatch) -> Tensor:
        chosen = self.choose(batch)
        dim = len(self.centre)
        moments = (_moments(batch) - self.summary_centre) * MOMENT_GAIN
        contexts = moments.new_zeros(len(chosen), CHOSEN, dim)
        for number, expert in enumerate(self.experts):
            templates, ranks = torch.where(chosen == number)
            proxies = F.embedding(batch.roles[templates], self.proxies[:, number])
            summary = torch.cat([moments[templates], proxies], dim=1) * dim**0.5
            contexts = contexts.index_put((templates, ranks), expert(summary))
        contexts = GAIN * contexts @ self.preconditioner
        contexts = torch.where(batch.is_probe[:, None, None], contexts @ self.probe_scoring, contexts)
        weights = (batch.softmax(batch.dot(batch.rows, context)) for context in contexts.unbind(1))
        return torch.stack([batch.pool(batch.unit_rows, one) for one in weights], dim=1)

    def penalty(self) -> Tensor:
        """Returns the proxy loss, which pulls each proxy to its own corner of a simplex and away from the others."""
        cosines = self.corners @ F.normalize(self.routing(self.proxies), dim=2).mT - _MARGIN
        pull = F.softplus(-cosines.diagonal(dim1=1, dim2=2), beta=_PULL)
        # A zero on the diagonal is the 1 of log(1 + the sum over the others).
        off_diagonal = 1 - torch.eye(EXPERTS, device=cosines.device)
        push = (_PUSH * cosines * off_diagonal).logsumexp(2) / _PUSH
        return _PROXY_LOSS_WEIGHT * (pull + push).sum()


class _Expert(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        layers = [nn.Linear(3 * dim, width), nn.Linear(width, width), nn.Linear(width, dim)]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        nn.init.normal_(layers[-1].weight, std=1e-3)
        self.layers = nn.ModuleList(layers)

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.layers:
            values = dropout(F.leaky_relu(layer(values)), _DROPOUT, self.training)
        return values


def _moments(batch: PackedBatch) -> Tensor:
    return torch.cat([batch.statistics["mean"], batch.statistics["var"]], dim=1)


def _simplex(count: int) -> Tensor:
    """Returns the corners of a regular simplex, as unit vectors [count, count - 1]."""
    centred = torch.eye(count) - 1 / count
    return F.normalize(torch.linalg.qr(centred[:, :-1]).Q, dim=1)
