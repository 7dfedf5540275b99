"""Chooses a few templates whose rows the report shows in order of weight, as in the paper's Figure 3."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from conan_engine.arguments import ROLES, Floats, Integers
from conan_engine.data import Dataset

_SUBJECTS = 6
_ROWS = 12
_THUMBNAIL_SIZE = (112, 112)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")  # Pillow starts no program for these


class ExampleRow(NamedTuple):
    """One row of a template, with its weight and its image."""

    number: int  # in the file, from 0
    weight: float
    path: str
    thumbnail: bytes | None  # JPEG


class Example(NamedTuple):
    """A template, with some of its rows from the lowest weight to the highest."""

    template_id: str
    subject_id: str | None
    role: str
    length: int
    rows: list[ExampleRow]


def choose_examples(dataset: Dataset, weights: Floats, image_root: Path) -> list[Example]:
    """Returns the longest gallery and probe templates of a few subjects, who are chosen regardless of their scores.

    `weights` [rows] is in the file's order, and image paths are relative to `image_root`.
    """
    candidates = np.flatnonzero(dataset.lengths > 1)
    if dataset.has_subjects:
        by_role = [candidates[dataset.roles[candidates] == ROLES.index(role)] for role in ("gallery", "probe")]
        mated = np.intersect1d(*(dataset.people[templates] for templates in by_role))
        chosen = []
        for subject in _evenly_spaced(mated if len(mated) else np.unique(dataset.people[candidates]), _SUBJECTS):
            of_subject = (templates[dataset.people[templates] == subject] for templates in by_role)
            chosen += [own[dataset.lengths[own].argmax()] for own in of_subject if len(own)]
    else:
        chosen = list(_evenly_spaced(candidates, 2 * _SUBJECTS))
    return [_example(dataset.select(np.array([index])), weights, image_root) for index in chosen]


def _example(template: Dataset, weights: Floats, image_root: Path) -> Example:
    by_weight = template.row_indices[np.argsort(weights[template.row_indices], kind="stable")]
    rows = []
    for row in _evenly_spaced(by_weight, _ROWS).tolist():
        path = "" if template.images is None else template.images[row]
        rows.append(ExampleRow(row, float(weights[row]), path, _thumbnail(image_root / path) if path else None))
    subject = None if template.subject_ids is None else str(template.subject_ids[0])
    return Example(str(template.template_ids[0]), subject, ROLES[template.roles[0]], len(by_weight), rows)


def _evenly_spaced(items: Integers, count: int) -> Integers:
    """Returns at most `count` items, at even steps from the first to the last."""
    steps = np.linspace(0, len(items) - 1, min(count, len(items)))
    return items[steps.round().astype(np.int64)]


def _thumbnail(path: Path) -> bytes | None:
    """Returns a small JPEG of the image, or None if it can't be read. Only its pixels are copied, not its metadata."""
    small = io.BytesIO()
    try:
        if not path.is_file():
            return None
        with Image.open(path, formats=_FORMATS) as image:
            image.thumbnail(_THUMBNAIL_SIZE)
            upright = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    upright.info.clear()
    upright.save(small, "JPEG", quality=85)
    return small.getvalue()
