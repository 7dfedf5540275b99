"""Measures how a pooling method copes with a second person in a track or in a gallery template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.evaluation.all_pairs import subjects_at
from conan_engine.evaluation.metrics import Estimate, as_json, mean_by_key, rate_label
from conan_engine.evaluation.mixtures import MIN_ROWS, as_dataset, build_mixtures
from conan_engine.evaluation.roc import Bootstrap, Roc, search_roc
from conan_engine.evaluation.vectors import Aggregate, cosines, unit_vectors

RATE = 1e-2
"""The FAR and the FPIR of every figure here."""

KINDS = {
    "clean": "clean",
    "close_up": "close-up",
    "bystander": "bystander",
    "switch": "switch",
    "wrong_photo": "wrong photo",
}
"""Each kind's name in JSON, and its label in tables."""

TAR = f"TAR@{rate_label(RATE)}"
_LONG_TRACK = f"a probe of {MIN_ROWS} rows or more"
_NOT_CHECKED = "With no bystander tracks, the model was not checked for letting bystanders in."
_TOO_MANY_ADMITTED, _TOO_MANY_TAKEN = 0.1, 0.5
_MEANINGS = {
    "close-up": "the track also has one or two sharp frames of its own subject.",
    "bystander": "the track also has one or two sharp frames of another enrolled subject.",
    "switch": "the track ends with a minority of frames from another subject's track.",
    "wrong photo": "the gallery template also has a photo of another subject.",
    "unmixed": "the same templates without the added rows.",
    "admitted": "strangers who get a match with one frame of a bystander, at the threshold for 1 % of clean ones.",
    "identified": "clean tracks that get their own subject at that threshold.",
    "taken": "templates whose best match is the second person.",
}


@dataclass(frozen=True, eq=False)
class MixedMetrics:
    """One method's figures on mixed tracks. A kind that the data can't give is absent."""

    tar: dict[str, Estimate] = field(default_factory=dict)  # by kind
    unmixed: dict[str, Estimate] = field(default_factory=dict)  # the TAR of the same templates, with no added rows
    taken: dict[str, Estimate] = field(default_factory=dict)  # the share whose best match is the second person
    # At the threshold that admits 1 % of strangers' clean tracks: the strangers "admitted" with one frame of a
    # bystander, and the enrolled subjects' clean tracks that are "identified".
    open_set: dict[str, Estimate] = field(default_factory=dict)

    @property
    def verification(self) -> dict[str, Estimate]:
        return {KINDS[kind]: estimate for kind, estimate in self.tar.items()}

    @property
    def verification_unmixed(self) -> dict[str, Estimate]:
        return {KINDS[kind]: estimate for kind, estimate in self.unmixed.items()}

    @property
    def identification(self) -> dict[str, Estimate]:
        return self.open_set | {f"{KINDS[kind]} taken": estimate for kind, estimate in self.taken.items()}

    @property
    def shown(self) -> list[Estimate]:
        return [*self.tar.values(), *self.identification.values()]

    @property
    def lets_bystanders_in(self) -> bool:
        """Whether a bystander gets over a tenth of strangers admitted, or takes over most tracks."""
        limits = ((self.open_set.get("admitted"), _TOO_MANY_ADMITTED), (self.taken.get("bystander"), _TOO_MANY_TAKEN))
        return any(estimate and (estimate.value or 0) > limit for estimate, limit in limits)

    def __sub__(self, other: Self) -> Self:
        """Returns the differences. Their intervals are paired if both were scored with one seed."""
        parts = ((ours, getattr(other, name)) for name, ours in vars(self).items())
        return type(self)(*({key: ours[key] - theirs[key] for key in ours} for ours, theirs in parts))

    @classmethod
    def mean(cls, runs: Sequence[Self]) -> Self:
        """Averages several models' figures on the same tracks."""
        return cls(**{name: mean_by_key([getattr(run, name) for run in runs]) for name in vars(runs[0])})

    def to_json(self) -> dict[str, Any]:
        """Returns the object that the commands print for a method."""
        by_kind = {TAR: as_json(self.tar), "unmixed": as_json(self.unmixed), "taken": as_json(self.taken)}
        return by_kind | as_json(self.open_set)


