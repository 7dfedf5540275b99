"""Chooses the non-mated tails from which `match` sets its default threshold, and which `aggregate` records for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from conan_cli.output.stderr import note
from conan_engine.errors import InputError
from conan_engine.tails import MIN_SUBJECTS, NonMatedTails

if TYPE_CHECKING:
    from conan_cli.options.aggregator import AggregatorOptions
    from conan_engine.data import Dataset
    from conan_faces.origins import Origins

TRAINING_NEEDS = f"{MIN_SUBJECTS} or more labelled subjects who have both tracks and gallery photos"
"""What `train` needs to measure the tails."""

_SMALL_FACE = 32  # pixels of width; with smaller faces in the gallery, strangers scored higher


def require_tails(parts: list[Dataset], aggregator: AggregatorOptions, fingerprint: int | None) -> NonMatedTails:
    """Returns the model's tails for this fingerprint, or else those of the first part that records any, or refuses."""
    tails = aggregator.non_mated_tails().get(fingerprint) if aggregator.is_given() and fingerprint else None
    tails = tails or next((part.non_mated_tails for part in parts if part.non_mated_tails), None)
    if tails:
        return tails
    if aggregator.is_given():
        fault = f"this model has no default threshold, which `train` measures on {TRAINING_NEEDS}: give"
    else:
        fault = "these vectors record no default threshold: give --model if theirs has one, or"
    raise InputError(f"{fault} --fpir with --strangers, or --threshold (-1 lists the nearest whatever their scores)")


def suited_to_gallery(tails: NonMatedTails, dataset: Dataset, origins: Origins | None) -> NonMatedTails:
    """Returns stricter tails, with a note, if a gallery template has only small faces, which strangers resemble."""
    if origins and (raised := tails.for_poor_gallery()) != tails:
        gallery = dataset.select(dataset.with_role("gallery"))
        for index, name in enumerate(gallery.template_ids.tolist()):
            widths = origins.widths[gallery.rows_of(index)]
            if (widths < _SMALL_FACE).any() and not (widths >= _SMALL_FACE).any():  # a photo with no face has NaN
                note(f"the default threshold is raised, as {name!r} has no face of {_SMALL_FACE} pixels' width or more")
                return raised
    return tails
