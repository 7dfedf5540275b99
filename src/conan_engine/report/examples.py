"""Chooses the templates and rows that the report shows: by weight as in the paper's Figure 3, and false accepts."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from conan_engine.arguments import ROLES, Floats, Integers
from conan_engine.data import Dataset
from conan_engine.evaluation.metrics import FalseAccept

_SUBJECTS = 6
_ROWS = 12
_CROPS = 4
_THUMBNAIL_SIZE = (112, 112)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000")  # Pillow starts no program for these


class ExampleRow(NamedTuple):
    """One row of a template, with its weight and its image."""

    number: int  # in the file, from 0
    weight: float | None  # None if there is no model
    path: str
    thumbnail: bytes | None  # JPEG


class Example(NamedTuple):
    """A template, with some of its rows."""

    template_id: str
    subject_id: str | None
    role: str
    length: int
    rows: list[ExampleRow]


def choose_examples(dataset: Dataset, weights: Floats, image_root: Path) -> list[Example]:
    """Returns the longest gallery and probe templates of a few subjects, who are chosen regardless of their scores.

    Their rows go from the lowest weight to the highest.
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
    examples = []
    for template in (dataset.select(np.array([index])) for index in chosen):
        by_weight = template.row_indices[np.argsort(weights[template.row_indices], kind="stable")]
        examples.append(_example(template, _evenly_spaced(by_weight, _ROWS), weights, image_root))
    return examples


def illustrate(
    dataset: Dataset, pairs: Sequence[FalseAccept], weights: Floats | None, image_root: Path
) -> list[tuple[float, Example, Example]]:
    """Returns each pair's score and templates, with the rows of the highest weights, or else evenly spaced ones."""

    def side(index: int) -> Example:
        template = dataset.select(np.array([index]))
        rows = template.row_indices
        if weights is None:
            return _example(template, _evenly_spaced(rows, _CROPS), None, image_root)
        return _example(template, rows[np.argsort(-weights[rows], kind="stable")[:_CROPS]], weights, image_root)

    return [(score, side(first), side(second)) for score, first, second in pairs]


def _example(template: Dataset, shown: Integers, weights: Floats | None, image_root: Path) -> Example:
    rows = []
    for row in shown.tolist():
        path = "" if template.images is None else template.images[row]
        weight = None if weights is None else float(weights[row])
        rows.append(ExampleRow(row, weight, path, _thumbnail(image_root / path) if path else None))
    subject = None if template.subject_ids is None else str(template.subject_ids[0])
    role = ROLES[template.roles[0]] if template.has_roles else "template"
    return Example(str(template.template_ids[0]), subject, role, len(template.row_indices), rows)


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
