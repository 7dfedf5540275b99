"""The metadata of IJB-B and IJB-C, as insightface distributes it: lists with no header, in one folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from conan_engine.arguments import ROLES

_ROWS = "_face_tid_mid.txt"
_IMAGE = re.compile(r".+\.[A-Za-z]\w*")
_LANDMARK_VALUES = 10


def row_columns(cells: list[str]) -> Sequence[str] | None:
    """`1.jpg 1 69544`. The rule is strict, so that no other table without a header is taken for this one."""
    fits = len(cells) == 3 and _IMAGE.fullmatch(cells[0]) and cells[1].isdecimal() and cells[2].isdecimal()
    return ("path", "template_id", "media_id") if fits else None


def score_columns(cells: list[str]) -> Sequence[str] | None:
    """An image's name, five landmarks and the detector's score."""
    fits = len(cells) == _LANDMARK_VALUES + 2 and _IMAGE.fullmatch(cells[0])
    return ("path", *[""] * _LANDMARK_VALUES, "score") if fits else None


def lists_beside(table: Path) -> list[tuple[Path, int]]:
    """The 1:N lists that go with `ijbc_face_tid_mid.txt`, each with its role."""
    if not table.name.endswith(_ROWS) or not table.is_file():
        return []
    prefix, files = table.name.removesuffix(_ROWS), sorted(table.parent.glob("*.csv"))
    kinds = {"probe": "probe_mixed", "gallery": "gallery_"}
    starts = [f"{prefix}_1N_{kinds[role]}" for role in ROLES]
    return [(path, role) for role, start in enumerate(starts) for path in files if path.name.startswith(start)]


def scores_beside(table: Path) -> Path | None:
    return table.with_name(table.name.replace(_ROWS, "_name_5pts_score.txt")) if table.name.endswith(_ROWS) else None
