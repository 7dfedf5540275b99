"""Chooses the subjects, templates and rows of each batch, and the subjects that are held out for validation."""

import math
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from conan_engine.arguments import Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.training.settings import Settings

MAX_TEMPLATES = 4
"""The most templates of one subject and role in a batch."""
MAX_ROWS = 256
"""The most rows of one template in a batch."""

_MAX_VALIDATION_SUBJECTS = 500
_MIN_BATCHES, _MAX_BATCHES = 10, 250


class Sampler:
    """Draws subjects with their probe and gallery templates. A batch has a bounded size, whatever the dataset's."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._subjects = int(dataset.people.max()) + 1
        groups = 2 * dataset.people + dataset.roles  # one for each subject and role
        self._by_group = np.argsort(groups, kind="stable")
        self._group_starts = np.searchsorted(groups[self._by_group], np.arange(2 * self._subjects + 1))

    def batches_per_epoch(self, batch_subjects: int) -> int:
        return min(max(self._subjects // batch_subjects, _MIN_BATCHES), _MAX_BATCHES)

    def subjects(self, number: int, settings: Settings) -> Integers:
        """Returns the subjects of a run's batch of this number. Each pass over the subjects reshuffles them."""
        per_pass = max(self._subjects // settings.batch_people, 1)
        passes, index = divmod(number, per_pass)
        order = np.random.default_rng([settings.seed, 1, passes]).permutation(self._subjects)
        return order[index * self._subjects // per_pass : (index + 1) * self._subjects // per_pass]

    def draw(
        self, subjects: Integers, rng: Generator, least_kept: float = 1, composed: float = 0
    ) -> tuple[Dataset, Integers]:
        """Returns templates of these subjects, augmented as in `Settings`, and each one's subject in the whole data."""
        indices, row_indices = [], []
        for group in (2 * subjects[:, None] + np.arange(2)).ravel():
            templates = self._by_group[self._group_starts[group] : self._group_starts[group + 1]]
            templates = at_most(MAX_TEMPLATES, templates, rng)
            for index in templates:
                rows = self._compose(templates, rng) if rng.random() < composed else self._dataset.rows_of(index)
                kept = math.ceil(min(len(rows), MAX_ROWS) * rng.uniform(least_kept, 1))
                indices.append(index)
                row_indices.append(at_most(max(kept, 1), rows, rng))
        return self._dataset.with_rows(np.array(indices), row_indices), self._dataset.people[indices]

    def _compose(self, templates: Integers, rng: Generator) -> Integers:
        """Returns the rows of a random subset of these templates' media. Without media, a template is one medium."""
        dataset = self._dataset
        rows = np.concatenate([dataset.rows_of(index) for index in templates])
        media = np.repeat(templates, dataset.lengths[templates]) if dataset.media is None else dataset.media[rows]
        distinct = np.unique(media)
        count = int(rng.integers(len(distinct))) + 1
        return rows[np.isin(media, at_most(count, distinct, rng))]


def at_most(count: int, items: Integers, rng: Generator) -> Integers:
    """Returns the items, or a random `count` of them if there are more."""
    return items if len(items) <= count else rng.choice(items, count, replace=False)


def with_random_roles(dataset: Dataset, rng: Generator) -> Dataset:
    """Makes a random half of each subject's templates the gallery, and the others probes."""
    order = np.lexsort((rng.random(len(dataset)), dataset.people))
    roles = np.empty(len(dataset), np.int32)
    roles[order] = np.arange(len(dataset)) % 2  # a subject's templates are adjacent in this order
    return replace(dataset, roles=roles)


def mated_subjects(dataset: Dataset, name: str, minimum: int = 2) -> Integers:
    """Returns the subjects that have both a probe and a gallery template, and refuses data with too few."""
    subjects = np.intersect1d(dataset.people[dataset.with_role("probe")], dataset.people[dataset.with_role("gallery")])
    if len(subjects) < minimum:
        raise InputError(
            f"{name} needs at least {minimum} subjects with both a probe and a gallery template, "
            f"and has {len(subjects)}: a subject needs two templates at least"
        )
    return subjects


def hold_out(dataset: Dataset, rng: Generator) -> tuple[Dataset, Dataset]:
    """Splits the subjects into training and validation data, which gets a tenth, or up to a third of a small set."""
    mated = mated_subjects(dataset, "training without validation data", 4)
    at_least = max(min(len(mated) // 3, 10), 2)
    count = min(max(len(mated) // 10, at_least), _MAX_VALIDATION_SUBJECTS)
    is_held_out = np.isin(dataset.people, rng.choice(mated, count, replace=False))
    return dataset.select(np.flatnonzero(~is_held_out)), dataset.select(np.flatnonzero(is_held_out))


def sample(dataset: Dataset, name: str, rng: Generator) -> Dataset:
    """Returns a bounded sample of the subjects that have both roles, without augmentation."""
    mated = rng.permutation(mated_subjects(dataset, name))
    return Sampler(dataset).draw(mated[:_MAX_VALIDATION_SUBJECTS], rng)[0]
