"""Writes matches as CSV or JSON, as they are found, and describes their threshold."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from conan_engine.decimals import SCORE_DECIMALS
from conan_engine.files import atomic

if TYPE_CHECKING:
    from conan_engine.data import Dataset
    from conan_engine.matching import Calibration, Matches
    from conan_faces.origins import Origins

Found = dict[str, Any]
"""A probe's entry in the JSON output: its `probe_id`, its `matches`, and for one of `embed`'s, the `ORIGIN_KEYS`."""

ORIGIN_KEYS = ["best_score", "start", "end", "frames"]

_ENOUGH_ADMITTED = 5  # from here on, the true FPIR is twice the one asked for in under 3 % of calibrations
_SAME_VECTOR = 0.999


def by_probe(
    runs: Iterable[tuple[slice, Matches]],
    probes: Dataset,
    gallery: Dataset,
    threshold: float | None,
    origins: Origins | None,
) -> Iterator[Found]:
    """Yields each probe's entry, with the matches that reach `threshold`, and with `origins`, the `ORIGIN_KEYS`."""
    from conan_engine.matching.top_k import thresholded

    # A score that is shown as the threshold counts as reaching it.
    lowest = None if threshold is None else threshold - 0.5 / 10**SCORE_DECIMALS
    for span, run in runs:
        kept = thresholded(run, lowest, len(gallery))
        rows = zip(kept.indices, kept.scores, kept.found, run.scores[:, 0].tolist(), strict=True)
        for index, (best, scores, is_found, best_score) in enumerate(rows, span.start):
            best = best[is_found]
            subjects = [None] * len(best) if gallery.subject_ids is None else gallery.subject_ids[best].tolist()
            found = zip(gallery.template_ids[best].tolist(), subjects, scores.tolist(), strict=False)
            matches = [
                {"gallery_id": name, "subject_id": who or None, "score": round(s, SCORE_DECIMALS)}
                for name, who, s in found
            ]
            entry: Found = {"probe_id": str(probes.template_ids[index]), "matches": matches}
            if origins:
                entry["best_score"] = round(best_score, SCORE_DECIMALS) if isfinite(best_score) else None
                entry |= origins.span(probes.rows_of(index))
            yield entry


def calibration_notes(calibration: Calibration, strangers: Dataset) -> Iterator[str]:
    """Yields the threshold with what it was set from, and then whatever was left out or looks wrong."""
    yield (
        f"the threshold is {calibration.threshold:.{SCORE_DECIMALS}f}, for an FPIR of {calibration.fpir:g} "
        f"against a gallery of {calibration.gallery_size:,} templates; it is from {calibration.strangers:,} "
        f"templates of {calibration.people:,} strangers"
    )
    if not strangers.has_subjects:
        yield "strangers' templates with no subject_id are taken to be of different people, none of them enrolled"
    if calibration.enrolled:
        yield f"strangers' templates left out, as their subject is in the gallery: {calibration.enrolled:,}"
    if calibration.misses:
        yield f"strangers' templates left out, as they have no usable face: {calibration.misses:,}"
    if calibration.fpir * calibration.people < _ENOUGH_ADMITTED:
        enough = round(_ENOUGH_ADMITTED / calibration.fpir)
        yield f"with fewer than {enough:,} strangers, the true FPIR may be twice the one asked for, or more"
    if calibration.threshold > _SAME_VECTOR:
        yield "hardly anything can match, as some of the strangers seem to be in the gallery"


@contextmanager
def opened(output: Path | None) -> Iterator[TextIO]:
    """Yields stdout, or a file that appears only once it is complete."""
    if output:
        with atomic(output) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file
    else:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # the same bytes as in a file, whatever the locale
        yield sys.stdout


def write_json(file: TextIO, found: Iterable[Found], facts: dict[str, Any]) -> None:
    """Writes one JSON object: `facts` on the first line, and then a line for each probe."""
    file.write(json.dumps(facts | {"probes": []}).removesuffix("]}"))
    for number, entry in enumerate(found):
        file.write(("," if number else "") + "\n" + json.dumps(entry))
    file.write("\n]}\n")


def write_csv(file: TextIO, found: Iterable[Found], exact_ids: bool, more_keys: list[str]) -> bool:
    """Writes a line for each match. Returns whether any id got an apostrophe, which stops it running as a formula."""
    from conan_engine.data.ids import spreadsheet_safe

    has_marked = False

    def cell(text: str | None) -> str:
        nonlocal has_marked
        safe = text if exact_ids or not text else spreadsheet_safe(text)
        has_marked |= safe != text
        return safe or ""

    writer = csv.writer(file)
    writer.writerow(["probe_id", "rank", "gallery_id", "subject_id", "score", *more_keys])
    for entry in found:
        name, more = cell(entry["probe_id"]), [entry[key] for key in more_keys]
        lines = [
            [name, rank, cell(one["gallery_id"]), cell(one["subject_id"]), f"{one['score']:.{SCORE_DECIMALS}f}"]
            for rank, one in enumerate(entry["matches"], 1)
        ]
        writer.writerows([*line, *more] for line in lines or [[name, "", "", "", ""]])
    return has_marked
