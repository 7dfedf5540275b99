"""Makes training data from ordinary photos: for each person, a gallery template and probe tracks at long range."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from conan_engine.data.table_files import naming
from conan_faces import degradation
from conan_faces.faces import Embedded, unmeasured
from conan_faces.images import read_photo
from conan_faces.photos import Photo
from conan_faces.recogniser import Recogniser
from conan_faces.sources import Source
from conan_faces.table import Label
from conan_faces.workers import Task, Workers

_GALLERY_PHOTOS, _GALLERY_VIEWS = 4, 2
_MEDIAN_FRAMES, _FRAMES_SPREAD, _MAX_FRAMES = 12, 0.8, 64


def choose_photos(photos: list[Source], tracks: int) -> list[Source]:
    """Returns as many of each person's photos as a simulation can use, evenly spaced."""
    chosen = []
    for _, group in groupby(sorted(photos, key=lambda photo: photo.person), lambda photo: photo.person):
        own = list(group)
        chosen += [own[int(at)] for at in np.linspace(0, len(own) - 1, min(len(own), _GALLERY_PHOTOS + tracks))]
    return chosen


class Simulation(NamedTuple):
    """The settings of a simulation. A person's result depends only on these and on their photos."""

    recogniser: Recogniser
    tracks: int
    seed: int

    def templates(self, people: Iterable[list[Photo]], workers: Workers) -> Iterator[tuple[Label, Embedded]]:
        """Yields the faces of each gallery photo and of each track."""
        return workers.map(task for photos in people for task in self._tasks(photos))

    def _tasks(self, photos: list[Photo]) -> Iterator[Task[Label]]:
        """Splits a person's photos between the gallery and the tracks. A single photo must serve both."""
        person, usable = photos[0].source.person, [photo for photo in photos if len(photo.found.faces)]
        if not usable:
            return
        seed = [self.seed, zlib.crc32(ascii(person).encode())]
        usable = [usable[index] for index in np.random.default_rng(seed).permutation(len(usable))]
        enrolled = min((len(usable) + 1) // 2, _GALLERY_PHOTOS)
        others = usable[enrolled:] or usable
        plan = [(f"{person}/gallery", "gallery", photo) for photo in usable[:enrolled]]
        plan += [(f"{person}/track-{i + 1}", "probe", others[i % len(others)]) for i in range(self.tracks)]
        for number, (template, role, photo) in enumerate(plan):
            medium = photo.source.name if role == "gallery" else template
            run = partial(self._embed, photo, role, [*seed, number])
            key = f"{role} {seed} {number} {photo.source.key} {photo.found.faces['landmarks'].tolist()}"
            yield Task(Label(template, person, role, medium, None), key, run)

    def _embed(self, photo: Photo, role: str, seed: list[int]) -> Embedded:
        random = np.random.default_rng(seed)
        with naming(photo.source.path):
            scene = degradation.scene_of(read_photo(photo.source.path)[0], photo.found.faces["landmarks"][0])
        if role == "gallery":
            views = np.stack([degradation.gallery_view(scene, random) for _ in range(_GALLERY_VIEWS)])
            rows = np.concatenate([photo.found.rows, self.recogniser.embed(views)])
        else:
            frames = int(np.clip(random.lognormal(np.log(_MEDIAN_FRAMES), _FRAMES_SPREAD), 1, _MAX_FRAMES))
            rows = self.recogniser.embed(degradation.track(scene, frames, random))
        return Embedded(unmeasured(len(rows)), rows)
