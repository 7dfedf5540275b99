"""Links a video's faces into tracks by appearance and motion, and splits a track where an association is ambiguous.

A face's row is its appearance embedding. Gating rules out the pairs of a track and a face that are too far apart or
too unlike, and the rest are associated greedily. A split costs little, as both parts are still matched. An identity
switch, where a track joins two people, can get the wrong name.
"""

from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np

from conan_engine.arguments import Floats
from conan_engine.protocol import MAX_SERVED_ROWS
from conan_faces.detector import MIN_SCORE
from conan_faces.faces import Embedded, centres, unit, widths

MIN_TRACKED_SCORE = 0.3
"""A detection from this score to `MIN_SCORE` can continue a track but not start one, as in ByteTrack."""

_CONFIRMING_FACES = 3  # confident detections that make a tentative track a confirmed one
_SPARSE_INTERVAL = 0.25  # seconds between frames above which one detection confirms a track
_MAX_TENTATIVE_FACES = 64  # that are held back for a track until it is confirmed
# A track ends when it has been lost for this many frame intervals, within these bounds in seconds.
_LOST_INTERVALS, _MIN_LOST_SECONDS, _MAX_LOST_SECONDS = 2.5, 1, 60
_MAX_PREDICTION = 0.3  # seconds for which a lost track is assumed to keep its velocity

# The motion gate.
_GATE_RADIUS = 0.7  # face widths around the predicted centre
_GATE_SPEED = 12  # face widths a second by which that radius grows
_MAX_SCALE_CHANGE = 1.8  # the factor by which the width may change at once, and again in each second

# The appearance gate. A face's affinity must reach this share of the track's mean similarity, within these bounds.
_SIMILARITY_SHARE, _MIN_THRESHOLD, _MAX_THRESHOLD = 0.6, 0.3, 0.5
_PRIOR_SIMILARITY = 0.65  # a new track's mean similarity
_DECAY = 0.8  # of the exponential moving averages of a track's appearance and similarity
_INITIAL_FACES = 10  # that make a track's initial appearance
_MIN_INITIAL_SIMILARITY = 0.2  # the cosine that a face must have with it, which stops a drift to another person

# Association. The affinity of a track and a face is their cosine similarity, less a cost for their distance.
_DISTANCE_COST, _MAX_COSTED_DISTANCE = 0.15, 2  # for each face width, up to so many widths
_AMBIGUITY_MARGIN = 0.15  # an association is ambiguous if a competing pair's affinity is within this of it


class _Track:
    def __init__(self, face: Embedded) -> None:
        self.number: int | None = None  # until it is confirmed
        self.unwritten: deque[Embedded] = deque([face], maxlen=_MAX_TENTATIVE_FACES)
        self.length = self.confident = 1
        self.box, self.time = face.faces["box"][0], float(face.faces["time"][0])
        self.velocity: Floats = np.zeros(2, np.float32)  # pixels a second
        self.appearance = self.initial_appearance = unit(face.rows[0])  # a moving average of its unit rows
        self.mean_similarity = _PRIOR_SIMILARITY  # a moving average of each face's cosine with the appearance

    def affinity(self, boxes: Floats, units: Floats, time: float) -> Floats:
        """Returns how well each face would continue this track, or -inf for one that a gate rules out."""
        gap, width = time - self.time, widths(self.box)
        predicted = centres(self.box) + self.velocity * min(gap, _MAX_PREDICTION)
        distances = np.linalg.norm(centres(boxes) - predicted, axis=1) / width
        affinities = units @ unit(self.appearance) - _DISTANCE_COST * np.minimum(distances, _MAX_COSTED_DISTANCE)
        passes_gates = (
            (distances <= _GATE_RADIUS + _GATE_SPEED * gap)
            & (np.abs(np.log(widths(boxes) / width)) <= np.log(_MAX_SCALE_CHANGE) * (1 + gap))
            & (affinities >= np.clip(_SIMILARITY_SHARE * self.mean_similarity, _MIN_THRESHOLD, _MAX_THRESHOLD))
            & (units @ unit(self.initial_appearance) >= _MIN_INITIAL_SIMILARITY)
        )
        return np.where(passes_gates, affinities, -np.inf)

    def add(self, face: Embedded) -> None:
        box, time, row = face.faces["box"][0], float(face.faces["time"][0]), unit(face.rows[0])
        velocity = (centres(box) - centres(self.box)) / max(time - self.time, 1e-3)
        self.velocity = np.asarray(velocity if self.length == 1 else (self.velocity + velocity) / 2)
        self.mean_similarity = _DECAY * self.mean_similarity + (1 - _DECAY) * float(row @ unit(self.appearance))
        self.appearance = _DECAY * self.appearance + row
        if self.length < _INITIAL_FACES:
            self.initial_appearance = self.appearance
        self.box, self.time = box, time
        self.length += 1
        self.confident += int(face.faces["score"][0] >= MIN_SCORE)
        self.unwritten.append(face)


