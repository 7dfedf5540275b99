"""Adam on the contrastive loss, until the validation people stop gaining."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from conan_engine.errors import InputError, UnavailableError
from conan_engine.training.corpus import Corpus
from conan_engine.training.geometry import Geometry
from conan_engine.training.learner import Learner
from conan_engine.training.method import Method
from conan_engine.training.resume import StateFile
from conan_engine.training.settings import Progress, Report, Settings

Build = Callable[[Geometry, Settings], Method]


def fit(build: Build, corpus: Corpus, settings: Settings, report: Report, state: StateFile | None = None) -> Learner:
    """A learner whose `average` is that of the best epoch. The start counts as epoch 0."""
    device = find_device(settings.device)
    with torch.random.fork_rng(devices=[]):
        _seed_torch(settings.seed, 0)
        learner = Learner(build(corpus.geometry, settings), settings, corpus.scale, device)
        per_epoch = corpus.sampler.batches_per_epoch(settings.batch_people)
        progress = state.restore(learner) if state else None
        if progress is None:
            _judge(learner, corpus, progress := Progress(batches=0))
        progress.batches = settings.epochs * per_epoch
        report(replace(progress))
        while progress.epoch < min(settings.epochs, progress.best_epoch + settings.patience):
            _seed_torch(settings.seed, progress.epoch + 1)
            for _ in range(per_epoch):
                learner.step(*corpus.sampler.batch(progress.batch, settings))
                progress.batch += 1
                report(replace(progress))
            progress.epoch += 1
            _judge(learner, corpus, progress)
            if state:
                state.save(learner, progress)
            report(replace(progress))
    learner.return_to_best()
    return learner


def _judge(learner: Learner, corpus: Corpus, progress: Progress) -> None:
    loss = learner.validate(corpus.validation)
    if not math.isfinite(loss) and not progress.best_epoch:
        raise InputError("training diverged: lower the learning rate or raise the temperatures")
    if loss < progress.best_loss:
        progress.best_epoch, progress.best_loss = progress.epoch, loss
        learner.keep_as_best()


def _seed_torch(seed: int, epoch: int) -> None:
    """Anew for each epoch, so that a resumed run needs no generator's state. Only the CPU's is ever drawn from."""
    torch.default_generator.manual_seed(int(np.random.default_rng([seed, epoch]).integers(2**63)))


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", name)):
        raise InputError(f"unknown device {name!r}: choose from auto, cpu, cuda, cuda:N")
    if name != "cpu" and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise UnavailableError(f"can't train on {name}: torch finds {count} CUDA devices")
    return torch.device(name)
