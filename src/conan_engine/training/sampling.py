"""Which people, templates and rows go into a batch."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from conan_engine.arguments import Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.training.settings import Settings

MAX_TEMPLATES = 4
"""Of one person in one role, in one batch."""
MAX_ROWS = 256
"""Of one template, in one batch."""
MAX_VALIDATION_PEOPLE = 500

_MIN_BATCHES, _MAX_BATCHES = 10, 250


class Sampler:
    """Draws people with their probe and gallery templates. A draw's size is bounded, whatever the dataset's."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        groups = 2 * dataset.people + dataset.roles
        self._people = int(dataset.people.max()) + 1
        self._by_group = np.argsort(groups, kind="stable")
        self._group_starts = np.concatenate([[0], np.cumsum(np.bincount(groups, minlength=2 * self._people))])

    def batches_per_epoch(self, batch_people: int) -> int:
        return min(max(self._people // batch_people, _MIN_BATCHES), _MAX_BATCHES)

    def batch(self, number: int, settings: Settings) -> tuple[Dataset, Integers]:
        """A run's batch of that number, and its templates' people as the whole dataset numbers them.

        Batches pass over the people again and again, each time in a new order. None depends on the one before.
        """
        per_pass = max(self._people // settings.batch_people, 1)
        passes, place = divmod(number, per_pass)
        order = np.random.default_rng([settings.seed, 1, passes]).permutation(self._people)
        people = order[place * self._people // per_pass : (place + 1) * self._people // per_pass]
        rng = np.random.default_rng([settings.seed, 2, number])
        return self.draw(people, rng, settings.least_kept, settings.composed)

    def draw(
        self, people: Integers, rng: np.random.Generator, least_kept: float = 1, composed: float = 0
    ) -> tuple[Dataset, Integers]:
        """Templates of `people`. A share of them is `composed`, and each keeps from `least_kept` to all of its rows."""
        dataset, indices, places = self._dataset, [], []
        for group in (2 * people[:, None] + np.arange(2)).ravel():
            templates = self._by_group[self._group_starts[group] : self._group_starts[group + 1]]
            for index in (drawn := _some(templates, MAX_TEMPLATES, rng)):
                rows = self._compose(drawn, rng) if rng.random() < composed else self._places(index)
                kept = math.ceil(min(len(rows), MAX_ROWS) * rng.uniform(least_kept, 1))
                indices.append(index)
                places.append(_some(rows, max(kept, 1), rng))
        lengths = np.array([len(rows) for rows in places])
        chosen = replace(dataset.select(np.array(indices)), row_indices=np.concatenate(places), lengths=lengths)
        return chosen, dataset.people[indices]

    def _places(self, index: int) -> Integers:
        return self._dataset.row_indices[self._dataset.offsets[index] : self._dataset.offsets[index + 1]]

    def _compose(self, indices: Integers, rng: np.random.Generator) -> Integers:
        """The rows of some of these templates' media. Where media aren't known, a template is one medium."""
        places = np.concatenate([self._places(index) for index in indices])
        known = self._dataset.media
        media = np.repeat(indices, self._dataset.lengths[indices]) if known is None else known[places]
        distinct = np.unique(media)
        return places[np.isin(media, _some(distinct, int(rng.integers(len(distinct))) + 1, rng))]


def _some(among: Integers, count: int, rng: np.random.Generator) -> Integers:
    return among if len(among) <= count else rng.choice(among, count, replace=False)


def with_drawn_roles(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Within each subject, a random half of the templates become the gallery, and the others probes."""
    order = np.lexsort((rng.random(len(dataset)), dataset.people))
    roles = np.empty(len(dataset), np.int32)
    roles[order] = np.arange(len(dataset)) % 2  # a subject's templates are adjacent in this order
    return replace(dataset, roles=roles)


def mated_people(dataset: Dataset, name: str, least: int) -> Integers:
    """The people who have both a probe and a gallery template. Fewer than `least` is an error."""
    people = np.intersect1d(dataset.people[dataset.with_role("probe")], dataset.people[dataset.with_role("gallery")])
    if len(people) < least:
        raise InputError(
            f"{name} needs at least {least} subjects with both a probe and a gallery template, and has {len(people)}: "
            "a subject needs two templates at least"
        )
    return people


def hold_out(dataset: Dataset, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
    """Training and validation data with no person in both: a tenth is held out, or up to a third of a small set."""
    mated = mated_people(dataset, "training without validation data", 4)
    count = min(max(len(mated) // 10, min(len(mated) // 3, 10), 2), MAX_VALIDATION_PEOPLE)
    is_held = np.isin(dataset.people, rng.choice(mated, count, replace=False))
    return dataset.select(np.flatnonzero(~is_held)), dataset.select(np.flatnonzero(is_held))


def sample(dataset: Dataset, name: str, rng: np.random.Generator) -> Dataset:
    """A bounded draw of people who have both roles, with no augmentation."""
    mated = rng.permutation(mated_people(dataset, name, 2))
    return Sampler(dataset).draw(mated[:MAX_VALIDATION_PEOPLE], rng)[0]
