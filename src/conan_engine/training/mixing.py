"""Adds to a batch what a tracker adds to real tracks: other people's frames, and the subject's own close-ups.

A model that saw only intruders would learn to distrust every sharp frame. With close-ups among them, it must compare
each row with the rest of its template.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from conan_engine.arguments import ROLES, Floats, Integers
from conan_engine.data import Dataset
from conan_engine.training.settings import Settings

_GALLERY = ROLES.index("gallery")
_MAX_ADDED = (0.4, 0.5)  # by role, and relative to the template's own rows, which stay a clear majority
_MIN_ROWS = 3
_GALLERY_INTRUDERS = 0.65  # the share of a probe's intruders that are taken from the gallery, and not from a probe
_BEST_FRAMES = 0.7  # the share of those from a probe that are its sharpest frames, and not random ones


class MixedBatch(NamedTuple):
    """B templates, of which some hold another subject's rows."""

    templates: Dataset
    originals: Dataset  # the same templates without those rows
    subjects: Integers  # [B]

    @property
    def intruded(self) -> Integers:
        """The indices of the templates that hold another subject's rows."""
        return np.flatnonzero(self.templates.lengths > self.originals.lengths)

    @property
    def intruders(self) -> Dataset:
        """Each intruder's rows alone, as a gallery template, which stands for the intruder as enrolled."""
        indices = self.intruded
        added = [self.templates.rows_of(index)[self.originals.lengths[index] :] for index in indices]
        return replace(self.templates.with_rows(indices, added), roles=np.full(len(indices), _GALLERY, np.int32))


def mix(templates: Dataset, subjects: Integers, settings: Settings, sharpness: Floats, rng: Generator) -> MixedBatch:
    """Gives some probes a close-up, and some templates rows of another subject of the batch.

    A row's dot product with `sharpness` [D] is higher the more it looks like a gallery photo.
    """
    rows = _with_close_ups(templates, subjects, settings.close_ups, rng)
    kept = np.flatnonzero([len(one) for one in rows])
    rows, subjects = [rows[index] for index in kept], subjects[kept]
    originals, mixed = templates.with_rows(kept, rows), rows.copy()
    is_gallery = originals.roles == _GALLERY
    for index in np.flatnonzero((originals.lengths >= _MIN_ROWS) & (rng.random(len(rows)) < settings.intruders)):
        from_gallery = is_gallery[index] or rng.random() < _GALLERY_INTRUDERS
        if len(donors := np.flatnonzero((subjects != subjects[index]) & (is_gallery == from_gallery))):
            donor = rows[rng.choice(donors)]
            if originals.media is not None:
                donor = _one_medium(originals, donor, rng)
            if not from_gallery and rng.random() < _BEST_FRAMES:
                donor = donor[np.argsort(templates.matrix[donor] @ -sharpness)]
            else:
                donor = rng.permutation(donor)
            mixed[index] = _with_some_of(donor, rows[index], originals.roles[index], rng)
    return MixedBatch(originals.with_rows(np.arange(len(rows)), mixed), originals, subjects)


def _with_close_ups(templates: Dataset, subjects: Integers, fraction: float, rng: Generator) -> list[Integers]:
    """Returns each template's rows, after this fraction of the subjects have moved a gallery photo into their probes.

    The photo leaves the gallery, where it would be too easy a match, so a subject needs two. A gallery template of that
    photo alone is left with no rows.
    """
    rows, is_gallery = np.split(templates.row_indices, templates.offsets[1:-1]), templates.roles == _GALLERY
    enrolled = np.unique(subjects[is_gallery])
    for subject in enrolled[rng.random(len(enrolled)) < fraction]:
        gallery = np.flatnonzero((subjects == subject) & is_gallery)
        gallery_rows = np.unique(np.concatenate([rows[index] for index in gallery]))
        photo = _one_medium(templates, gallery_rows, rng)
        if len(photo) < len(gallery_rows):
            for index in gallery:
                rows[index] = rows[index][~np.isin(rows[index], photo)]
            for index in np.flatnonzero((subjects == subject) & ~is_gallery & (templates.lengths >= _MIN_ROWS)):
                rows[index] = _with_some_of(rng.permutation(photo), rows[index], templates.roles[index], rng)
    return rows


def _one_medium(templates: Dataset, rows: Integers, rng: Generator) -> Integers:
    """Returns those of the rows that share a random one's medium."""
    media = templates.media_of(rows)
    return rows[np.flatnonzero(media == rng.choice(media))]


def _with_some_of(donor: Integers, rows: Integers, role: int, rng: Generator) -> Integers:
    """Returns `rows` followed by the first few rows of `donor`, and at least one."""
    most = min(int(len(rows) * _MAX_ADDED[role]), len(donor))
    return np.append(rows, donor[: rng.integers(most) + 1])


def mixing_warnings(dataset: Dataset, settings: Settings) -> list[str]:
    """Returns a warning for each kind of mixed template that this labelled data can't give."""
    warnings = []
    if settings.intruders and dataset.lengths.max() < _MIN_ROWS:
        warnings.append(f"no template has {_MIN_ROWS} rows, so the model can't learn to keep a second person out")
    is_gallery = (dataset.roles != ROLES.index("probe"))[dataset.template_of_row]
    _, firsts = np.unique(dataset.media_of(dataset.row_indices[is_gallery]), return_index=True)
    photos = np.bincount(dataset.people[dataset.template_of_row[is_gallery][firsts]], minlength=1)
    if settings.intruders and settings.close_ups and photos.max() < 2:
        warnings.append("no subject has two gallery photos, so the model will distrust a subject's own close-ups too")
    return warnings
