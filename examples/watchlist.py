"""A watchlist on Qdrant: enrols people, names live tracks or answers "unknown", removes people, upgrades the model.

Each checkpoint has a collection of its own, named after its fingerprint, and an alias points to the one in use. A point
holds a person's vector, and the embeddings from which another checkpoint can compute it again. The threshold and
the extractor's hash are in the collection's metadata. Any number of processes may identify, but only one at a time may
write.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from qdrant_client import QdrantClient, models

from conan_engine import Client, Engine
from conan_engine.config import Config
from conan_engine.data import Dataset
from conan_engine.data.extractor import require_extractor
from conan_engine.matching import calibrate, search
from conan_engine.protocol import Limits

ALIAS = "watchlist"
FPIR = 0.01  # the share of strangers' tracks that may be given a name at some moment
WINDOW = 32  # an answer rests on this many of the latest frames
STEP = 8  # frames between two answers
BATCH = 32  # people in one request to Qdrant

Rows = NDArray[np.floating[Any]]
"""[N, D]: the embeddings of a person's photos, or of a track's frames."""


class Track(NamedTuple):
    subject: str
    rows: Rows


class WatchlistError(Exception):
    """Nobody is enrolled yet, the watchlist belongs to another checkpoint, or the data is of no use to it."""


class Watchlist:
    """The people in a Qdrant store. `model` runs in this process, or is a client of a Triton server."""

    def __init__(self, store: QdrantClient, model: Engine | Client) -> None:
        self.store, self.model = store, model

    def enrol(self, people: Mapping[str, Rows], strangers: Sequence[Track]) -> float:
        """Adds or replaces people, each with the rows of all their photos. Returns the new threshold."""
        if not people:
            raise WatchlistError("there is nobody to enrol")
        result = self.model.aggregate(list(people.values()), role="gallery")
        if self._in_use() is None:
            collection = self._create(result.fingerprint, result.vectors.shape[1], self._training_rows().extractor_hash)
        else:
            collection = self._require_in_use(result.fingerprint)
        # A larger gallery admits more strangers, so the threshold rises before the people are added.
        gallery = self._vectors(collection) | dict(zip(people, result.vectors, strict=True))
        threshold = self._set_threshold(collection, gallery, strangers)
        self._use(collection)
        self._upsert(collection, people, result.vectors)
        return threshold

    def identify(self, frames: Iterable[Rows]) -> Iterator[str | None]:
        """Takes a track's embeddings [D] as they arrive, and yields a subject for each window, or None for unknown."""
        for window in windows(frames):
            result = self.model.aggregate([window], role="probe")
            collection = self._require_in_use(result.fingerprint)
            threshold = (self.store.get_collection(collection).config.metadata or {})["threshold"]
            found = self.store.query_points(
                collection, result.vectors[0].tolist(), limit=1, score_threshold=threshold, with_payload=["subject"]
            )
            yield _payload(found.points[0])["subject"] if found.points else None

    def upgrade(self, strangers: Sequence[Track]) -> float:
        """Moves the watchlist to this model, and returns the new threshold.

        The old collection stays in use until the new one is complete, so after an interruption, run this again.
        """
        if (old := self._in_use()) is None:
            raise WatchlistError("nobody is enrolled yet")
        empty = self.model.aggregate([], role="gallery")
        if (new := _collection_of(empty.fingerprint)) != old:
            extractor_hash = self._require_same_extractor(old)
            self._create(empty.fingerprint, empty.vectors.shape[1], extractor_hash)
            for points in self._scroll(old, with_payload=True):
                people = _people(points)
                result = self.model.aggregate(list(people.values()), role="gallery")
                _require_fingerprint(new, result.fingerprint)
                self._upsert(new, people, result.vectors)
        threshold = self._set_threshold(new, self._vectors(new), strangers)
        self._use(new)
        for collection in _collections(self.store) - {new}:
            self.store.delete_collection(collection)
        return threshold

    def _training_rows(self) -> Config | Limits:
        """Returns what the model knows of its training rows, such as their `dim` and `extractor_hash`."""
        return self.model.config if isinstance(self.model, Engine) else self.model.limits

    def _require_same_extractor(self, collection: str) -> str | None:
        """Refuses a model of another extractor than a collection's embeddings. Returns that extractor's hash."""
        model, stored = self._training_rows(), (self.store.get_collection(collection).config.metadata or {}).get("hash")
        if people := _people(next(self._scroll(collection, with_payload=True))):
            rows, lengths = np.concatenate(list(people.values())), np.array([len(one) for one in people.values()])
            if rows.shape[1] != model.dim:
                raise WatchlistError(f"the stored embeddings have dimension {rows.shape[1]}, and the model {model.dim}")
            ids, as_gallery = np.array(list(people)), np.ones(len(people), np.int32)
            sample = Dataset(rows, np.arange(len(rows)), lengths, ids, as_gallery, extractor_hash=stored or None)
            require_extractor(sample, model, "the stored embeddings")
            return model.extractor_hash or stored
        return model.extractor_hash

    def _set_threshold(self, collection: str, gallery: Mapping[str, Any], strangers: Sequence[Track]) -> float:
        threshold = self._calibrate(collection, gallery, strangers) if gallery else 1.0
        self.store.update_collection(collection, metadata={"threshold": threshold})
        return threshold

    def _calibrate(self, collection: str, gallery: Mapping[str, Any], strangers: Sequence[Track]) -> float:
        """Calibrates on each stranger's best window, as every window of a track is one more chance of a false match."""
        by_track = [list(windows(track.rows)) for track in strangers]
        result = self.model.aggregate([window for track in by_track for window in track], role="probe")
        _require_fingerprint(collection, result.fingerprint)
        vectors = np.array(list(gallery.values()))
        scores = search(result.vectors, vectors, k=1).scores[:, 0]
        ends = np.cumsum([len(track) for track in by_track], dtype=int)
        best = [indices[scores[indices].argmax()] for indices in np.split(np.arange(len(scores)), ends)[:-1]]
        subjects = [track.subject for track in strangers]
        return calibrate(
            result.vectors[best], vectors, fpir=FPIR, subjects=subjects, gallery_subjects=gallery.keys()
        ).threshold

    def _in_use(self) -> str | None:
        return next((one.collection_name for one in self.store.get_aliases().aliases if one.alias_name == ALIAS), None)

    def _require_in_use(self, fingerprint: int) -> str:
        """Returns the collection in use, which must be that of this fingerprint."""
        if (collection := self._in_use()) is None:
            raise WatchlistError("nobody is enrolled yet")
        _require_fingerprint(collection, fingerprint)
        return collection

    def _use(self, collection: str) -> None:
        """Points the alias at the collection, in one atomic step."""
        alias = models.CreateAlias(collection_name=collection, alias_name=ALIAS)
        delete = models.DeleteAliasOperation(delete_alias=models.DeleteAlias(alias_name=ALIAS))
        create = models.CreateAliasOperation(create_alias=alias)
        self.store.update_collection_aliases([delete, create] if self._in_use() else [create])

    def _create(self, fingerprint: int, dim: int, extractor_hash: str | None) -> str:
        """Returns a new, empty collection, in place of any that an interrupted run left."""
        self.store.delete_collection(collection := _collection_of(fingerprint))
        vectors = models.VectorParams(size=dim, distance=models.Distance.COSINE)
        self.store.create_collection(collection, vectors, metadata={"hash": extractor_hash or ""})
        return collection

    def _upsert(self, collection: str, people: Mapping[str, Rows], vectors: Rows) -> None:
        points = (
            models.PointStruct(
                id=_point_id(subject), vector=vector.tolist(), payload={"subject": subject, "rows": rows.tolist()}
            )
            for (subject, rows), vector in zip(people.items(), vectors, strict=True)
        )
        while batch := list(islice(points, BATCH)):
            self.store.upsert(collection, batch)

    def _vectors(self, collection: str) -> dict[str, Any]:
        pages = self._scroll(collection, with_payload=["subject"], with_vectors=True)
        return {_payload(point)["subject"]: np.array(point.vector, np.float32) for page in pages for point in page}

    def _scroll(self, collection: str, **wanted: Any) -> Iterator[list[models.Record]]:
        points, offset = self.store.scroll(collection, limit=BATCH, **wanted)
        yield points
        while offset is not None:
            points, offset = self.store.scroll(collection, limit=BATCH, offset=offset, **wanted)
            yield points


