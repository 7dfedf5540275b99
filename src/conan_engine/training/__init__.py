"""Trains CoNAN on labelled embeddings. Importing the package doesn't import torch, but calling `train` does.

`settings` holds the options, `data` checks and measures the data, and `sampling` draws its batches. `trainer` runs
Adam on the `loss` of any `method.Method`, which pools a `batch.PackedBatch`. `conan` is CoNAN as such a method.
Other methods go in `conan_engine.baselines`, and a new option is a field of `Settings`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from conan_engine.errors import InputError, needs_extra
from conan_engine.training.settings import NETWORK_SETTINGS, SAVE_SECONDS, Progress, Settings

if TYPE_CHECKING:
    from conan_engine.checkpoint import Checkpoint
    from conan_engine.data import Dataset
    from conan_engine.files import PathLike

__all__ = ["Progress", "Settings", "train"]


def train(
    data: Dataset,
    val: Dataset | None = None,
    *,
    progress: Callable[[Progress], object] | None = None,
    start: Checkpoint | None = None,
    state: PathLike | None = None,
    save_every: float = SAVE_SECONDS,
    **options: Any,
) -> Checkpoint:
    """Trains CoNAN, and returns the checkpoint of the epoch with the lowest validation loss.

    Without `val`, some subjects of `data` are held out. `options` are the fields of `Settings`, `progress` is called
    after every batch, and `start` is a checkpoint to fine-tune. The run resumes from the file `state` if that exists,
    and is saved there after an epoch, at most once in `save_every` seconds.
    """
    settings = Settings(**options)
    if start and (given := [name for name in NETWORK_SETTINGS if getattr(settings, name) != getattr(Settings, name)]):
        raise InputError(f"fine-tuning keeps the checkpoint's network, so {given[0]} can't be set")
    with needs_extra("train"):
        from conan_engine.training.conan import PackedCoNAN
        from conan_engine.training.data import TrainingData
        from conan_engine.training.trainer import ResumeFile, Trainer

    training_data = TrainingData(data, val, settings.seed, settings.check_extractor)
    config = training_data.checkpoint_config(settings, start.config if start else None)
    resume_file = None
    if state is not None:
        inputs = {
            "summary": config.summary,
            "hidden": config.hidden,
            "data": training_data.digest(),
            "starting checkpoint": start and start.fingerprint,
        }
        resume_file = ResumeFile(state, save_every, settings, inputs)
    trainer = Trainer(lambda: PackedCoNAN(training_data.pca, settings, config, start), training_data, settings)
    return trainer.fit(progress or (lambda _: None), resume_file).to_checkpoint()
