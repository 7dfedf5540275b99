"""Trains CoNAN on embeddings. Importing the package doesn't import torch, but calling `train` does.

`settings` holds the options, `data` checks and measures the data, `sampling` draws its batches, and `mixing` adds
other people's rows to them. `trainer` runs Adam on the `loss` of any `method.Method`, which pools a
`batch.PackedBatch`. `conan` is CoNAN as such a method, with its `attention` and its `agreement` terms, and `teacher` is
the small one that it learns from. `unlabelled` trains both from tracks alone. `rescaling` and `calibration` suit the
result to a reduced precision, and `non_mated` measures how high it scores different people.

Other methods go in `conan_engine.baselines`, and a new option is a field of `Settings`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from conan_engine.errors import InputError, MissingSubjectError, Setting, needs_extra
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
    unlabelled: bool = False,
    state: PathLike | None = None,
    save_every: float = SAVE_SECONDS,
    **options: Any,
) -> Checkpoint:
    """Trains CoNAN, and returns the checkpoint of the epoch with the lowest validation loss.

    Without `val`, some subjects of `data` are held out. `options` are the fields of `Settings`, `progress` is called
    after every batch, first of the teacher and then of CoNAN, and `start` is a checkpoint to fine-tune. The run resumes
    from the file `state` if that exists, and is saved there after an epoch, at most once in `save_every` seconds. With
    `unlabelled`, every probe template is a track of an unknown person, and subject ids are ignored.
    """
    settings, report = Settings(**options), progress or (lambda _: None)
    if start and (given := [name for name in NETWORK_SETTINGS if getattr(settings, name) != getattr(Settings, name)]):
        raise InputError(f"fine-tuning keeps the checkpoint's network, so {given[0]} can't be set")
    if start and settings.teacher_loss not in (0, Settings.teacher_loss):
        raise InputError("fine-tuning has no teacher, so its loss can't be set", Setting("teacher_loss"))
    if start and unlabelled:
        raise InputError(
            "fine-tuning needs subject ids: a model that is trained on tracks alone starts afresh, from no checkpoint"
        )
    if unlabelled and not settings.teacher_loss:
        raise InputError("training without subject ids needs a teacher loss above 0", Setting("teacher_loss"))
    with needs_extra("train"):
        import torch

        from conan_engine.training import calibration
        from conan_engine.training.conan import PackedCoNAN
        from conan_engine.training.data import TrainingData
        from conan_engine.training.non_mated import measure_tails
        from conan_engine.training.teacher import train_teacher
        from conan_engine.training.trainer import ResumeFile, Trainer
        from conan_engine.training.unlabelled import split_tracks, student_trainer
        from conan_engine.untrained import is_untrained

    if unlabelled:
        data, val = split_tracks(data, "the training data"), val and split_tracks(val, "the validation data")
    with suggesting_unlabelled(start):
        training_data = TrainingData(data, val, settings.seed, settings.check_extractor)
    config = training_data.checkpoint_config(settings, start.config if start else None)
    resume_file = None
    if state is not None:
        inputs = {
            "unlabelled": unlabelled,
            "summary": config.summary,
            "hidden": config.hidden,
            "data": training_data.digest(),
            "extractor_hash": training_data.extractor_hash,
            "starting checkpoint": start and start.fingerprint,
        }
        resume_file = ResumeFile(state, save_every, settings, inputs)
    if start and is_untrained(start.config, start.fingerprint):
        start = None  # its size is kept, but it has no weights worth keeping
    with torch.inference_mode(False):  # which also turns gradients on, whatever the caller's mode
        if resume_file and resume_file.path.exists():
            resume_file.load()  # refuses another run's file before the teacher is trained
        if unlabelled:
            trainer = student_trainer(training_data, settings, config, report)
        else:
            has_teacher = settings.teacher_loss and not start
            teacher = train_teacher(training_data, settings, config, report) if has_teacher else None
            build = partial(PackedCoNAN, training_data.pca, settings, config, start)
            trainer = Trainer(build, training_data, settings, teacher)
        network = trainer.fit(report, resume_file)
        samples = [training_data.batch(number, settings).templates for number in range(calibration.BATCHES)]
        limit = calibration.UNLABELLED_LIMIT if unlabelled else calibration.LIMIT
        checkpoint = calibration.with_float32_layers(network.finished(samples[0], trainer.has_learned), samples, limit)
        # Tracks alone show neither how photos score, nor which pairs are of different people.
        tails = None if unlabelled else measure_tails(checkpoint, training_data, settings.seed)
        return replace(checkpoint, config=replace(checkpoint.config, non_mated_tails=tails))


@contextmanager
def suggesting_unlabelled(start: Checkpoint | None) -> Iterator[None]:
    """Adds to the block's refusal of data without subject ids that training can do without, unless it fine-tunes."""
    try:
        yield
    except MissingSubjectError as error:
        if start:
            raise
        message = f"{error.message}; a model can also learn from tracks alone"
        raise MissingSubjectError(message, *error.settings, Setting("unlabelled", True)) from None
