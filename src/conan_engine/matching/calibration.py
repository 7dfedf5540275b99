"""Sets the threshold that admits a given share of strangers, who are people that aren't enrolled."""

from dataclasses import dataclass
from math import floor
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.data.ids import canonical
from conan_engine.decimals import SCORE_DECIMALS
from conan_engine.errors import InputError, Setting
from conan_engine.matching.top_k import has_face, require_comparable, top_k

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Calibration:
    """A threshold, and what it was set from. It holds for one checkpoint and one gallery."""

    threshold: float
    fpir: float  # the false positive identification rate that was asked for
    gallery_size: int  # in templates
    strangers: int  # the templates that it was set from
    people: int  # how many people those are of
    enrolled: int  # templates left out, as their subject is in the gallery
    misses: int  # templates left out, as they have no usable face


def calibrate_on(strangers: Dataset, gallery: Dataset, fpir: float) -> Calibration:
    """Returns the threshold at which a new stranger gets a match in `gallery` with a probability of at most `fpir`.

    Every template is one vector, or none. Strangers who are enrolled, or have no usable face, are left out.
    """
    require_comparable(strangers, gallery, "strangers")
    kept, people, enrolled = choose_strangers(strangers, gallery, fpir, has_face(strangers, "strangers"))
    scores = np.concatenate([best.scores[:, 0] for _, best in top_k(strangers.select(kept), gallery, 1)])
    if np.isinf(scores).any():
        raise InputError("the gallery has no template with a usable face, so no threshold can be set against it")
    threshold, misses = _threshold(scores, people, fpir), len(strangers) - len(kept) - enrolled
    return Calibration(threshold, float(fpir), len(gallery), len(kept), int(people.max()) + 1, enrolled, misses)


def check_fpir(fpir: object) -> None:
    """Refuses anything but a number between 0 and 1."""
    if not (isinstance(fpir, Real) and 0 < float(fpir) < 1):
        raise InputError(f"the FPIR must lie between 0 and 1, as 0.01 does for 1 %, not {fpir!r}", Setting("fpir"))


def choose_strangers(
    strangers: Dataset, gallery: Dataset, fpir: float, is_usable: NDArray[np.bool_]
) -> tuple[Integers, Integers, int]:
    """Chooses the strangers' templates that are usable and not of an enrolled person.

    It returns their indices, a number for each one's person, and the count of templates left out as enrolled. It
    refuses fewer than 1 / `fpir` people. A template with no subject counts as a person of its own.
    """
    check_fpir(fpir)
    subjects = [""] * len(strangers) if strangers.subject_ids is None else strangers.subject_ids.tolist()
    in_gallery = set(map(canonical, gallery.subjects()))
    is_enrolled = np.array([canonical(name) in in_gallery for name in subjects], np.bool_)
    kept, enrolled = np.flatnonzero(is_usable & ~is_enrolled), int(is_enrolled.sum())
    numbers: dict[str | int, int] = {}
    people = [numbers.setdefault(canonical(subjects[i]) or i, len(numbers)) for i in kept.tolist()]

    if len(numbers) < (needed := np.ceil(1 / float(fpir) - _ROUNDING)):
        reasons = {
            "are of enrolled people": enrolled,
            "have no usable face": len(strangers) - len(kept) - enrolled,
            "repeat a person": len(kept) - len(numbers),
        }
        listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
        raise InputError(
            f"too few strangers: an FPIR of {fpir:g} needs at least {needed:,.0f} different people who aren't "
            f"enrolled, and these are {len(numbers):,}"
            + (f" (of their {len(strangers):,} templates, {listed})" if listed else ""),
            Setting("strangers"),
            Setting("fpir"),
        )
    return kept, np.array(people, np.int64), enrolled


def _threshold(scores: Floats, people: Integers, fpir: float) -> float:
    """Returns the lowest threshold for which (people admitted + 1) / (people + 1) is at most `fpir`.

    This is the order statistic of split conformal prediction, in which the 1 stands for the next stranger. One person's
    templates score alike, so they share one vote: a person is admitted by the share of their templates that are.
    """
    sizes, order = np.bincount(people), np.argsort(-scores)
    admitted = np.cumsum(1 / sizes[people[order]])
    highest_rejected = scores[order][np.searchsorted(admitted[:-1], fpir * (len(sizes) + 1) - 1 + _ROUNDING, "right")]
    # A whole last decimal lies between the two, so that a tie stays rejected however its product is rounded.
    return float((floor(float(highest_rejected) * 10**SCORE_DECIMALS) + 2) / 10**SCORE_DECIMALS)