class MixedTracks:
    """A seeded sample of a labelled dataset's templates, with other rows added, on which any method can be scored.

    `dataset` comes from `Dataset.with_faces`. `counts` has the number of templates of each kind, and is empty if the
    data gives none that is mixed. `notes` says what was left out, and why.
    """

    def __init__(self, dataset: Dataset, seed: int = 0) -> None:
        dataset = dataset.without_empty()
        kinds = build_mixtures(dataset, np.random.default_rng(seed))
        self.counts = {kind: len(kinds[kind]) for kind in ("gallery", *KINDS) if kinds[kind]}
        if self.counts.keys() <= {"gallery", "clean"} or self.counts["gallery"] < 2:
            self.counts = {}
            self.notes = [
                f"There are no mixed tracks, which need two enrolled subjects and {_LONG_TRACK}.",
                _NOT_CHECKED,
            ]
            return
        self.notes = _notes(self.counts, dataset.media is not None)
        self.templates = as_dataset(dataset, kinds)
        sizes = [len(kind) for kind in kinds.values()]
        self._members = dict(zip(kinds, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True))
        hosts, seconds = np.transpose([(one.host, one.second) for kind in kinds.values() for one in kind])
        gallery = self._members["gallery"]
        enrolled = np.sort(seconds[gallery])  # subjects are numbered among these, to keep the bootstrap small
        self._subjects, self._seconds = np.searchsorted(enrolled, [dataset.people[hosts], seconds])
        _, firsts, of_host = np.unique(hosts, return_index=True, return_inverse=True)
        self._unmixed = firsts[of_host]

    def score(self, aggregate: Aggregate, *, draws: int = 0, seed: int = 0) -> MixedMetrics:
        """Calls `aggregate` once, on all the templates, and returns its figures with `draws` bootstrap resamples."""
        found = MixedMetrics()
        if not self.counts:
            return found
        score = partial(cosines, *unit_vectors(aggregate(self.templates), self.templates.template_ids))
        bootstrap = Bootstrap(self.counts["gallery"], draws, seed)
        for kind in filter(self.counts.__contains__, KINDS):
            members, others = self._members[kind], self._members["clean" if kind == "wrong_photo" else "gallery"]
            scores = score(members, others)
            found.tar[kind] = self._tar(scores, members, others, bootstrap)
            if kind != "clean":
                before = score(self._unmixed[members], others)
                found.unmixed[kind] = self._tar(before, members, others, replace(bootstrap, resamples=0))
            if kind not in ("clean", "close_up"):
                is_second = self._seconds[members, None] == self._subjects[others]
                second, rest = _best(scores, is_second), _best(scores, ~is_second)
                is_taken = (second >= rest) & (second > -np.inf)
                found.taken[kind] = bootstrap.shares(is_taken[:, None], self._subjects[members])[0]

        # With its own subject left out of the gallery, a track is a stranger's.
        mates, strangers, subjects = self._search(score, "clean")
        searches = {"identified": (np.where(mates > strangers, mates, -np.inf), subjects)}
        if "bystander" in self.counts:
            searches = {"admitted": self._search(score, "one_frame")[1:], **searches}
        rates = {
            name: search_roc(*one, strangers, subjects, bootstrap).tar_at([RATE])[RATE]
            for name, one in searches.items()
        }
        # Both thresholds keep the FPIR, so the lower one gives both rates.
        lowest = min((rate.threshold for rate in rates.values() if rate.threshold is not None), default=None)
        found.open_set.update({name: replace(rate, threshold=lowest) for name, rate in rates.items()})
        return found

    def _tar(self, scores: Floats, left: Integers, right: Integers, bootstrap: Bootstrap) -> Estimate:
        ours, theirs = self._subjects[left], self._subjects[right]
        is_mated = ours[:, None] == theirs
        roc = Roc(scores[is_mated], np.repeat(ours, is_mated.sum(1)), bootstrap)
        roc.add(scores[~is_mated], partial(subjects_at, ours, theirs, is_mated))
        return roc.tar_at([RATE])[RATE]

    def _search(self, score: Callable[[Integers, Integers], Floats], kind: str) -> tuple[Floats, Floats, Integers]:
        """Returns for each track of this kind its mate's score, the best score of another subject, and its subject."""
        tracks, gallery = self._members[kind], self._members["gallery"]
        scores, is_mated = score(tracks, gallery), self._subjects[tracks, None] == self._subjects[gallery]
        return _best(scores, is_mated), _best(scores, ~is_mated), self._subjects[tracks]


def mixed_legend(results: Sequence[MixedMetrics]) -> list[str]:
    """Returns a line for each term in the tables of these results."""
    labels = " ".join(label for one in results for label in ("unmixed", *one.verification, *one.identification))
    return [f"{term}: {meaning}" for term, meaning in _MEANINGS.items() if term in labels]


def _best(scores: Floats, among: Any) -> Floats:
    best: Floats = scores.max(1, where=among, initial=-np.inf)
    return best


def _notes(counts: dict[str, int], has_media: bool) -> list[str]:
    """Says how many templates there are of each kind, and what the data lacks for the others."""
    photos = "photos" if has_media else "rows"
    needs = {
        "close_up": f"{_LONG_TRACK} whose subject has two gallery photos" if has_media else "media ids",
        "bystander": f"{_LONG_TRACK}, and another subject with two gallery {photos}",
        "switch": f"{_LONG_TRACK}, and a probe of another enrolled subject",
        "wrong_photo": f"a subject with three gallery {photos} and another with two, who both have probes",
    }
    sizes = ", ".join(f"{counts[kind]:,} {label}" for kind, label in KINDS.items() if kind in counts)
    notes = [f"Mixed tracks: {sizes}, with a gallery of {counts['gallery']:,}."]
    notes += [
        f"The {KINDS[kind]} is left out, as it needs {need}." for kind, need in needs.items() if kind not in counts
    ]
    if "bystander" not in counts:
        notes.append(_NOT_CHECKED)
    elif not has_media:
        notes.append("Without media ids, a bystander's frame may be from an enrolled photo, which overstates its harm.")
    return notes
