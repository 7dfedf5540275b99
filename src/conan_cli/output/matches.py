"""Writes matches as CSV or JSON, as they are found, and describes their threshold."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

from conan_engine.decimals import SCORE_DECIMALS

if TYPE_CHECKING:
    from conan_engine.data import Dataset
    from conan_engine.matching import Calibration, Matches

Found = tuple[str, list[dict[str, Any]]]
"""A probe's id, and its matches."""

_ENOUGH_ADMITTED = 5  # from here on, the true FPIR is twice the one asked for in under 3 % of calibrations
_SAME_VECTOR = 0.999

# Where the list separator is a semicolon or a tab, a spreadsheet starts a cell there, even inside quotes.
_NEEDS_APOSTROPHE = re.compile(r"""(^|[;\t\r\n])(?='|[ "]*[=+\-@])""")


def by_probe(runs: Iterable[tuple[slice, Matches]], probes: Dataset, gallery: Dataset) -> Iterator[Found]:
    """Yields each probe's id and matches, with the keys of the JSON output."""
    for span, run in runs:
        rows = zip(probes.template_ids[span].tolist(), run.indices, run.scores, run.found, strict=True)
        for probe, best, scores, is_found in rows:
            best = best[is_found]
            subjects = [None] * len(best) if gallery.subject_ids is None else gallery.subject_ids[best].tolist()
            found = zip(gallery.template_ids[best].tolist(), subjects, scores.tolist(), strict=False)
            matches = [
                {"gallery_id": name, "subject_id": who or None, "score": round(s, SCORE_DECIMALS)}
                for name, who, s in found
            ]
            yield probe, matches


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


def write_json(file: TextIO, found: Iterable[Found], facts: dict[str, Any]) -> None:
    """Writes one JSON object: `facts` on the first line, and then a line for each probe."""
    file.write(json.dumps(facts | {"probes": []}).removesuffix("]}"))
    for number, (probe, matches) in enumerate(found):
        file.write(("," if number else "") + "\n" + json.dumps({"probe_id": probe, "matches": matches}))
    file.write("\n]}\n")


def write_csv(file: TextIO, found: Iterable[Found], exact_ids: bool) -> bool:
    """Writes a line for each match. Returns whether any id got an apostrophe, which stops it running as a formula.

    An id that starts with an apostrophe gets another, so that the added ones can always be taken off again.
    """
    has_marked = False

    def cell(text: str | None) -> str:
        nonlocal has_marked
        safe = text if exact_ids or not text else _NEEDS_APOSTROPHE.sub(r"\1'", text)
        has_marked |= safe != text
        return safe or ""

    writer = csv.writer(file)
    writer.writerow(["probe_id", "rank", "gallery_id", "subject_id", "score"])
    for probe, matches in found:
        name = cell(probe)
        lines = [
            [name, rank, cell(one["gallery_id"]), cell(one["subject_id"]), f"{one['score']:.{SCORE_DECIMALS}f}"]
            for rank, one in enumerate(matches, 1)
        ]
        writer.writerows(lines or [[name, "", "", "", ""]])
    return has_marked
