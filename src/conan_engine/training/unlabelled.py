"""Training without subject ids: each track stands for a subject, and its sharpest frames for that subject's gallery.

Frames of one track share their pose and lighting, so they agree far better than a real probe and its gallery do. CoNAN,
trained on them directly, would give the weight to whichever frames are most alike. So the contrastive loss trains a
teacher that can only score each frame's quality, and CoNAN learns to give the teacher's vectors despite intruders.
"""

from dataclasses import replace

import numpy as np
import torch

from conan_engine.arguments import ROLES
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.training.conan import PackedCoNAN
from conan_engine.training.data import TrainingData
from conan_engine.training.settings import Settings
from conan_engine.training.spectrum import Spectrum
from conan_engine.training.trainer import Trainer

_MIN_TRACKS = _MIN_ROWS = 4
_GALLERY_SHARE, _GALLERY_ROWS = 0.25, (2, 3)
_TEACHER_EPOCHS = 12
_SOFTER = 3  # two parts of a track score far higher than real mates do, which calls for a higher loss temperature


def split_tracks(dataset: Dataset, name: str) -> Dataset:
    """Returns a probe and a gallery template for each track. If the data has probes, only those are tracks.

    The sharpest frames are taken to be those farthest from the mean row after whitening, because blurred faces and
    false detections gather near it.
    """
    is_probe = dataset.roles == ROLES.index("probe")
    tracks = (dataset.select(np.flatnonzero(is_probe)) if is_probe.any() else dataset).with_faces()
    tracks = tracks.select(np.flatnonzero(tracks.lengths >= _MIN_ROWS))
    if len(tracks) < _MIN_TRACKS:
        raise InputError(f"{name} needs at least {_MIN_TRACKS} tracks of {_MIN_ROWS} faces, and has {len(tracks)}")
    sample = tracks.sample_rows()
    centre = sample.mean(0)
    whitening = Spectrum.of(torch.from_numpy(sample - centre)).power(-0.5, 0.4).numpy()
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


def student_trainer(data: TrainingData, settings: Settings, config: Config) -> Trainer[PackedCoNAN]:
    """Trains the teacher, and returns the trainer of a CoNAN that has the teacher's probe layer."""
    settings = replace(settings, close_ups=0)  # a track's own frames would pass for close-ups far too easily
    # The teacher's run is short and isn't saved. A resumed run repeats it, so it can't depend on when that run ends.
    temperature = _SOFTER * settings.loss_temperature
    plain = replace(
        settings, intruders=0, loss_temperature=temperature, epochs=_TEACHER_EPOCHS, patience=Settings.patience
    )
    quality_only = replace(config, hidden=(), summary=("token",))  # its context is a constant for each role
    teacher = Trainer(lambda: PackedCoNAN(data.pca, plain, quality_only), data, plain)
    probe = teacher.fit(lambda _: None).probe

    def build() -> PackedCoNAN:
        student = PackedCoNAN(data.pca, settings, config)
        student.probe = probe  # frozen, as the teacher is
        return student

    return Trainer(build, data, settings, teacher=teacher.vectors)
