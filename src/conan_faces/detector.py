"""Face detection with insightface's SCRFD, from coarse to fine, and in windows around known faces."""

from collections.abc import Iterable

import cv2
import numpy as np
from insightface.model_zoo.scrfd import SCRFD

from conan_engine.arguments import Floats, Integers
from conan_engine.errors import InputError
from conan_faces.faces import FACE, Records, centres, widths
from conan_faces.recogniser import ModelFile, Pixels
from conan_faces.runtime import open_session

MIN_SCORE = 0.5
"""The score from which a detection counts as a face, as in insightface."""

_COARSE, _FINE, _FINEST = 128, 640, 1920  # insightface uses the first two
_GRID = 32  # the network's largest stride. A window on this grid gives nearly the same outputs as the whole image.
_CLEAR_SCORE, _CLEAR_PROMINENCE = 0.82, 0.5
_PEER_SHARE = 0.8  # of the most prominent face's width, and of its prominence
_EDGE_MARGIN = 0.15  # in face widths: a face nearer than this to the image's edge is no peer
_WINDOW_MARGIN, _MIN_WINDOW_MARGIN = 0.4, 32  # around a face: in face widths, and in scaled pixels


class Detector:
    """A loaded detector. Any number of threads may call it at once.

    A *size* is the length to which an image's longer side is scaled. A small one is fast and finds large faces.
    """

    def __init__(self, file: ModelFile, largest_size: int | None = None) -> None:
        self._largest_size = largest_size
        self._scrfd = SCRFD(str(file.path), open_session(file.path), static_shape_sessions=False)
        self._scrfd.input_mean, self._scrfd.input_std = file.mean, file.std
        try:
            self._at_size(np.zeros((_COARSE, _COARSE, 3), np.uint8), _COARSE, MIN_SCORE)
        except Exception as error:  # of ONNX Runtime, or from outputs of other shapes
            fault = f"it isn't an SCRFD detector with landmarks: {str(error).splitlines()[0]}"
            raise InputError(f"{file.path}: {fault}") from None

    def sizes(self, image: Pixels) -> list[int]:
        """Returns the sizes at which to search an image, smallest first."""
        if fixed := self._scrfd.static_input_size:
            return [max(fixed)]
        side = max(image.shape[:2])
        largest = self._largest_size or (min(side, _FINEST) if side > 1.25 * _FINE else _FINE)
        return [size for size in (_COARSE, _FINE) if size < largest] + [largest]

    def find_all(self, image: Pixels, min_score: float = MIN_SCORE) -> Records:
        """Returns the faces that any size finds."""
        return self._merged(image, [self._at_size(image, size, min_score) for size in self.sizes(image)])

    def find_prominent(self, image: Pixels) -> Records:
        """Searches at increasing sizes, and stops at a confident main face. A portrait needs only the first size."""
        found: list[Records] = []
        for size in self.sizes(image):
            faces = self._merged(image, found := [*found, self._at_size(image, size, MIN_SCORE)])
            if len(faces):
                main = faces[faces["prominence"].argmax()]
                if size >= _FINE or (main["score"] >= _CLEAR_SCORE and main["prominence"] >= _CLEAR_PROMINENCE):
                    break
        return faces

    def find_near(self, image: Pixels, earlier: Records, min_score: float) -> Records:
        """Returns the faces around those of an earlier frame, each searched at the size that found it then."""
        if self._scrfd.static_input_size:
            return self.find_all(image, min_score)
        found = [np.empty(0, FACE)]
        for size in np.unique(earlier["detector_size"]).tolist():
            canvas, scale = _scaled(image, size)
            windows = [_window(box * scale, canvas) for box in earlier["box"][earlier["detector_size"] == size]]
            if sum(np.prod(window[2:] - window[:2]) for window in windows) >= canvas[..., 0].size:
                windows = [np.array([0, 0, *canvas.shape[1::-1]])]
            found += [self._in_window(canvas, window, scale, size, min_score) for window in windows]
        return self._merged(image, found)

    def _at_size(self, image: Pixels, size: int, min_score: float) -> Records:
        canvas, scale = _scaled(image, size)
        return self._in_window(canvas, np.array([0, 0, *canvas.shape[1::-1]]), scale, size, min_score)

    def _in_window(self, canvas: Pixels, window: np.ndarray, scale: float, size: int, min_score: float) -> Records:
        """Returns the faces in a part of a scaled image, in the pixels of the original."""
        left, top, right, bottom = window.tolist()
        part = cv2.cvtColor(canvas[top:bottom, left:right], cv2.COLOR_RGB2BGR)
        boxes, landmarks = self._scrfd.detect(part, (right - left, bottom - top), det_thresh=min_score)
        faces = np.zeros(len(boxes), FACE)
        faces["box"] = (boxes[:, :4] + [left, top, left, top]) / scale
        faces["landmarks"] = (landmarks + np.array([left, top])) / scale
        faces["score"], faces["detector_size"] = boxes[:, 4], size
        # A face that the window cuts off has wrong landmarks.
        is_inner_edge = window != [0, 0, *canvas.shape[1::-1]]
        is_beyond = np.hstack([boxes[:, :2] < 0, boxes[:, 2:4] > [right - left, bottom - top]])
        return np.asarray(faces[~(is_beyond & is_inner_edge).any(1)])

    def _merged(self, image: Pixels, found: Iterable[Records]) -> Records:
        """Returns the best of each group of overlapping detections, with its prominence."""
        parts = list(found)
        faces = np.concatenate(parts)
        if len(parts) > 1:
            faces = faces[self._scrfd.nms(np.column_stack([faces["box"], faces["score"]]))]
        if len(faces):
            faces["prominence"] = _prominence(faces["box"], np.array(image.shape[1::-1]))
        return faces


