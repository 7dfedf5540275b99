"""A detector and a recogniser, loaded together."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conan_engine.arguments import Floats
from conan_engine.data.table_files import naming
from conan_engine.errors import InputError, Setting
from conan_engine.files import PathLike
from conan_engine.protocol import CROP_SHAPE
from conan_faces.alignment import align
from conan_faces.detector import Detector
from conan_faces.images import check_pixels, read_photo
from conan_faces.packs import Pack, find_pack
from conan_faces.recogniser import Pixels, Recogniser

MIN_DETECTOR_SIZE, MAX_DETECTOR_SIZE = 32, 4096


class Faces(NamedTuple):
    """The faces in one image, the most prominent first."""

    boxes: Floats  # [N, 4]: left, top, right, bottom
    landmarks: Floats  # [N, 5, 2]
    scores: Floats  # [N]
    crops: Pixels  # [N, 112, 112, 3]


class FaceModels:
    """The user's face models. Any number of threads may call them at once."""

    def __init__(self, pack: Pack, detector_size: int | None = None) -> None:
        if detector_size is not None and not MIN_DETECTOR_SIZE <= detector_size <= MAX_DETECTOR_SIZE:
            fault = f"the detector's size must be from {MIN_DETECTOR_SIZE} to {MAX_DETECTOR_SIZE}"
            raise InputError(fault, Setting("detector_size"))
        self.recogniser = Recogniser(pack.recogniser)
        self._detector = Detector(pack.detector, detector_size) if pack.detector else None
        self.key = f"{pack.recogniser.hash} {pack.detector and pack.detector.hash} {detector_size}"

    @classmethod
    def load(cls, face_models: PathLike | None = None, *, detector_size: int | None = None, **more: Any) -> FaceModels:
        """Loads a folder of models, or an insightface pack by name. The other keywords are those of `find_pack`."""
        return cls(find_pack(face_models, **more), detector_size)

    @property
    def detector(self) -> Detector:
        if self._detector is None:
            fault = "there is no face detector: add an SCRFD model with landmarks, or give landmarks or aligned crops"
            raise InputError(fault, Setting("face_models"), Setting("landmarks"), Setting("aligned", True))
        return self._detector

    def faces(self, image: PathLike | Pixels) -> Faces:
        """Finds and aligns every face in a photo's file, or in an RGB array [height, width, 3] of uint8."""
        if isinstance(image, np.ndarray):
            _require_pixels(image, image.shape[2:] == (3,) and image.size > 0, "an image must be [height, width, 3]")
            check_pixels(*image.shape[1::-1])
            pixels = np.ascontiguousarray(image)
        else:
            with naming(path := Path(image)):
                pixels, _ = read_photo(path)
        found = self.detector.find_all(pixels)
        found = found[np.argsort(-found["prominence"], kind="stable")]
        return Faces(found["box"], found["landmarks"], found["score"], align(pixels, found["landmarks"]))

    def embed(self, crops: Pixels) -> Floats:
        """Returns the rows [N, D] of aligned RGB crops [N, 112, 112, 3] of uint8."""
        crops = np.asarray(crops)
        _require_pixels(crops, crops.shape[1:] == CROP_SHAPE, "crops must be [N, 112, 112, 3]")
        return self.recogniser.embed(crops)


def _require_pixels(pixels: Pixels, fits: bool, rule: str) -> None:
    """Refuses another type than uint8, or an array whose shape doesn't fit the `rule`."""
    if pixels.dtype != np.uint8 or not fits:
        raise InputError(f"{rule} of uint8, not {list(pixels.shape)} of {pixels.dtype}")
