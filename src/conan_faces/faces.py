"""The records in which faces pass from the detector to the data file."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats

FACE = np.dtype(
    [
        ("image", np.int64),  # the frame's number in its video, or the index of its photo in a batch
        ("time", np.float64),  # seconds from the start of the video
        ("box", np.float32, 4),  # left, top, right, bottom
        ("landmarks", np.float32, (5, 2)),  # x and y of the eyes, the nose and the mouth's corners, left ones first
        ("score", np.float32),  # the detector's confidence
        ("prominence", np.float32),  # higher for a larger and more central face
        ("detector_size", np.int32),  # the length to which the image's longer side was scaled to find this face
    ]
)

Records = NDArray[np.void]
"""An array of `FACE`."""


class Embedded(NamedTuple):
    """Faces with their rows, in the order of their images."""

    faces: Records  # [N]
    rows: Floats  # [N, D]
    faults: Mapping[int, str] = {}  # for each image that couldn't be read, the reason

    def select(self, which: NDArray[np.bool_ | np.intp] | slice) -> "Embedded":
        """Returns some of the faces."""
        return Embedded(self.faces[which], self.rows[which])

    def in_image(self, image: int) -> "Embedded":
        """Returns the faces of one image, which may be none."""
        return self.select(slice(*np.searchsorted(self.faces["image"], [image, image + 1])))


def unmeasured(count: int) -> Records:
    """Returns records for faces that no detector has measured. Their numbers are NaN."""
    faces = np.zeros(count, FACE)
    for name in ("time", "box", "landmarks", "score"):
        faces[name] = np.nan
    return faces


def centres(boxes: Floats) -> Floats:
    """[..., 4] -> [..., 2]."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def widths(boxes: Floats) -> Floats:
    """[..., 4] -> [...]. A width is at least 1."""
    return np.asarray(np.maximum(boxes[..., 2] - boxes[..., 0], 1))


def unit(rows: Floats) -> Floats:
    """Returns the rows with length 1. A row of zeros stays as it is."""
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30))
