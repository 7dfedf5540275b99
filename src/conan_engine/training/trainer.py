"""The training loop, with weight averaging and early stopping, and the file from which an interrupted run resumes."""

from __future__ import annotations

import math
import pickle
import re
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from conan_engine.data import Dataset
from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import PathLike, atomic, check_torch_file
from conan_engine.training.batch import PackedBatch
from conan_engine.training.data import TrainingData
from conan_engine.training.loss import LabelledVectors, distillation, intrusion, supervised_contrastive
from conan_engine.training.method import Method
from conan_engine.training.mixing import MixedBatch, mix
from conan_engine.training.settings import Progress, Settings

_CHUNK_VALUES = 1 << 22
_EMA_STEP = 0.04
_VALIDATION_TEMPLATES, _MAX_VALIDATION_MIXES = 1500, 4
_RESUME_FORMAT = "conan-engine-training/4"
_MAY_CHANGE_ON_RESUME = ("epochs", "patience", "device", "check_extractor")
_SHOWN = {"unlabelled", *(field.name for field in fields(Settings))}
"""The settings whose saved value a refused resume quotes."""

M = TypeVar("M", bound=Method)


class Trainer(Generic[M]):
    """Trains the method that `build` returns. What it validates is an exponential moving average (decay 0.96).

    Given a `teacher`, the method takes its probe layer, and learns to pool a template as the teacher pools it without
    its intruder. `contrastive=False` leaves out the contrastive loss, for data whose mates share rows.
    """

    def __init__(
        self,
        build: Callable[[], M],
        training_data: TrainingData,
        settings: Settings,
        teacher: Method | None = None,
        *,
        contrastive: bool = True,
    ) -> None:
        self._training_data, self._settings = training_data, settings
        self._teacher, self._is_contrastive = teacher, contrastive
        self._device = find_device(settings.device)
        with torch.random.fork_rng(devices=[]):
            self._seed(epoch=0)
            self._method = build().to(self._device)
        if teacher:
            self._method.take_probe_layer(teacher)
        self._optimiser = self._method.optimiser()
        self._average = deepcopy(self._method).requires_grad_(False).eval()
        self._stateful: dict[str, Any] = {
            "method": self._method,
            "average": self._average,
            "optimiser": self._optimiser,
        }
        # A small validation set is mixed several times, as a few hard intruders would decide when training stops.
        val, rng = training_data.validation, np.random.default_rng([settings.seed, 3])
        mixes = min(math.ceil(_VALIDATION_TEMPLATES / len(val)), _MAX_VALIDATION_MIXES)
        sharpness = training_data.pca.sharpness.numpy()
        self._validation = [mix(val, val.people, settings, sharpness, rng) for _ in range(mixes)]
        self._best: dict[str, Tensor] = {}
        self._memory: LabelledVectors | None = None
        self._progress = Progress()

    @torch.random.fork_rng(devices=[])
    def fit(self, on_progress: Callable[[Progress], object], resume_file: ResumeFile | None = None) -> M:
        """Trains until the validation loss stops falling, and returns the averaged method of the best epoch."""
        if resume_file and resume_file.path.exists():
            self._restore(resume_file.load())
        else:
            self._validate()
        settings, progress, sampler = self._settings, self._progress, self._training_data.sampler
        per_epoch = sampler.batches_per_epoch(settings.batch_people)
        progress.epochs, progress.batches = settings.epochs, settings.epochs * per_epoch
        on_progress(replace(progress))
        while progress.epoch < min(settings.epochs, progress.best_epoch + settings.patience):
            self._seed(progress.epoch + 1)
            for _ in range(per_epoch):
                self._step(self._training_data.batch(progress.batch, settings))
                progress.batch += 1
                on_progress(replace(progress))
            progress.epoch += 1
            self._validate()
            if resume_file:
                resume_file.save(self._state())
            on_progress(replace(progress))
        self._average.load_state_dict(self._best)
        return self._average

    @property
    def has_learned(self) -> bool:
        """Whether any epoch did better than the start."""
        return self._progress.best_epoch > 0

    def vectors(self, templates: Dataset, method: Method | None = None) -> Tensor:
        """Returns the vectors [T, width] of the averaged method or another, on the CPU. No rows give zeros."""
        method = self._average if method is None else method.to(self._device)
        vectors = torch.cat([method(batch).cpu() for batch in self._batches(templates.without_empty())])
        with_rows = torch.from_numpy(np.flatnonzero(templates.lengths))
        return vectors.new_zeros(len(templates), vectors.shape[1]).index_copy_(0, with_rows, vectors)

    def _step(self, mixed: MixedBatch) -> None:
        """Takes one step of Adam. Subjects are numbered alike in every batch, as the memory spans batches."""
        settings, method = self._settings, self._method
        batch = PackedBatch(mixed.templates, self._training_data.scale, self._device)
        pooled = method.pool(batch)
        outputs = self._labelled(method.project(pooled, batch), mixed.subjects, batch.roles)
        loss = self._loss(outputs, mixed, across_roles=settings.across_roles, memory=self._memory)
        if method.uses_pooled_loss and not self._teacher:
            # Normalising and the probe layer hide false detections, so the model wouldn't learn to down-weight them.
            parts = pooled[0].numel() / mixed.templates.dim
            sums = outputs._replace(vectors=pooled.flatten(1) / math.sqrt(parts))
            loss += settings.pooled_loss * supervised_contrastive(sums, settings.loss_temperature, across_roles=False)
        self._optimiser.zero_grad()
        torch.autograd.backward(loss + method.penalty())
        self._optimiser.step()
        remembered = outputs.followed_by(self._memory)
        self._memory = LabelledVectors(*(part[: settings.memory].detach() for part in remembered))
        # Early on the average is over fewer steps, so that it soon forgets the initial weights.
        step = max(_EMA_STEP, 1 / (1 + self._progress.batch / 4))
        for average, newest in zip(self._average.parameters(), method.parameters(), strict=True):
            if newest.requires_grad:
                average.lerp_(newest.detach(), step)

    def _loss(
        self,
        outputs: LabelledVectors,
        mixed: MixedBatch,
        across_roles: bool = True,
        memory: LabelledVectors | None = None,
    ) -> Tensor:
        """Returns the sum of the losses on the output vectors: contrastive, distillation and intruder."""
        settings, loss = self._settings, outputs.vectors.new_zeros(())
        if self._is_contrastive:
            loss += supervised_contrastive(outputs, settings.loss_temperature, across_roles=across_roles, memory=memory)
        if self._teacher:
            loss += settings.teacher_loss * distillation(outputs.vectors, self._targets(self._teacher, mixed.originals))
        if len(intruded := mixed.intruded):
            intruders, roles = self.vectors(mixed.intruders).to(self._device), mixed.templates.roles[intruded]
            loss += settings.intruder_loss * intrusion(outputs.vectors[intruded], intruders, roles)
        return loss

    def _targets(self, teacher: Method, templates: Dataset) -> Tensor:
        """Returns the vectors [T, D] that the method would give if it pooled as the teacher does."""
        return torch.cat([self._average.project(teacher.pool(batch), batch) for batch in self._batches(templates)])

    def _batches(self, templates: Dataset) -> Iterator[PackedBatch]:
        for _, chunk in templates.chunks(_CHUNK_VALUES):
            yield PackedBatch(chunk, self._training_data.scale, self._device)

    def _validate(self) -> None:
        """Keeps the averaged weights if their validation loss is the lowest yet. TAR on few subjects is too noisy."""
        progress, loss = self._progress, 0.0
        for val in self._validation:
            outputs = self._labelled(self.vectors(val.templates), val.subjects, val.templates.roles)
            loss += float(self._loss(outputs, val)) / len(self._validation)
        if not math.isfinite(loss) and not progress.best_epoch:
            raise InputError("training diverged: lower the learning rate or raise the temperatures")
        if loss < progress.best_loss:
            progress.best_epoch, progress.best_loss = progress.epoch, loss
            self._best = deepcopy(self._average.state_dict())

    def _seed(self, epoch: int) -> None:
        """Seeds torch's CPU generator for one epoch, so that a resumed run needs no saved generator state."""
        rng = np.random.default_rng([self._settings.seed, epoch])
        torch.default_generator.manual_seed(int(rng.integers(2**63)))

    def _labelled(self, *parts: Any) -> LabelledVectors:
        return LabelledVectors(*(torch.as_tensor(part, device=self._device) for part in parts))

    def _state(self) -> dict[str, Any]:
        tensors = {name: part.state_dict() for name, part in self._stateful.items()}
        tensors |= {"best": self._best, "memory": self._memory and tuple(self._memory)}
        return {"progress": asdict(self._progress), "learner": tensors}

    def _restore(self, state: dict[str, Any]) -> None:
        tensors = state["learner"]
        for name, part in self._stateful.items():
            part.load_state_dict(tensors[name])
        self._best = tensors["best"]
        self._memory = tensors["memory"] and self._labelled(*tensors["memory"])
        self._progress = Progress(**state["progress"])


