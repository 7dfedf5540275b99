"""Training without subject ids: each track stands for a subject, and its sharpest frames for that subject's gallery.

Frames of one track share their pose and lighting, so they agree far better than a real probe and its gallery do. CoNAN,
trained on them directly, would give the weight to whichever frames are most alike. So the contrastive loss trains a
teacher that can only score each frame's quality, and CoNAN learns to give the teacher's vectors despite intruders.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from conan_engine.arguments import ROLES
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.training.conan import PackedCoNAN
from conan_engine.training.data import TrainingData
from conan_engine.training.mixing import MixedBatch
from conan_engine.training.settings import Progress, Settings
from conan_engine.training.spectrum import Spectrum
from conan_engine.training.trainer import Trainer

_MIN_TRACKS = _MIN_ROWS = 4
_GALLERY_SHARE, _GALLERY_ROWS = 0.25, (2, 3)
_RIDGE = 0.4
_PHOTO_NORM_MARGIN = 2
_TEACHER_EPOCHS = 12
_TEACHER_LOSS = 40.0
_TEACHER_POOLED_LOSS = 2.0  # with no intruders, it can be high
# Two parts of a track score far higher than real mates do, which calls for a higher loss temperature.
_TEACHER_TEMPERATURE_FACTOR = 4


def track_notes(dataset: Dataset) -> list[str]:
    """Returns a note for each kind of template that `split_tracks` leaves out."""
    tracks, count = _usable_tracks(dataset)
    notes = []
    if short := count - len(tracks):
        notes.append(f"tracks left out, as they have fewer than {_MIN_ROWS} faces: {short:,} of {count:,}")
    if others := len(dataset) - count:
        notes.append(f"templates left out, as their role is gallery: {others:,}")
    return notes


def _usable_tracks(dataset: Dataset) -> tuple[Dataset, int]:
    """Returns the tracks that have enough faces, and the number of all tracks."""
    is_probe = dataset.roles == ROLES.index("probe")
    tracks = (dataset.select(np.flatnonzero(is_probe)) if is_probe.any() else dataset).with_faces()
    return tracks.select(np.flatnonzero(tracks.lengths >= _MIN_ROWS)), len(tracks)


def split_tracks(dataset: Dataset, name: str) -> Dataset:
    """Returns a probe and a gallery template for each track. If the data has probes, only those are tracks.

    The sharpest frames are taken to be those farthest from the mean row after whitening, because blurred faces and
    false detections gather near it.
    """
    tracks, _ = _usable_tracks(dataset)
    if len(tracks) < _MIN_TRACKS:
        raise InputError(f"{name} needs at least {_MIN_TRACKS} tracks of {_MIN_ROWS} faces, and has {len(tracks)}")
    sample = tracks.sample_rows()
    centre = sample.sum(0) / max(len(sample), 1)
    whitening = Spectrum.of(torch.from_numpy(sample - centre)).power(-0.5, _RIDGE).numpy()
    with np.errstate(all="ignore"):  # a damaged row is refused later, by name
        parts = [np.linalg.norm((chunk.rows() - centre) @ whitening, axis=1) for _, chunk in tracks.chunks()]
    sharpest_last = np.lexsort((np.concatenate(parts), tracks.template_of_row))
    enrolled = (tracks.lengths * _GALLERY_SHARE).astype(np.int64).clip(*_GALLERY_ROWS)
    return replace(
        tracks,
        row_indices=tracks.row_indices[sharpest_last],
        lengths=np.stack([tracks.lengths - enrolled, enrolled], axis=1).ravel(),
        template_ids=tracks.template_ids.repeat(2),
        subject_ids=tracks.template_ids.repeat(2),
        roles=np.tile(np.arange(2, dtype=np.int32), len(tracks)),
        media=None,
    )


def student_trainer(
    data: TrainingData, settings: Settings, config: Config, on_progress: Callable[[Progress], object]
) -> Trainer[PackedCoNAN]:
    """Trains the teacher, and returns the trainer of a CoNAN that learns from it and has its probe layer."""
    teacher = _teacher_trainer(data, settings, config)
    probe = teacher.fit(on_progress).probe
    if config.row_norm:  # some extractors give a sharp photo a longer row than any frame of a track
        config = replace(config, row_norm=(config.row_norm[0], _PHOTO_NORM_MARGIN * config.row_norm[1]))

    def build() -> PackedCoNAN:
        student = PackedCoNAN(data.pca, settings, config)
        student.probe = probe  # frozen, as the teacher is
        student.uses_pooled_loss = False
        # Their full matrices would fit the far frames too closely. They still learn through the cues and the gates.
        if student.agreement:
            for layer in (student.network.layers[0], student.network.layers[-1]):
                layer.weight.requires_grad_(False)
        return student

    def imitation_loss(vectors: Tensor, mixed: MixedBatch) -> Tensor:
        """Returns the cosine distance from the vectors that the teacher gives the templates without their intruders."""
        distances: Tensor = 1 - torch.linalg.vecdot(vectors, teacher.vectors(mixed.originals).to(vectors.device))
        return _TEACHER_LOSS * distances.mean()

    # The tracks have already lost their sharpest frames to the gallery, so they are cut only half as much.
    return Trainer(build, data, replace(settings, least_kept=(1 + settings.least_kept) / 2), imitation_loss)


def _teacher_trainer(data: TrainingData, settings: Settings, config: Config) -> Trainer[PackedCoNAN]:
    """Returns the trainer of a CoNAN whose context is a constant for each role.

    Its run is short and isn't saved. A resumed run repeats it, so it can't depend on the settings that may change then.
    """
    settings = replace(
        settings,
        intruders=0,
        close_ups=0,
        loss_temperature=_TEACHER_TEMPERATURE_FACTOR * settings.loss_temperature,
        pooled_loss=_TEACHER_POOLED_LOSS,
        epochs=_TEACHER_EPOCHS,
        patience=Settings.patience,
    )
    config = replace(config, hidden=(), summary=("token",))
    return Trainer(lambda: PackedCoNAN(data.pca, settings, config), data, settings)
