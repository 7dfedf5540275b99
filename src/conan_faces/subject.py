"""Decides who a folder of photos is of, and which face in each photo is that person's own.

The faces are clustered into identities, and one identity must clearly lead every other. Where none does, no face is
taken, because a miss is reported, and a wrong face in a template silently gives its owner someone else's name.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage

from conan_engine.arguments import Floats, Integers
from conan_faces.faces import Embedded, Records, unit
from conan_faces.summary import Status

# An evenly spaced sample of the photos is clustered, as the memory grows with the square of the number of faces.
_SAMPLED_PHOTOS, _SAMPLED_FACES = 32, 2048
_PROMINENCE_LEAD, _SUPPORT_LEAD = 2, 1.5  # the ratios from which one face or identity clearly leads another
_COPY_COSINE = 0.95  # from this, two faces are copies of one picture
# A face is the person's from this mean cosine to their other faces. Each doubling of the faces that could match by
# chance adds to it, up to a limit.
_MIN_COSINE, _COSINE_PER_DOUBLING, _MAX_ADDED_COSINE = 0.25, 0.03, 0.12
_SURE_COSINE = 0.45  # below this, a relative in the same photo could be more like the person
_COSINE_MARGIN = 0.1  # two faces within this are equally like the person


class Choice(NamedTuple):
    """The index of the face that was taken from a photo, if any."""

    face: int | None
    status: Status
    is_doubtful: bool = False  # whether a thorough search of the photo could change a choice


def main_faces(faces: Records) -> NDArray[np.bool_]:
    """Returns which of a photo's faces are not clearly less prominent than another."""
    return np.asarray(_PROMINENCE_LEAD * faces["prominence"] > faces["prominence"].max(initial=0))


def choose_faces(photos: Sequence[Embedded]) -> list[Choice]:
    """Returns a choice for each of a person's photos. A face that wasn't embedded has a row of zeros."""
    with_faces = [index for index, photo in enumerate(photos) if len(photo.faces)]
    choices = [Choice(None, Status.NO_FACE)] * len(photos)
    if not with_faces:
        return choices
    faces = sum(len(photo.faces) for photo in photos)
    sample = with_faces[:: ceil(max(len(with_faces) / _SAMPLED_PHOTOS, faces / _SAMPLED_FACES))]
    own = dict(zip(sample, _leading_identity([photos[index] for index in sample]), strict=True))
    known = {index: unit(photos[index].rows[face]) for index, face in own.items() if face is not None}
    total = sum(known.values())
    for index in with_faces:
        if not known:
            choices[index] = Choice(None, Status.AMBIGUOUS, index in own)
        elif others := len(known) - (index in known):
            choices[index] = _most_like(photos[index], np.asarray(total - known.get(index, 0)) / others)
        else:
            choices[index] = Choice(own[index], Status.OK)
    # Unless the person is the one main face in every photo, someone who stands further back may have a better claim.
    if any(choices[index].face is None or _is_embedded(photos[index]).sum() > 1 for index in sample):
        for index in sample:
            if not _is_embedded(photos[index]).all():
                choices[index] = choices[index]._replace(is_doubtful=True)
    return choices


def _leading_identity(photos: list[Embedded]) -> list[int | None]:
    """Returns each photo's face of the identity that is in at least half of the photos and leads every other.

    An identity's *support* in a photo is its face's share of the prominence there. Two identities are compared by
    their support in the photos that show only one of them, as a companion is seldom there without the person. If they
    are always together, the more prominent one leads.
    """
    counts = np.array([len(photo.faces) for photo in photos])
    photo_of, units = np.repeat(np.arange(len(photos)), counts), unit(np.concatenate([one.rows for one in photos]))
    cosines = np.nan_to_num(units @ units.T)
    identities = _cluster(cosines, photo_of, counts[photo_of])
    shares = np.concatenate([photo.faces["prominence"] / photo.faces["prominence"].sum() for photo in photos])
    support = np.zeros((identities.max() + 1, len(photos)))
    support[identities, photo_of] = shares / np.maximum((cosines >= _COPY_COSINE).sum(1), 1)
    is_in = (support > 0).astype(float)
    apart, together = support @ (1 - is_in).T, support @ is_in.T  # [identity, other identity]
    leads = np.where(apart + apart.T > 0, apart >= _SUPPORT_LEAD * apart.T, together >= _PROMINENCE_LEAD * together.T)
    np.fill_diagonal(leads, True)
    leads_all = leads.all(1) & (2 * is_in.sum(1) >= len(photos))
    is_own = np.split(leads_all[identities] & units.any(1), np.cumsum(counts[:-1]))
    return [int(one.argmax()) if one.any() else None for one in is_own]


def _cluster(cosines: Floats, photo_of: Integers, faces_in_photo: Integers) -> Integers:
    """Returns each face's identity, from 0, by average linkage. Two faces in one photo never share one."""
    if photo_of[-1] == 0:
        return np.arange(len(photo_of))
    first, second = np.triu_indices(len(cosines), 1)
    distances = 2 - cosines[first, second] + _min_cosine(faces_in_photo[first] * faces_in_photo[second])
    distances[photo_of[first] == photo_of[second]] = 1e6
    return np.asarray(fcluster(linkage(distances, "average"), 2, "distance") - 1)


def _most_like(photo: Embedded, mean: Floats) -> Choice:
    """Chooses by the cosine to the `mean` of the person's other unit rows, and among equals by prominence."""
    cosines = np.nan_to_num(unit(photo.rows) @ mean)
    if cosines.max() < _min_cosine(len(cosines)):
        return Choice(None, Status.UNLIKE, True)
    best = np.flatnonzero(cosines >= cosines.max() - _COSINE_MARGIN)
    if len(best := best[main_faces(photo.faces[best])]) > 1:
        return Choice(None, Status.AMBIGUOUS)
    return Choice(int(best[0]), Status.OK, cosines.max() < _SURE_COSINE and not _is_embedded(photo).all())


def _is_embedded(photo: Embedded) -> NDArray[np.bool_]:
    return np.asarray(photo.rows.any(1))


def _min_cosine(pairs: Integers | int) -> Floats:
    """Returns the cosine from which two faces are one person's, if this many pairs could match by chance."""
    return np.asarray(_MIN_COSINE + np.minimum(_COSINE_PER_DOUBLING * np.log2(pairs), _MAX_ADDED_COSINE))