def remove(store: QdrantClient, subject: str) -> bool:
    """Deletes a person, also from what an interrupted upgrade left. Returns whether they were there.

    The threshold stays, as a smaller gallery admits no more strangers.
    """
    holding = [collection for collection in _collections(store) if store.retrieve(collection, [_point_id(subject)])]
    for collection in holding:
        store.delete(collection, [_point_id(subject)])
    return bool(holding)


def windows(frames: Iterable[Rows]) -> Iterator[Rows]:
    """Yields the latest WINDOW frames after every STEP frames, and when the track ends."""
    latest, stream = deque[Rows](maxlen=WINDOW), iter(frames)
    while arrived := list(islice(stream, STEP)):
        latest.extend(arrived)
        yield np.stack(latest)


def _collection_of(fingerprint: int) -> str:
    return f"{ALIAS}-{fingerprint}"


def _collections(store: QdrantClient) -> set[str]:
    """Returns the watchlist's collections. The store may have others."""
    names = [one.name for one in store.get_collections().collections]
    return {name for name in names if name.startswith(f"{ALIAS}-") and name.removeprefix(f"{ALIAS}-").isdecimal()}


def _require_fingerprint(collection: str, fingerprint: int) -> None:
    if collection != _collection_of(fingerprint):
        advice = "use the model that it was made with, or upgrade first"
        raise WatchlistError(f"the model's fingerprint, {fingerprint}, isn't that of {collection}: {advice}")


def _point_id(subject: str) -> str:
    """Returns a UUID for the subject, as Qdrant takes no other text as an id."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, subject))


def _people(points: Iterable[models.Record]) -> dict[str, Rows]:
    return {_payload(one)["subject"]: np.array(_payload(one)["rows"], np.float32) for one in points}


def _payload(point: models.Record | models.ScoredPoint) -> dict[str, Any]:
    return point.payload or {}
