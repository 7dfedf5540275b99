"""Some templates' rows, ordered by weight, as in the paper's Figure 3."""

from __future__ import annotations

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from conan_engine.arguments import ROLES, Integers
from conan_engine.data import Dataset

_PEOPLE = 6
_ROWS = 12
_SIDE = 112
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")  # Pillow starts no program for these


@dataclass(frozen=True)
class Row:
    place: int  # in the file, from 0
    weight: float
    path: str
    thumbnail: bytes | None  # JPEG


@dataclass(frozen=True)
class Strip:
    template_id: str
    subject_id: str | None
    role: str
    length: int
    rows: list[Row]  # from the lowest weight to the highest


@dataclass(frozen=True, eq=False)
class Weighted:
    dataset: Dataset
    weights: NDArray[np.float32]  # [rows], in the file's order
    image_root: Path

    def strips(self) -> list[Strip]:
        """A gallery template and a probe for each of some people, evenly spread over the file whatever their scores."""
        dataset = self.dataset
        telling = np.flatnonzero(dataset.lengths > 1)
        if not dataset.has_subjects:
            return [self._strip(index) for index in _spread(telling, 2 * _PEOPLE)]
        by_role = [telling[dataset.roles[telling] == ROLES.index(role)] for role in ("gallery", "probe")]
        people = np.intersect1d(*(dataset.people[templates] for templates in by_role))
        chosen = []
        for person in _spread(people if len(people) else np.unique(dataset.people[telling]), _PEOPLE):
            owns = (templates[dataset.people[templates] == person] for templates in by_role)
            chosen += [own[dataset.lengths[own].argmax()] for own in owns if len(own)]
        return [self._strip(index) for index in chosen]

    def _strip(self, index: int) -> Strip:
        one = self.dataset.select(np.array([index]))
        rows = []
        for place in _spread(one.row_indices[np.argsort(self.weights[one.row_indices], kind="stable")], _ROWS).tolist():
            path = "" if one.images is None else one.images[place]
            rows.append(
                Row(place, float(self.weights[place]), path, _thumbnail(self.image_root / path) if path else None)
            )
        subject = None if one.subject_ids is None else str(one.subject_ids[0])
        return Strip(str(one.template_ids[0]), subject, ROLES[one.roles[0]], len(one.row_indices), rows)


def _spread(items: Integers, most: int) -> Integers:
    """At even steps, from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(np.int64)]


def _thumbnail(path: Path) -> bytes | None:
    """Encoded anew, so nothing of the file but its pixels gets into the page."""
    small = io.BytesIO()
    try:
        if not path.is_file():
            return None
        with Image.open(path, formats=_FORMATS) as image:
            image.thumbnail((_SIDE, _SIDE))
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    upright.info.clear()
    upright.save(small, "JPEG", quality=85)
    return small.getvalue()
