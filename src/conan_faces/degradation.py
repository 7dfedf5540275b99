"""Makes the crops that a detector would give of a face at long range, from an ordinary photo."""

import cv2
import numpy as np
from numpy.random import Generator

from conan_engine.arguments import Floats
from conan_faces.alignment import to_crop
from conan_faces.recogniser import CROP_SIZE, Pixels

_MARGIN = 56  # of a scene, around its crop
_SCENE_SIZE = CROP_SIZE + 2 * _MARGIN
_GRID = (np.mgrid[:CROP_SIZE, :CROP_SIZE][::-1].transpose(1, 2, 0) - (CROP_SIZE - 1) / 2).astype(np.float32).copy()


class Conditions:
    """What all the frames of one track share. They are drawn at random, from hopeless to good."""

    def __init__(self, random: Generator) -> None:
        size = _log_uniform(random, 9, 40) if random.random() < 0.9 else _log_uniform(random, 40, 100)
        change = _log_uniform(random, 0.75, 1.33)
        self.sizes = size / change, size * change  # the crop's width in the camera's pixels, at the start and the end
        self.turbulence = random.uniform(0, 2.5)  # the standard deviation of a point's shift, in the crop's pixels
        self.blurred = random.uniform(0, 0.7)  # the share of frames with motion blur
        self.noise = random.uniform(1, 8)  # in grey levels
        self.quality = int(random.integers(40, 96))  # JPEG's
        self.gain = random.uniform(0.7, 1.15)
        self.occluded = random.uniform(0, 0.2)  # the share of frames in which the face is partly covered
        # The share of frames that show something beside the face.
        self.false_detections = random.uniform(0, 0.45) if random.random() < 0.8 else 0


def scene_of(image: Pixels, landmarks: Floats) -> Pixels:
    """Returns a face's aligned crop with a wide margin, without aliasing if the face is large."""
    transform = to_crop(landmarks)
    if (scale := float(np.linalg.norm(transform[0, :2]))) < 0.5:
        image = np.asarray(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
        transform = to_crop(np.asarray((landmarks + 0.5) * scale - 0.5, np.float32))
    transform[:, 2] += _MARGIN
    return np.asarray(cv2.warpAffine(image, transform, (_SCENE_SIZE, _SCENE_SIZE), borderMode=cv2.BORDER_REFLECT))


def track(scene: Pixels, frames: int, random: Generator) -> Pixels:
    """Returns the crops [frames, 112, 112, 3] of one track at long range."""
    conditions, crops = Conditions(random), []
    for size in np.geomspace(*conditions.sizes, frames) * np.exp(random.normal(0, 0.25, frames)):
        is_face = random.random() >= conditions.false_detections
        crop = _view(scene, random, is_face, conditions.turbulence, misalignment=1.2 + 15 / size)
        if random.random() < conditions.occluded:
            _occlude(crop, random)
        if random.random() < conditions.blurred:
            crop = _motion_blur(crop, random)
        crops.append(_through_camera(crop, int(np.clip(size, 5, CROP_SIZE)), conditions, random))
    return np.stack(crops)


def gallery_view(scene: Pixels, random: Generator) -> Pixels:
    """Returns a sharp crop as a careless enrolment gives it: a little off, and at times covered or not of the face."""
    crop = _view(scene, random, is_face=random.random() >= 0.15, turbulence=0, misalignment=1.5)
    if random.random() < 0.25:
        _occlude(crop, random)
    return crop


def _view(scene: Pixels, random: Generator, is_face: bool, turbulence: float, misalignment: float) -> Pixels:
    """Returns a crop of the scene that is shifted, turned and scaled by about `misalignment` pixels, and warped."""
    shift, change = complex(*random.normal(0, misalignment, 2)), 1 + complex(*random.normal(0, misalignment / 50, 2))
    if not is_face:
        shift, change = random.uniform(55, 95) * np.exp(2j * np.pi * random.random()), change * random.uniform(0.5, 1)
    shift += (_SCENE_SIZE - 1) / 2 * (1 + 1j)
    points = cv2.transform(
        _GRID, np.array([[change.real, -change.imag, shift.real], [change.imag, change.real, shift.imag]])
    )
    if turbulence:
        field = random.normal(0, turbulence, (6, 6, 2)).astype(np.float32)
        points = cv2.add(points, cv2.resize(field, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC))
    return np.asarray(cv2.remap(scene, points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))


def _occlude(crop: Pixels, random: Generator) -> None:
    width, height = random.integers(25, 75, 2)
    left, top = random.integers(0, [CROP_SIZE - width, CROP_SIZE - height])
    crop[top : top + height, left : left + width] = np.clip(random.uniform(0, 255) + random.normal(0, 25, 3), 0, 255)


def _motion_blur(crop: Pixels, random: Generator) -> Pixels:
    end = random.uniform(1, 5.4) * np.exp(1j * np.pi * random.random())
    x, y, kernel = round(end.real), round(end.imag), np.zeros((11, 11), np.float32)
    cv2.line(kernel, (5 - x, 5 - y), (5 + x, 5 + y), [1])
    return np.asarray(cv2.filter2D(crop, -1, kernel / kernel.sum()))


def _through_camera(crop: Pixels, size: int, conditions: Conditions, random: Generator) -> Pixels:
    """Shrinks a crop to `size`, adds the sensor's noise, compresses it, and enlarges it again as alignment does."""
    small = cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA)
    noisy = np.clip(small * conditions.gain + random.normal(0, conditions.noise, small.shape), 0, 255).astype(np.uint8)
    _, jpeg = cv2.imencode(".jpg", noisy[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, conditions.quality])
    decoded = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))
    method = cv2.INTER_LINEAR if random.random() < 0.5 else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(decoded, (CROP_SIZE, CROP_SIZE), interpolation=method))


def _log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))
