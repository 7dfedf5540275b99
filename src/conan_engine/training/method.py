"""The base class of every trainable pooling method, and the analysis of the rows that initialises it."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.data import Dataset
from conan_engine.training.batch import PackedBatch
from conan_engine.training.settings import Settings
from conan_engine.training.spectrum import Spectrum
from conan_kernels.status import MIN_NORM

_TUNED_DIM = 512
_TUNED_WIDTH = 256
_PRECONDITIONER_POWER = 0.25
_VARIANCE_FLOOR = 0.01
_RIDGE = 0.3


class RowPCA:
    """Principal component analyses of a sample of the training data: within probes, between subjects, and in all.

    One template's rows differ in quality and noise, but not in identity. So the directions of high variance within
    templates are the best ones to predict weights from, and the least reliable ones in a match.
    """

    def __init__(self, templates: Dataset, scale: float) -> None:
        self.dim, self.scale = templates.dim, scale
        self.sample = sample = PackedBatch(templates, scale, torch.device("cpu"))
        is_probe = sample.is_probe[sample.template_of_row]
        self.centre = sample.rows[is_probe].mean(0)  # [D]
        self.within = Spectrum.of((sample.rows - sample.statistics["mean"][sample.template_of_row])[is_probe])
        self.total = Spectrum.of(sample.rows - sample.rows.mean(0))
        identities = F.normalize(sample.statistics["mean"][~sample.is_probe])
        self.gallery = Spectrum.of(identities - identities.mean(0))
        self.spare_axis = self.total.axes[:, -1]  # [D]: the direction in which rows differ least
        # Adam moves every element of a vector about equally far, so the length of a step grows with sqrt(D).
        self.lr_scale = (_TUNED_DIM / self.dim) ** 0.5

        probes = sample.rows[is_probe] - self.centre
        fisher = Spectrum.of(probes).power(-1, _RIDGE) @ (sample.rows[~is_probe].mean(0) - self.centre)
        self.sharpness = fisher / (probes @ fisher).square().mean().sqrt().clamp(min=MIN_NORM)
        """[D]: the linear discriminant of gallery rows from probe rows. On probe rows its standard deviation is 1."""


class Method(nn.Module):
    """A trainable pooling method. A subclass implements `pool`; the probe layer and the optimiser are shared."""

    centre: Tensor
    preconditioner: Tensor  # symmetric [D, D]: gives scoring vectors larger steps along directions of high variance
    uses_pooled_loss = True

    def __init__(self, pca: RowPCA, settings: Settings, *, probe_layer: bool = True) -> None:
        super().__init__()
        self.register_buffer("centre", pca.centre.clone())
        preconditioner = pca.within.power(_PRECONDITIONER_POWER, _VARIANCE_FLOOR)
        self.register_buffer("preconditioner", preconditioner * pca.lr_scale)
        self._probe_lr = settings.probe_learning_rate * pca.lr_scale**2
        self._lr = settings.learning_rate
        self.probe = nn.Linear(pca.dim, pca.dim) if probe_layer else None
        if self.probe is not None:
            # Rows vary most within a template where they are noisy, and between subjects where many people look alike.
            whitening = pca.gallery.whitening(2 * settings.whitening) @ pca.within.whitening(settings.whitening)
            self.probe.load_state_dict({"weight": whitening, "bias": torch.zeros(pca.dim)})

    def pool(self, batch: PackedBatch) -> Tensor:
        """Returns the pooled rows, as [B, D] or as [B, K, D], whose K parts are concatenated into one vector."""
        raise NotImplementedError

    def lr_scale(self, name: str) -> float:
        """Returns the factor on the learning rate for the parameter of this name."""
        return 1

    def penalty(self) -> Tensor | float:
        """Returns the regularisation term that is added to the loss."""
        return 0

    def forward(self, batch: PackedBatch) -> Tensor:
        """Returns a unit vector for each template."""
        return self.project(self.pool(batch), batch)

    def project(self, pooled: Tensor, batch: PackedBatch) -> Tensor:
        """Applies the probe layer to the probes among `pooled`, and normalises every vector."""
        pooled = pooled.view(len(batch.roles), -1, len(self.centre))
        if self.probe is not None:
            pooled = torch.where(batch.is_probe[:, None, None], self.probe(pooled - self.centre), pooled)
        return F.normalize(pooled.flatten(1), dim=1)

    def take_probe_layer(self, other: "Method") -> None:
        """Replaces the probe layer, if there is one, with another method's, and freezes it."""
        if self.probe is not None and other.probe is not None:
            self.probe = deepcopy(other.probe).requires_grad_(False)
            self.centre.copy_(other.centre)

    def optimiser(self) -> torch.optim.Adam:
        """Returns Adam, with one parameter group for each learning rate."""
        groups: dict[float, list[Tensor]] = {}
        for name, tensor in self.named_parameters():
            lr = self._probe_lr if name.startswith("probe.") else self._lr * self.lr_scale(name)
            groups.setdefault(lr, []).append(tensor)
        return torch.optim.Adam([{"params": group, "lr": lr} for lr, group in groups.items()], fused=True)


def mlp_lr_scale(tensor: Tensor) -> float:
    """Returns a factor that is inversely proportional to a layer's fan-in, so that one rate suits every width."""
    return _TUNED_WIDTH / tensor.shape[1] if tensor.dim() == 2 else 1


def dropout(values: Tensor, p: float, training: bool) -> Tensor:
    """Applies dropout. The mask is drawn on the CPU, as the trainer seeds no other generator."""
    if not training:
        return values
    is_kept = torch.rand(values.shape) >= p
    return values * is_kept.to(values.device) / (1 - p)
