"""ProxyFusion (NeurIPS 2024): proxies choose a few of many experts, and each of those pools the rows in its own way.

Its sizes, routing and proxy loss are those of the authors' public code.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.training.batch import Batch
from conan_engine.training.geometry import Geometry
from conan_engine.training.method import Method, dropout, mlp_rate
from conan_engine.training.settings import Settings

EXPERTS, CHOSEN = 11, 4
_ROUTING_DIM = EXPERTS - 1  # the fewest in which the proxies can all be equally far apart
_PROXY_LOSS_WEIGHT = 0.01
_MARGIN, _PULL, _PUSH = 0.1, 5.0, 40.0

_DROPOUT = 0.7
MOMENT_GAIN = 0.3
GAIN = 2.5


class ProxyFusion(Method):
    corners: Tensor
    summary_centre: Tensor

    def __init__(self, geometry: Geometry, settings: Settings, *, probe_layer: bool) -> None:
        """The experts are 2 D wide, or as wide as CoNAN's MLP where that is less."""
        super().__init__(geometry, settings, probe_layer=probe_layer)
        dim = geometry.dim
        width = min(2 * dim, max(settings.config(dim).hidden, default=dim))
        self.proxies = nn.Parameter(torch.randn(2, EXPERTS, dim) / dim**0.5)
        self.routing = nn.Linear(dim, _ROUTING_DIM)
        self.experts = nn.ModuleList(_Expert(dim, width) for _ in range(EXPERTS))
        self.probe_scoring = nn.Parameter(torch.eye(dim))
        self.register_buffer("summary_centre", _moments(geometry.sample).mean(0))
        self.register_buffer("corners", _simplex(EXPERTS))

    def relative_rate(self, name: str) -> float:
        return mlp_rate(self.get_parameter(name)) if name.startswith("experts.") else 1

    def choose(self, batch: Batch) -> Tensor:
        """[B, CHOSEN]: the experts whose proxies the rows are nearest to, the nearest first."""
        rows = batch.total(F.normalize(self.routing(batch.rows), dim=1))
        proxies = F.normalize(self.routing(self.proxies), dim=2)[batch.roles]
        return torch.einsum("bc,bec->be", rows, proxies).topk(CHOSEN).indices

    def pool(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            chosen = self.choose(batch)
        dim = len(self.centre)
        moments = (_moments(batch) - self.summary_centre) * MOMENT_GAIN
        contexts = moments.new_zeros(len(chosen), CHOSEN, dim)
        for number, expert in enumerate(self.experts):
            templates, places = torch.where(chosen == number)
            proxies = F.embedding(batch.roles[templates], self.proxies[:, number])
            summary = torch.cat([moments[templates], proxies], dim=1) * dim**0.5
            contexts = contexts.index_put((templates, places), expert(summary))
        contexts = GAIN * contexts @ self.shaping
        contexts = torch.where(batch.is_probe[:, None, None], contexts @ self.probe_scoring, contexts)
        weights = (batch.softmax(batch.dot(batch.rows, context)) for context in contexts.unbind(1))
        return torch.stack([batch.pool(batch.unit_rows, one) for one in weights], dim=1)

    def penalty(self) -> Tensor:
        """Draws each proxy to its own corner of a regular simplex, and away from the other corners."""
        cosines = self.corners @ F.normalize(self.routing(self.proxies), dim=2).mT - _MARGIN
        pull = F.softplus(-cosines.diagonal(dim1=1, dim2=2), beta=_PULL)
        # A zero on the diagonal is the 1 of log(1 + the sum over the others).
        push = (_PUSH * cosines * (1 - torch.eye(EXPERTS, device=cosines.device))).logsumexp(2) / _PUSH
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


def _moments(batch: Batch) -> Tensor:
    return torch.cat([batch.statistics["mean"], batch.statistics["var"]], dim=1)


def _simplex(count: int) -> Tensor:
    """[count, count - 1]: unit vectors, each as far from every other."""
    centred = torch.eye(count) - 1 / count
    return F.normalize(torch.linalg.qr(centred[:, :-1]).Q, dim=1)
