"""Finds and embeds each person's own face in their photos."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np

from conan_engine.errors import InputError
from conan_faces.alignment import CROP_LANDMARKS, align
from conan_faces.faces import Embedded, Records, unmeasured, widths
from conan_faces.images import read_photo
from conan_faces.models import FaceModels
from conan_faces.recogniser import CROP_SIZE, Pixels
from conan_faces.sources import Source
from conan_faces.subject import Choice, choose_faces, main_faces
from conan_faces.summary import Status
from conan_faces.workers import Task, Workers

_BATCH = 8
_MIN_DECODED_SIDE = 960
_WHY_AMBIGUOUS = "it isn't clear who the person is; each top folder must be one person's"
_MIN_CONTRAST = 1  # in grey levels. Blank crops have nearly equal rows, so they would match each other.


class Photo(NamedTuple):
    """A photo with the faces that were taken from it."""

    source: Source
    found: Embedded  # the person's face, or none
    status: Status
    reason: str = ""
    others: Sequence[Embedded] = ()  # in a probe's photo, each of the other faces, from left to right


class PhotoEmbedder:
    """Embeds photos for templates of one role. `aligned` says that the photos are crops already.

    A gallery's photos get a quick search first. Probes always get a thorough one, as all their faces are wanted.
    """

    def __init__(self, models: FaceModels, workers: Workers, role: str, aligned: bool) -> None:
        self._models, self._workers, self._are_probes, self._aligned = models, workers, role == "probe", aligned

    def by_person(self, sources: Sequence[Source]) -> Iterator[list[Photo]]:
        """Yields each run of photos that are of one person."""
        for _, group in groupby(self._faces_in(sources, _BATCH, self._are_probes), lambda pair: pair[0].person):
            own, found = map(list, zip(*group, strict=True))
            if self._aligned or own[0].landmarks is not None:
                choices = [Choice(0, Status.OK) if len(one.faces) else Choice(None, Status.NO_FACE) for one in found]
            elif self._are_probes:
                choices = choose_faces(found)
            else:
                choices = self._choose_after_searching(own, found)
            yield list(map(self._photo, own, found, choices))

    def _photo(self, source: Source, found: Embedded, choice: Choice) -> Photo:
        if found.faults:
            return Photo(source, found, Status.UNREADABLE, found.faults[0])
        face = choice.face
        if self._are_probes and len(found.faces) > 1 and "/" not in source.name:  # a group, and in nobody's folder
            face = None
        own = found.select(slice(0) if face is None else slice(face, face + 1))
        if self._are_probes and len(found.faces):
            order = found.faces["box"][:, 0].argsort().tolist()
            return Photo(source, own, Status.OK, "", [found.select(slice(i, i + 1)) for i in order if i != face])
        return Photo(source, own, choice.status, _WHY_AMBIGUOUS if choice.status == Status.AMBIGUOUS else "")

    def _choose_after_searching(self, sources: list[Source], found: list[Embedded]) -> list[Choice]:
        """Chooses the person's faces. Where there is doubt, a thorough search replaces the quick one in `found`."""
        unsearched = set(range(len(sources)))
        while True:
            choices = choose_faces(found)
            if not (doubtful := sorted(index for index in unsearched if choices[index].is_doubtful)):
                return choices
            unsearched -= set(doubtful)
            searched = self._faces_in([sources[index] for index in doubtful], size=1, is_thorough=True)
            for index, (_, again) in zip(doubtful, searched, strict=True):
                found[index] = again

    def _faces_in(self, sources: Sequence[Source], size: int, is_thorough: bool) -> Iterator[tuple[Source, Embedded]]:
        """Yields each photo with its faces. A task has `size` photos."""
        batches = (sources[first : first + size] for first in range(0, len(sources), size))
        tasks = (
            Task(batch, f"{is_thorough} {[one.key for one in batch]}", partial(self._embed, batch, is_thorough))
            for batch in batches
        )
        for batch, result in self._workers.map(tasks):
            for index, source in enumerate(batch):
                found = result.in_image(index)
                yield source, found._replace(faults={0: result.faults[index]}) if index in result.faults else found

    def _embed(self, batch: Sequence[Source], is_thorough: bool) -> Embedded:
        """Returns the photos' faces. The quick search embeds only the main ones, and gives the others rows of zeros."""
        faces, crops, faults = [unmeasured(0)], [np.empty((0, CROP_SIZE, CROP_SIZE, 3), np.uint8)], {}
        is_embedded: list[bool] = []
        for index, source in enumerate(batch):
            try:
                found, cut_out = self._crops(source, is_thorough)
            except InputError as error:
                faults[index] = error.message
                continue
            found["image"], found["time"] = index, np.nan
            faces.append(found)
            crops.append(cut_out)
            is_embedded += [rank < len(cut_out) for rank in range(len(found))]
        rows = np.zeros((len(is_embedded), self._models.recogniser.dim), np.float32)
        rows[is_embedded] = self._models.recogniser.embed(np.concatenate(crops))
        return Embedded(np.concatenate(faces), rows, faults)

    def _crops(self, source: Source, is_thorough: bool) -> tuple[Records, Pixels]:
        """Returns a photo's faces, the most prominent first, and the crops of those that are to be embedded."""
        if not self._aligned and source.landmarks is None:
            return self._detect(source, is_thorough)
        faces, crops = _given_face(source)
        is_face = [cv2.meanStdDev(crop)[1].max() >= _MIN_CONTRAST for crop in crops]
        return faces[is_face], crops[is_face]

    def _detect(self, source: Source, is_thorough: bool) -> tuple[Records, Pixels]:
        """Searches a reduced copy of a large photo first. The whole photo is decoded only for small faces."""
        detector = self._models.detector
        image, reduction = read_photo(source.path, None if is_thorough else _MIN_DECODED_SIDE)
        faces = detector.find_all(image) if is_thorough else detector.find_prominent(image)
        faces = faces[np.argsort(-faces["prominence"], kind="stable")]
        wanted = faces.copy() if is_thorough else faces[main_faces(faces)]
        faces["box"] *= reduction
        faces["landmarks"] *= reduction
        if reduction > 1:
            if not len(faces):
                return self._detect(source, is_thorough=True)
            if widths(wanted["box"]).min() < CROP_SIZE:
                image, wanted = read_photo(source.path)[0], faces[: len(wanted)]
        return faces, align(image, wanted["landmarks"])


def _given_face(source: Source) -> tuple[Records, Pixels]:
    """Returns the face at the photo's landmarks, if it has one. Without landmarks, the photo is an aligned crop."""
    image, _ = read_photo(source.path)
    faces, landmarks = unmeasured(1), source.landmarks
    if landmarks is None:
        if image.shape[:2] != (CROP_SIZE, CROP_SIZE):
            raise InputError(f"it is {image.shape[1]} x {image.shape[0]}, but an aligned crop is 112 x 112")
        faces["landmarks"] = CROP_LANDMARKS
        return faces, image[None]
    faces["landmarks"], faces["score"] = landmarks, source.score
    if not np.isfinite(landmarks).all() or not np.ptp(landmarks, axis=0).all():
        faces = faces[:0]
    elif (landmarks.max(0) < 0).any() or (landmarks.min(0) > image.shape[1::-1]).any():
        raise InputError(
            f"its landmarks, around x = {landmarks[2, 0]:.0f} and y = {landmarks[2, 1]:.0f}, lie outside it"
        )
    return faces, align(image, faces["landmarks"])
