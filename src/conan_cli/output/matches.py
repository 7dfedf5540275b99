"""Writes matches as CSV or JSON, as they are found."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from conan_engine.data import Dataset
    from conan_engine.matching import Matches

Found = tuple[str, list[dict[str, Any]]]
"""A probe's id, and its matches."""

# Where the list separator is a semicolon or a tab, a spreadsheet starts a cell there, even inside quotes.
_NEEDS_APOSTROPHE = re.compile(r"""(^|[;\t\r\n])(?='|[ "]*[=+\-@])""")


def by_probe(runs: Iterable[Matches], probes: Dataset, gallery: Dataset) -> Iterator[Found]:
    """Yields each probe's id and matches, with the keys of the JSON output."""
    for run in runs:
        for probe, best, scores in zip(probes.template_ids[run.probes].tolist(), run.gallery, run.scores, strict=True):
            best = best[scores > float("-inf")]
            subjects = [None] * len(best) if gallery.subject_ids is None else gallery.subject_ids[best].tolist()
            found = zip(gallery.template_ids[best].tolist(), subjects, scores.tolist(), strict=False)
            matches = [{"gallery_id": name, "subject_id": who or None, "score": round(s, 6)} for name, who, s in found]
            yield probe, matches


def write_json(file: TextIO, found: Iterable[Found], fingerprint: int | None) -> None:
    """Writes one JSON object, with a line for each probe."""
    file.write(f'{{"fingerprint": {json.dumps(None if fingerprint is None else str(fingerprint))}, "probes": [')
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
            [name, rank, cell(one["gallery_id"]), cell(one["subject_id"]), f"{one['score']:.6f}"]
            for rank, one in enumerate(matches, 1)
        ]
        writer.writerows(lines or [[name, "", "", "", ""]])
    return has_marked
