"""Runs `conan_faces.embed` with a progress bar, and says which files need a look."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conan_cli.output.stderr import note, progress_bar

if TYPE_CHECKING:
    from conan_faces import FaceModels
    from conan_faces.summary import Summary

_NAMED = 5
_MEANINGS = {
    "no face": "files with no face",
    "ambiguous": "photos left out, as it isn't clear who in them, or in their top folder, is the person",
    "unlike": "photos left out, as no face in them is like the other photos of their top folder",
    "skipped": "other files, which were skipped",
}


def embed_with_notes(path: Path, output: Path, models: FaceModels, **settings: Any) -> Summary:
    """Calls `embed`, with a bar on a terminal, and prints notes on stderr."""
    import cv2

    from conan_faces import embed

    cv2.setNumThreads(1)  # every core has a task of its own
    warnings.filterwarnings("ignore", module="PIL")  # a file that can't be read is named instead
    with progress_bar("Embedding", 1) as progress:
        summary = embed(path, output, models, progress, **settings)
    for text in _notes(summary):
        note(text)
    return summary


def _notes(summary: Summary) -> Iterator[str]:
    if summary.resumed:
        yield f"faces taken from an interrupted run: {summary.resumed:,}"
    failed = [problem for problem in summary.problems if problem.status not in _MEANINGS]
    for name, status, reason in failed:
        yield f"{name!r} is {status}: {reason}"
    if failed:
        yield f"files that couldn't be read, in whole or in part: {len(failed):,}"
    lists = {text: [one.name for one in summary.problems if one.status == key] for key, text in _MEANINGS.items()}
    for meaning, names in (lists | {"people with no face, who can't be matched": summary.missed_people}).items():
        if names:
            yield f"{meaning}: {len(names):,} ({', '.join(map(repr, names[:_NAMED]))}{', ...' * (len(names) > _NAMED)})"
    if summary.has_marked_ids:
        yield "ids that a spreadsheet would run as formulas got an apostrophe, which the other commands remove"
