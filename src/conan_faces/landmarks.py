"""Reads another detector's landmarks, from a table with a line for each photo."""

import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from conan_engine.arguments import Floats
from conan_engine.data.table import ColumnSpec
from conan_engine.data.table_files import read_table
from conan_engine.errors import InputError
from conan_faces.alignment import alignment_error
from conan_faces.columns import LANDMARK_COLUMNS
from conan_faces.sources import Source

_MAX_ALIGNMENT_ERROR = 0.55
_SAMPLE = 200


def read_landmarks(path: Path, root: Path) -> list[Source]:
    """Returns a photo for each line, in their order. The lines name files in the folder `root`."""
    try:
        table = read_table(path, ColumnSpec(["path", *LANDMARK_COLUMNS], ["score"], headerless=_ijb_columns))
    except InputError as error:
        if not error.settings:
            raise
        raise InputError(f"{path}: it needs the columns path, {', '.join(LANDMARK_COLUMNS)}") from None
    numbers = {
        name: table.decode(name, _number, "must be a number, or empty for a photo with no face", np.float32)
        for name in table.columns
        if name != "path"
    }
    landmarks = np.column_stack([numbers[name] for name in LANDMARK_COLUMNS]).reshape(-1, 5, 2)
    _check_shapes(path, landmarks[np.isfinite(landmarks).all((1, 2))])
    table.ids("path")
    photos: dict[str, Source] = {}
    for row, score in enumerate(numbers.get("score", np.full(len(table), np.nan)).tolist()):
        name = PurePosixPath(table.columns["path"][row].replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"{path}: {table.where(row)}: its path must be relative to {root}, and lie within it")
        if str(name) in photos:
            fault = f"{name} has an earlier line too, but a photo can give only one face: keep the person's own"
            raise InputError(f"{path}: {table.where(row)}: {fault}")
        if 0 < np.isnan(landmarks[row]).sum() < landmarks[row].size:
            raise InputError(f"{path}: {table.where(row)}: give all ten coordinates, or none for a photo with no face")
        photos[str(name)] = Source.of(root, str(name))._replace(landmarks=landmarks[row], score=score)
    return list(photos.values())


def _ijb_columns(cells: list[str]) -> Sequence[str] | None:
    """Recognises a line with a photo's name, ten coordinates and perhaps a score."""
    fits = len(cells) in (11, 12) and all(cell.lstrip("-")[:1].isdecimal() for cell in cells[1:])
    return ["path", *LANDMARK_COLUMNS, "score"][: len(cells)] if fits else None


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if cell else math.nan


def _check_shapes(path: Path, landmarks: Floats) -> None:
    """Refuses landmarks in another order or another unit, which would give rows of something other than the faces."""
    if not len(sample := landmarks[:: len(landmarks) // _SAMPLE + 1]):
        raise InputError(f"{path}: no line has landmarks")
    if np.abs(sample).max() <= 2:
        raise InputError(f"{path}: the landmarks must be in pixels, but they look like fractions of the image's size")
    xs_then_ys = sample.reshape(-1, 2, 5).transpose(0, 2, 1)  # MTCNN's own order
    error, other_error = (np.median(list(map(alignment_error, one))) for one in (sample, xs_then_ys))
    if error > min(_MAX_ALIGNMENT_ERROR, other_error):
        order = "the eye on the left of the image, the other eye, the nose, and the mouth's left and right corners"
        raise InputError(f"{path}: the landmarks aren't shaped like faces: they must be x and y, in turn, of {order}")
