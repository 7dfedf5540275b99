"""Builds templates that hold a second person's rows, from subject ids, roles and media ids alone.

No label says which rows show a face. So a sharp frame is a gallery row that agrees with its subject's other photos,
and a minority is small enough to stay one if nearly half of a track's rows are false detections.

This is kept apart from training's augmentation, so that the test isn't the training recipe.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.data.ids import id_array
from conan_kernels.status import MIN_NORM

MAX_TRACKS = MAX_SUBJECTS = 2000
MAX_ROWS = 256
MIN_ROWS = 8
"""A shorter track gets no added frames, as two of them would be no clear minority."""

_SHARP_FRAMES = (1, 2)
_SWITCH_SHARE = (0.1, 0.45)  # the added rows, relative to the track's own
_MIN_AGREEMENT = 0.5  # relative to the photo's best row


class Mixture(NamedTuple):
    """A template to be made: one of the data, with these rows in place of its own."""

    host: int  # an index into the dataset
    rows: Integers  # indices into the matrix
    second: int  # the subject of the added rows


def build_mixtures(dataset: Dataset, rng: np.random.Generator) -> dict[str, list[Mixture]]:
    """Returns the "gallery", the "clean" tracks and each kind of mixed template. A kind may have none.

    Every template of `dataset` has rows. The gallery has one template for each subject, without its spare photo.
    """
    people = dataset.people
    probes, enrolled = _sample(dataset, rng)
    clean = [Mixture(index, _rows_of(dataset, index), people[index]) for index in probes]
    gallery, spares = [], {}
    for index in enrolled:
        kept, spare = _leave_out_photo(dataset, _rows_of(dataset, index), rng)
        gallery.append(Mixture(index, kept, people[index]))
        if len(spare):
            spares[people[index]] = Mixture(index, spare, people[index])
    tracks = [one for one in clean if len(one.rows) >= MIN_ROWS]

    def with_donors(hosts: list[Mixture], donors: list[Mixture]) -> list[tuple[Mixture, Mixture]]:
        """Draws for each host a donor of another subject, if there is one."""
        subjects = np.array([one.second for one in donors])
        choices = ((host, np.flatnonzero(subjects != host.second)) for host in hosts)
        return [(host, donors[rng.choice(others)]) for host, others in choices if len(others)]

    def sharp(host: Mixture, donor: Mixture) -> Mixture:
        return _joined(host, donor, rng.choice(_SHARP_FRAMES))

    def switched(host: Mixture, donor: Mixture) -> Mixture:
        return _joined(host, donor, max(1, int(len(host.rows) * rng.uniform(*_SWITCH_SHARE))))

    bystander_pairs = with_donors(tracks, list(spares.values()))
    # The host keeps at least two photos. The wrong photo's subject has a track, by which a takeover shows.
    with_track = {one.second for one in clean}
    multi_photo_galleries = [one for one in gallery if one.second in with_track and np.ptp(dataset.media_of(one.rows))]
    wrong_photos = [spare for subject, spare in spares.items() if subject in with_track]
    wrong_photo_pairs = with_donors(multi_photo_galleries, wrong_photos)
    has_media = dataset.media is not None  # or else the spare row may be from an enrolled photo
    return {
        "gallery": gallery,
        "clean": clean,
        "close_up": [sharp(one, spares[one.second]) for one in tracks if has_media and one.second in spares],
        "bystander": [sharp(*pair) for pair in bystander_pairs],
        "one_frame": [_joined(*pair, 1) for pair in bystander_pairs],
        "switch": [switched(*pair) for pair in with_donors(tracks, clean)],
        "wrong_photo": [_joined(host, donor, len(host.rows) // 2) for host, donor in wrong_photo_pairs],
    }


def as_dataset(dataset: Dataset, kinds: dict[str, list[Mixture]]) -> Dataset:
    """Returns the mixtures as templates over the same matrix, in the order of `kinds`."""
    mixtures = [one for kind in kinds.values() for one in kind]
    names = [f"{dataset.template_ids[one.host]} ({name})" for name, kind in kinds.items() for one in kind]
    templates = dataset.with_rows(np.array([one.host for one in mixtures]), [one.rows for one in mixtures])
    return replace(templates, template_ids=id_array(names), galleries={})


def _sample(dataset: Dataset, rng: np.random.Generator) -> tuple[Integers, Integers]:
    """Draws probes of enrolled subjects, and the longest gallery template of each of those and of other subjects."""
    people, gallery, probes = dataset.people, dataset.with_role("gallery"), dataset.with_role("probe")
    gallery = gallery[np.argsort(-dataset.lengths[gallery], kind="stable")]
    gallery = rng.permutation(gallery[np.unique(people[gallery], return_index=True)[1]])
    probes = rng.permutation(probes[np.isin(people[probes], people[gallery])])[:MAX_TRACKS]
    mates_first = np.argsort(~np.isin(people[gallery], people[probes]), kind="stable")
    return np.sort(probes), np.sort(gallery[mates_first[:MAX_SUBJECTS]])


def _leave_out_photo(dataset: Dataset, rows: Integers, rng: np.random.Generator) -> tuple[Integers, Integers]:
    """Splits a gallery template into the rows that stay, and the faces of one spare photo, the surest first."""
    _, photos = np.unique(dataset.media_of(rows), return_inverse=True)
    if not photos.any():
        return rows, rows[:0]
    units = _normalised(dataset.matrix[rows])
    sums = np.zeros((photos.max() + 1, dataset.dim), np.float32)
    np.add.at(sums, photos, units)
    agreement = np.vecdot(units, _normalised(sums.sum(0) - sums)[photos])
    order = np.argsort(-agreement, kind="stable")
    is_spare = photos == photos[rng.choice(order[: (len(rows) + 1) // 2])]
    spare = order[is_spare[order]]
    is_face = agreement[spare] >= _MIN_AGREEMENT * agreement[spare[0]]
    return rows[~is_spare], rows[spare[: max(1, is_face.sum())]]


def _joined(host: Mixture, donor: Mixture, count: int) -> Mixture:
    return Mixture(host.host, np.append(host.rows, donor.rows[:count]), donor.second)


def _rows_of(dataset: Dataset, index: int) -> Integers:
    """Returns a template's rows, or at most MAX_ROWS of them at even steps."""
    step = -(-dataset.lengths[index] // MAX_ROWS)
    return dataset.rows_of(index)[::step]


def _normalised(rows: Floats) -> Floats:
    with np.errstate(invalid="ignore", over="ignore"):  # a damaged row is refused when it is aggregated
        rows = rows.astype(np.float32)
        units: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), MIN_NORM)
    return units