class Tracker:
    """Tracks the faces of one video."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._numbers = count(1)

    def cut(self) -> None:
        """Ends every track."""
        self._tracks.clear()

    def update(self, frame: Embedded, interval: float) -> Iterator[tuple[int, Embedded]]:
        """Takes the faces of the next frame that has any. Yields faces one by one, each with its track's number.

        `interval` is the seconds between the frames around this one. A new track's faces are held back until it is
        confirmed, so a false detection in a frame or two gives no track.
        """
        time = float(frame.faces["time"][0])
        max_gap = min(max(_LOST_INTERVALS * interval, _MIN_LOST_SECONDS), _MAX_LOST_SECONDS)
        confirming = 1 if interval > _SPARSE_INTERVAL else _CONFIRMING_FACES
        tracks = [one for one in self._tracks if time - one.time <= max_gap and one.length < MAX_SERVED_ROWS]
        units, is_confident = unit(frame.rows), frame.faces["score"] >= MIN_SCORE
        affinities = np.reshape([one.affinity(frame.faces["box"], units, time) for one in tracks], (-1, len(units)))
        # Confirmed tracks and confident faces go first, unless they are clearly worse.
        affinities -= 2 * _AMBIGUITY_MARGIN * np.array([one.number is None for one in tracks])[:, None]
        affinities -= 2 * _AMBIGUITY_MARGIN * ~is_confident
        links, ambiguous = _associate(affinities)
        for track, face in links.items():
            tracks[track].add(frame.select(slice(face, face + 1)))
        self._tracks = [track for index, track in enumerate(tracks) if index not in ambiguous]
        for face in np.flatnonzero(is_confident).tolist():
            if face not in links.values():
                self._tracks.append(_Track(frame.select(slice(face, face + 1))))
        for one in self._tracks:
            if one.number is None and one.time == time and one.confident >= confirming:
                one.number = next(self._numbers)
            while one.number is not None and one.unwritten:
                yield one.number, one.unwritten.popleft()


def _associate(affinities: Floats) -> tuple[dict[int, int], set[int]]:
    """Returns the face of each track that clearly has one, and the tracks whose association is ambiguous.

    The best pair of `affinities` [tracks, faces] goes first. An optimal assignment would guess where it is ambiguous.
    """
    affinities, links, ambiguous = affinities.copy(), {}, set[int]()
    while affinities.size and (best := affinities.max()) > -np.inf:
        track, face = map(int, np.unravel_index(affinities.argmax(), affinities.shape))
        tracks = np.flatnonzero(affinities[:, face] > best - _AMBIGUITY_MARGIN)
        faces = np.flatnonzero(affinities[track] > best - _AMBIGUITY_MARGIN)
        if len(tracks) == len(faces) == 1:
            links[track] = face
        else:
            ambiguous.update(tracks.tolist())
        affinities[tracks] = affinities[:, faces] = -np.inf
    return links, ambiguous
