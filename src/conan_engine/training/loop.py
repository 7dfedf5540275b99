"""Adam on the contrastive loss, until the validation people stop gaining."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.errors import InputError, UnavailableError
from conan_engine.model import CoNAN
from conan_engine.training.loss import supervised_contrastive
from conan_engine.training.packed import Batch, forward
from conan_engine.training.sampling import Sampler, hold_out, mated_people, validation_sample
from conan_engine.training.scaling import for_scaled_rows, mean_row_norms, row_norm_bounds
from conan_engine.training.settings import Progress, Settings

_VALIDATION_VALUES = 1 << 22


def fit(data: Dataset, val: Dataset | None, settings: Settings, report: Callable[[Progress], object]) -> Checkpoint:
    config, device, rng = settings.config(data.dim), _device(settings.device), np.random.default_rng(settings.seed)
    if val is None:
        data, val = hold_out(data, rng)
    if val.dim != data.dim:
        raise InputError(f"the validation rows have dimension {val.dim}, and the training rows {data.dim}")
    mated_people(data, "the training data", 2)
    sample = validation_sample(val, rng)

    norms, val_norms = mean_row_norms(data), mean_row_norms(val)
    scale, val_scale = float(np.median(norms)), float(np.median(val_norms))
    low, high = row_norm_bounds(norms)
    if not low <= val_scale <= high:
        raise InputError(
            f"the validation rows have a norm of about {val_scale:.3g}, and the training rows {scale:.3g}: "
            "both must come from one extractor, scaled alike"
        )
    config = replace(config, row_norm=row_norm_bounds(np.concatenate([norms, val_norms])))

    learner, sampler = _Learner(config, settings, scale, device), Sampler(data, rng)
    batches = sampler.batches(settings.batch_people, settings.least_kept)
    per_epoch = sampler.batches_per_epoch(settings.batch_people)
    progress, best = Progress(batches=settings.epochs * per_epoch), None
    while progress.epoch < min(settings.epochs, progress.best_epoch + settings.patience):
        for batch in islice(batches, per_epoch):
            learner.step(batch)
            progress.batch += 1
            report(replace(progress))
        progress.epoch += 1
        if (loss := learner.validate(sample)) < progress.best_loss:
            progress.best_epoch, progress.best_loss, best = progress.epoch, loss, learner.model.to_checkpoint()
        report(replace(progress))
    if best is None:
        raise InputError("training diverged: lower the learning rate or raise the temperatures")
    return for_scaled_rows(best, scale)


class _Learner:
    """A model of the rows divided by `scale`, with its optimiser."""

    def __init__(self, config: Config, settings: Settings, scale: float, device: torch.device) -> None:
        self._scale, self._device, self._temperature = scale, device, settings.loss_temperature
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.model = CoNAN(config).to(device)
        shared = [tensor for name, tensor in self.model.named_parameters() if not name.startswith("probe.")]
        self._optimiser = torch.optim.Adam(shared, settings.learning_rate, fused=True)
        self._optimiser.add_param_group({"params": self.model.probe.parameters(), "lr": settings.probe_learning_rate})

    def step(self, batch: Dataset) -> None:
        people = torch.as_tensor(batch.people, device=self._device)
        self._optimiser.zero_grad()
        torch.autograd.backward(supervised_contrastive(self._vectors(batch), people, self._temperature))
        self._optimiser.step()

    @torch.no_grad()
    def validate(self, val: Dataset) -> float:
        """The loss between probes and gallery templates. It moves smoothly, where TAR on a few people jumps."""
        vectors = torch.cat([self._vectors(chunk) for _, chunk in val.chunks(_VALIDATION_VALUES)])
        people, roles = (torch.as_tensor(labels, device=self._device) for labels in (val.people, val.roles))
        return float(supervised_contrastive(vectors, people, self._temperature, roles))

    def _vectors(self, templates: Dataset) -> Tensor:
        rows = np.divide(templates.rows(), self._scale, dtype=np.float32)
        return forward(self.model, Batch.pack(rows, templates.lengths, templates.roles, self._device))[0]


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", name)):
        raise InputError(f"unknown device {name!r}: choose from auto, cpu, cuda, cuda:N")
    if name != "cpu" and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise UnavailableError(f"can't train on {name}: torch finds {count} CUDA devices")
    return torch.device(name)
