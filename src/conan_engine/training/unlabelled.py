"""Training without subject ids: each track stands for a subject, and its sharpest frames for that subject's gallery.

Frames of one track share their pose and lighting, so they agree far better than a real probe and its gallery do. CoNAN,
trained on them with the contrastive loss, would give the weight to whichever frames are most alike. So only the teacher
has that loss, and CoNAN has just the distillation and intruder losses.

To keep a bystander's close-up out, CoNAN must have seen rows like a photo's, and tracks have none. The teacher's probe
layer maps a frame towards the gallery, so the *restored* frames that it gives stand in for them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional as F

from conan_engine.arguments import ROLES, Floats, Integers
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.data.arrays import Matrix
from conan_engine.errors import InputError
from conan_engine.training.batch import PackedBatch
from conan_engine.training.conan import PackedCoNAN
from conan_engine.training.data import TrainingData
from conan_engine.training.sampling import MAX_ROWS, at_most
from conan_engine.training.settings import Progress, Settings
from conan_engine.training.spectrum import Spectrum
from conan_engine.training.teacher import Teacher, train_teacher
from conan_engine.training.trainer import Trainer

_MIN_TRACKS = _MIN_ROWS = 4
_ENOUGH_TRACKS = 200
_GALLERY_SHARE, _GALLERY_ROWS = 0.25, (2, 3)
_RIDGE = 0.4
_PHOTO_NORM_MARGIN = 2
_OUTPUT_WHITENING = 0.2  # the strength with which the trained probe layer's outputs are whitened
_WHITENING_TRACKS = 8192
_TEACHER_LOSS_FACTOR = 8  # it stands in for the contrastive loss too
# Two parts of a track score far higher than real mates do, so the teacher's loss temperature is higher still.
_SPLIT_TEMPERATURE_FACTOR = 3


def describe_tracks(dataset: Dataset) -> tuple[list[str], list[str]]:
    """Returns notes on the templates that `split_tracks` leaves out, and warnings about training on the others."""
    tracks, count = _usable_tracks(dataset)
    notes = []
    if short := count - len(tracks):
        notes.append(f"tracks left out, as they have fewer than {_MIN_ROWS} faces: {short:,} of {count:,}")
    if others := len(dataset) - count:
        notes.append(f"templates left out, as their role is gallery: {others:,}")
    warnings = replace(dataset, subject_ids=dataset.template_ids).subject_warnings()  # such as a track named -1
    if _MIN_TRACKS <= len(tracks) < _ENOUGH_TRACKS:
        advice = f"Use {_ENOUGH_TRACKS} or more."
        warnings.append(f"With only {len(tracks)} tracks, the model may be worse than mean pooling. {advice}")
    return notes, warnings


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
    split = replace(
        tracks,
        row_indices=tracks.row_indices[sharpest_last],
        lengths=np.stack([tracks.lengths - enrolled, enrolled], axis=1).ravel(),
        template_ids=tracks.template_ids.repeat(2),
        subject_ids=tracks.template_ids.repeat(2),
        roles=np.tile(np.arange(2, dtype=np.int32), len(tracks)),
        media=None,
    )
    # Training would drop a half that has no magnitude, and its other half must go with it.
    has_both = split.with_faces().lengths.reshape(-1, 2).all(1)
    return split.select(np.flatnonzero(has_both.repeat(2)))


def student_trainer(
    data: TrainingData, settings: Settings, config: Config, on_progress: Callable[[Progress], object]
) -> Trainer[PackedCoNAN]:
    """Trains the teacher on tracks from `split_tracks`, and returns the trainer of a CoNAN that learns from it."""
    temperature = _SPLIT_TEMPERATURE_FACTOR * settings.loss_temperature
    teacher = train_teacher(data, replace(settings, loss_temperature=temperature), config, on_progress)
    rng = np.random.default_rng([settings.seed, 4])
    _whiten_probe_layer(teacher, _sample_of_tracks(data.training, rng.spawn(1)[0]), data.scale)
    data = data.transformed(partial(with_restored_gallery, teacher=teacher, scale=data.scale, rng=rng), rng)
    if config.row_norm:  # some extractors give a sharp photo a longer row than any frame of a track
        config = replace(config, row_norm=(config.row_norm[0], _PHOTO_NORM_MARGIN * config.row_norm[1]))
    settings = replace(settings, teacher_loss=_TEACHER_LOSS_FACTOR * settings.teacher_loss)
    return Trainer(lambda: PackedCoNAN(data.pca, settings, config), data, settings, teacher, contrastive=False)


def _sample_of_tracks(split: Dataset, rng: Generator) -> Dataset:
    """Returns a bounded sample of the tracks of `split_tracks`, each as one probe with rows of both its halves."""
    probes = np.sort(at_most(_WHITENING_TRACKS, split.with_role("probe"), rng))
    tracks = (np.append(split.rows_of(index), split.rows_of(index + 1)) for index in probes)
    return split.with_rows(probes, [at_most(MAX_ROWS, rows, rng) for rows in tracks])


def _whiten_probe_layer(teacher: Teacher, tracks: Dataset, scale: float) -> None:
    """Centres and partly whitens the probe layer's outputs for whole tracks, which it wasn't trained on."""
    assert teacher.probe is not None
    batches = (PackedBatch(chunk, scale, teacher.centre.device) for _, chunk in tracks.chunks())
    pooled = torch.cat([teacher.pool(batch) for batch in batches])
    outputs = teacher.probe(pooled - teacher.centre)
    mean = outputs.mean(0)
    whitening = Spectrum.of((outputs - mean).cpu()).whitening(_OUTPUT_WHITENING).to(mean.device)
    teacher.probe.weight.copy_(whitening @ teacher.probe.weight)
    teacher.probe.bias.copy_(whitening @ (teacher.probe.bias - mean))


def with_restored_gallery(split: Dataset, teacher: Teacher, scale: float, rng: Generator) -> Dataset:
    """Makes each probe of `split_tracks` the whole track again, and restores the frames of each gallery template.

    Half of the gallery templates also get an ordinary frame of their track, as an enrolment can hold a poor photo.
    """
    rows = []
    for index in split.with_role("probe"):
        far, sharpest = split.rows_of(index), split.rows_of(index + 1)
        poor = rng.choice(far, rng.integers(2))
        rows += [np.append(far, sharpest), np.append(sharpest + len(split.matrix), poor)]
    matrix = cast(Matrix, _WithRestoredRows(split.matrix, teacher, scale))
    return replace(split.with_rows(np.arange(len(split)), rows), matrix=matrix)


class _WithRestoredRows:
    """A matrix of R rows, and R more that are computed when read. Row R + i is row i restored, with the same norm."""

    def __init__(self, matrix: Matrix, teacher: Teacher, scale: float) -> None:
        self.shape = (2 * len(matrix), matrix.shape[1])
        self._matrix, self._teacher, self._scale = matrix, teacher, scale

    def __getitem__(self, index: Integers | slice) -> Floats:
        assert self._teacher.probe is not None
        halves, indices = np.divmod(np.r_[index], len(self._matrix))
        rows = self._matrix[indices].astype(np.float32)
        frames = torch.as_tensor(rows[halves == 1], device=self._teacher.centre.device)
        directions = F.normalize(self._teacher.probe(frames / self._scale - self._teacher.centre), dim=1)
        rows[halves == 1] = (directions * frames.norm(dim=1, keepdim=True)).cpu().numpy()
        return rows
