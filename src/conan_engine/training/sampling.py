"""Which people, templates and rows go into a batch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.templates import Integers

MAX_TEMPLATES = 4
"""Of one person in one role, in one batch."""
MAX_ROWS = 256
"""Of one template, in one batch."""
MAX_VALIDATION_PEOPLE = 500

_MIN_BATCHES = 10


class Sampler:
    """Draws people with their probe and gallery templates. A draw's size is bounded, whatever the dataset's."""

    def __init__(self, dataset: Dataset, rng: np.random.Generator) -> None:
        self._dataset, self._rng = dataset, rng
        groups = 2 * dataset.people + dataset.roles
        self.people = int(dataset.people.max()) + 1
        counts = np.bincount(groups, minlength=2 * self.people)
        self._templates = np.split(np.argsort(groups, kind="stable"), np.cumsum(counts)[:-1])

    def batches_per_epoch(self, batch_people: int) -> int:
        return max(self.people // batch_people, _MIN_BATCHES)

    def batches(self, batch_people: int, least_kept: float) -> Iterator[Dataset]:
        """Endless passes over the people, each in a new order."""
        while True:
            for people in np.array_split(self._rng.permutation(self.people), max(self.people // batch_people, 1)):
                yield self.draw(people, least_kept)

    def draw(self, people: Integers, least_kept: float = 1.0) -> Dataset:
        """Templates of `people`, each cut to a random share of its rows, from `least_kept` to 1."""
        rng = self._rng
        groups = [self._templates[2 * person + role] for person in people.tolist() for role in (0, 1)]
        drawn = self._dataset.select(np.concatenate([self._some(group, MAX_TEMPLATES) for group in groups]))
        lengths = np.ceil(np.minimum(drawn.lengths, MAX_ROWS) * rng.uniform(least_kept, 1, len(drawn)))
        lengths = np.maximum(lengths, 1).astype(np.int64)
        places = np.concatenate(list(map(self._some, np.split(drawn.places, drawn.offsets[1:-1]), lengths.tolist())))
        return Dataset(drawn.matrix, places, lengths, drawn.template_ids, drawn.roles, drawn.subject_ids)

    def _some(self, among: Integers, count: int) -> Integers:
        return among if len(among) <= count else self._rng.choice(among, count, replace=False)


def mated_people(dataset: Dataset, name: str, least: int) -> Integers:
    """The people who have both a probe and a gallery template. Fewer than `least` is an error."""
    people = np.intersect1d(dataset.people[dataset.with_role("probe")], dataset.people[dataset.with_role("gallery")])
    if len(people) < least:
        raise InputError(
            f"{name} needs at least {least} subjects with both a probe and a gallery template, and has {len(people)}"
        )
    return people


def hold_out(dataset: Dataset, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
    """Training and validation data with no person in both: a tenth is held out, or up to a third of a small set."""
    mated = mated_people(dataset, "training without validation data", 4)
    count = min(max(len(mated) // 10, min(len(mated) // 3, 10), 2), MAX_VALIDATION_PEOPLE)
    is_held = np.isin(dataset.people, rng.choice(mated, count, replace=False))
    return dataset.select(np.flatnonzero(~is_held)), dataset.select(np.flatnonzero(is_held))


def validation_sample(val: Dataset, rng: np.random.Generator) -> Dataset:
    """The one draw that every epoch is judged on."""
    mated = rng.permutation(mated_people(val, "the validation data", 2))
    return Sampler(val, rng).draw(mated[:MAX_VALIDATION_PEOPLE])