class ResumeFile:
    """A trainer's saved state. It can be loaded only by a run with the same `settings` and `inputs`."""

    def __init__(self, path: PathLike, interval: float, settings: Settings, inputs: dict[str, Any]) -> None:
        self.path, self._interval = Path(path), interval
        run = asdict(settings) | inputs
        self._run = {name: str(value) for name, value in run.items() if name not in _MAY_CHANGE_ON_RESUME}
        self._saved_at = -math.inf

    def save(self, state: dict[str, Any]) -> None:
        """Writes the state, but at most once in `interval` seconds, as a large model's takes long to write."""
        if time.monotonic() - self._saved_at >= self._interval:
            with atomic(self.path, private=True) as draft, draft.open("wb") as file:
                torch.save({"format": _RESUME_FORMAT, "run": self._run, **state}, file)
            self._saved_at = time.monotonic()

    def load(self) -> dict[str, Any]:
        """Reads the state, and refuses one that is damaged or of another run."""
        try:
            check_torch_file(self.path)
            state = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
            state = None
        if not isinstance(state, dict) or state.get("format") != _RESUME_FORMAT:
            raise InputError(f"{self.path} is damaged, or no training state of this version: delete it to start afresh")
        if changed := [name for name, value in self._run.items() if state["run"].get(name, "None") != value]:
            named = (f"{name} (it was {state['run'].get(name)})" if name in _SHOWN else name for name in changed)
            advice = "repeat that run's command, or delete the file to start afresh"
            raise InputError(f"{self.path} is of a run that differs in {', '.join(named)}: {advice}")
        return state


def find_device(name: str) -> torch.device:
    """Returns the device that the `device` setting names, and refuses one that isn't present."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", name)):
        raise InputError(f"unknown device {name!r}: choose from auto, cpu, cuda, cuda:N")
    if name != "cpu" and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise UnavailableError(f"can't train on {name}: torch finds {count} CUDA devices")
    return torch.device(name)