def _prominence(boxes: Floats, extent: Integers) -> Floats:
    """Returns how large and central each face is in an image of this width and height.

    Standing in the middle of a team means nothing. So a *peer* of the most prominent face, one that is at least nearly
    as large and not at the image's edge, counts as nearly as prominent.
    """
    sizes = widths(boxes)
    prominence = sizes / (np.linalg.norm(centres(boxes) - extent / 2, axis=1) + extent.min() / 4)
    margins = np.minimum(boxes[:, :2], extent - boxes[:, 2:]).min(1)
    is_peer = (sizes >= _PEER_SHARE * sizes[prominence.argmax()]) & (margins >= _EDGE_MARGIN * sizes)
    return np.asarray(np.maximum(prominence, is_peer * _PEER_SHARE * prominence.max()))


def _scaled(image: Pixels, size: int) -> tuple[Pixels, float]:
    """Returns the image at this size, padded to the grid, and the factor by which it was scaled."""
    shape = [max(1, side * size // max(image.shape[:2])) for side in image.shape[:2]]
    # The coarse size is cheap, so it is padded to a square as in insightface, whose landmarks it then gives exactly.
    padded = [-(-max(side, _COARSE) // _GRID) * _GRID for side in shape]
    canvas = np.zeros((*padded, 3), np.uint8)
    canvas[: shape[0], : shape[1]] = cv2.resize(image, (shape[1], shape[0]))
    return canvas, max(shape) / max(image.shape[:2])


def _window(box: np.ndarray, canvas: Pixels) -> np.ndarray:
    """Returns left, top, right and bottom of the part of the canvas in which to seek a face that was in `box`."""
    margin = max(_WINDOW_MARGIN * float(widths(box)), _MIN_WINDOW_MARGIN)
    extent = np.array(canvas.shape[1::-1])
    start = np.clip((box[:2] - margin) // _GRID * _GRID, 0, extent - _GRID)
    stop = np.clip(-((box[2:] + margin) // -_GRID) * _GRID, start + _GRID, extent)
    return np.concatenate([start, stop]).astype(np.int64)
