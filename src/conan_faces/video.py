"""Finds, embeds and tracks the faces in a video."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from math import inf
from typing import NamedTuple

import numpy as np
from av.video.reformatter import VideoReformatter

from conan_faces.alignment import align
from conan_faces.detector import MIN_SCORE
from conan_faces.faces import Embedded, unmeasured
from conan_faces.frames import Frame, Video
from conan_faces.models import FaceModels
from conan_faces.tracking import MIN_TRACKED_SCORE, Tracker
from conan_faces.workers import MAX_BYTES_AHEAD, Task, Workers

# Whole frames are searched at least this often, and the frames between only around the faces already found.
_SEARCH_SECONDS, _SEARCH_FRAMES = 1 / 3, 10
_MAX_RUN_BYTES = MAX_BYTES_AHEAD // 4  # so that several runs fit, however large the frames


class _Searched(NamedTuple):
    """The faces of one frame, which may be none."""

    time: float
    shot: int
    found: Embedded


def track_faces(
    video: Video, key: str, stride: int, models: FaceModels, workers: Workers, progress: Callable[[], object]
) -> Iterator[tuple[int, Embedded]]:
    """Yields the tracked faces of every `stride`-th frame one by one, each with its track's number."""
    tasks = (
        Task(
            [(frame.number, frame.time, frame.shot) for frame in run],
            f"{key} {[frame.number for frame in run]}",
            partial(_embed, run, models),
            sum(frame.nbytes for frame in run),
        )
        for run in _runs(islice(video.frames(), 0, None, stride))
    )

    def searched() -> Iterator[_Searched]:
        for frames, found in workers.map(tasks):
            for number, time, shot in frames:
                yield _Searched(time, shot, found.in_image(number))
            progress()

    tracker, last_shot = Tracker(), 0
    for (_, shot, found), interval in _with_intervals(searched()):
        if shot != last_shot:
            tracker.cut()
        last_shot = shot
        if len(found.faces):
            yield from tracker.update(found, interval)


def _runs(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    """Yields the frames in runs. Each lies within one shot, starts with a search of the whole frame, and is a task."""
    run: list[Frame] = []
    for frame in frames:
        if run and (
            frame.shot != run[0].shot
            or frame.time - run[0].time + (frame.time - run[-1].time) / 2 > _SEARCH_SECONDS  # to the nearest frame
            or len(run) == _SEARCH_FRAMES
            or (len(run) + 1) * frame.nbytes > _MAX_RUN_BYTES
        ):
            yield run
            run = []
        run.append(frame)
    if run:
        yield run


def _with_intervals(frames: Iterable[_Searched]) -> Iterator[tuple[_Searched, float]]:
    """Yields each frame with the mean interval, in seconds, of the three closest successive frames that include it.

    So the pause between two bursts of a motion-triggered camera doesn't make their frames count as sparse.
    """
    window: deque[_Searched | None] = deque([None] * 4, maxlen=5)
    for frame in chain(frames, [None] * 2):
        window.append(frame)
        if middle := window[2]:
            spans = [last.time - first.time for i in range(3) if (first := window[i]) and (last := window[i + 2])]
            yield middle, min(spans, default=inf) / 2


def _embed(run: list[Frame], models: FaceModels) -> Embedded:
    detector, converter = models.detector, VideoReformatter()
    found, crops, faces = [], [], unmeasured(0)
    for frame in run:
        image = frame.pixels(converter)
        expected = (faces["score"] >= MIN_SCORE).sum()
        if frame is not run[0]:
            faces = detector.find_near(image, faces, MIN_TRACKED_SCORE)
        if frame is run[0] or len(faces) < expected:  # a face may have moved out of its window
            faces = detector.find_all(image, MIN_TRACKED_SCORE)
        faces["image"], faces["time"] = frame.number, frame.time
        found.append(faces)
        crops.append(align(image, faces["landmarks"]))
    return Embedded(np.concatenate(found), models.recogniser.embed(np.concatenate(crops)))
