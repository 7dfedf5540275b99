"""Reads the sides of a search, which are `match`'s probes, gallery and strangers, and makes vectors of them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from conan_cli.options.aggregator import AggregatorOptions
from conan_cli.options.data import DataOptions
from conan_cli.options.default_threshold import require_tails, suited_to_gallery
from conan_cli.options.faces import Detection
from conan_cli.options.media import face_models, is_from_embed, origins_of
from conan_cli.output.embedding import embed_with_notes
from conan_cli.output.matches import calibration_notes
from conan_cli.output.stderr import note
from conan_engine.errors import InputError, Setting, TemplateError
from conan_engine.files import temporary_folder

if TYPE_CHECKING:
    from collections.abc import Collection
    from contextlib import ExitStack

    from conan_engine.arguments import Floats
    from conan_engine.data import Dataset
    from conan_engine.matching import Calibration
    from conan_faces import FaceModels
    from conan_faces.origins import Origins


class Input(NamedTuple):
    """A path as the user gave it, and the options for reading it as a data file."""

    path: Path
    reading: DataOptions


@dataclass
class Sides:
    """The inputs and what was made of them, each under its side's name. One input may give two sides."""

    inputs: dict[str, Input]
    media: Collection[Path]  # the inputs that are photos or video
    aggregator: AggregatorOptions
    tracks: bool
    threshold: float | None
    fpir: float | None
    has_report: bool  # which needs the gallery's origins, as the default threshold does
    templates: dict[str, Dataset] = field(default_factory=dict, init=False)
    vectors: dict[str, Dataset] = field(default_factory=dict, init=False)
    origins: dict[str, Origins | None] = field(default_factory=dict, init=False)
    calibration: Calibration | None = field(default=None, init=False)
    damaged: list[str] = field(default_factory=list, init=False)  # each video that lost frames, with the reason

    @property
    def searched(self) -> str:
        """The side that is searched. Tracks that are searched among themselves have no gallery."""
        return "probes" if self.tracks and "gallery" not in self.inputs else "gallery"

    @property
    def has_face_probes(self) -> bool:
        """Whether the probes are photos or video, or come from `embed`. Those get one match, above a threshold."""
        return (
            self.path("probes") in self.media or bool(self.origins["probes"]) or is_from_embed(self.templates["probes"])
        )

    @property
    def needs_default_threshold(self) -> bool:
        """Whether the probes get a threshold although no option sets one."""
        return self.has_face_probes and self.threshold is None and self.fpir is None

    def default_threshold(self) -> float:
        """Returns the model's default threshold for the side that is searched."""
        searched, probes = self.vectors[self.searched], self.vectors["probes"]
        # A file's tails may have been raised for its own gallery, so the probes' are the last choice.
        tails = searched.non_mated_tails or require_tails([probes], self.aggregator, searched.fingerprint)
        tails = suited_to_gallery(tails, self.templates[self.searched], self.origins[self.searched])
        return tails.threshold(len(searched), self.tracks)

    def path(self, side: str) -> Path:
        """Returns the path that a side comes from."""
        return self.inputs.get(side, self.inputs["probes"]).path

    def load(self, detection: Detection, stack: ExitStack) -> None:
        """Reads and aggregates every side. Photos and video are embedded into a folder that lasts as long as `stack`.

        A video may take hours, so the quickest inputs go first, and each is checked in full before the next.
        """
        from conan_engine.matching.top_k import has_face

        self._check_options()
        for side, one in self.inputs.items():
            if one.path not in self.media:
                self._read(side, *one)
        if not self.media:
            return self._aggregate()
        hashes = {str(self.path(side)): part.extractor_hash for side, part in self.templates.items()}
        models = face_models(detection, self.aggregator, hashes)
        self._check_media()
        self._aggregate()
        for side, stored in self.vectors.items():
            is_usable = has_face(stored, side)  # which reads every vector, and refuses a damaged one
            if side == "gallery" and not self.tracks and not is_usable.any():
                raise InputError(f"{self.path(side)}: no gallery template has a usable face")
        if self.needs_default_threshold:
            require_tails(list(self.vectors.values()), self.aggregator, self.aggregator.current_fingerprint())
        folder = stack.enter_context(temporary_folder())
        for side in ("strangers", "gallery", "probes") if self.tracks else ("gallery", "strangers", "probes"):
            if side in self.inputs and self.path(side) in self.media:
                self._embed(side, folder / f"{side}.npy", models, detection.stride)
                self._aggregate()

    def weights(self, part: Dataset) -> Floats:
        """Returns the weights of some of a side's templates."""
        return _pool(part, self.aggregator)[1]

    def _has_both(self, side: str) -> bool:
        """Returns whether this input gives the gallery as well as the probes."""
        return side == "probes" and not self.tracks and "gallery" not in self.inputs

    def _role(self, side: str) -> str:
        """Returns the role of an input's photos."""
        return "gallery" if self._has_both(side) or (side == "gallery" and not self.tracks) else "probe"

    def _check_options(self) -> None:
        """Refuses options for reading data that only photos or video would get."""
        data = [one.reading for one in self.inputs.values() if one.path not in self.media]
        used = {name for reading in data for name in reading.given()} - {"table"}  # each input has its own table
        for side, (path, reading) in self.inputs.items():
            if path in self.media and (unused := [name for name in reading.given() if name not in used]):
                names = [f"{side}_table" if name == "table" and side != "probes" else name for name in unused]
                fault = "it is read as photos or video, so the options for data files don't apply"
                raise InputError(f"{path}: {fault}", *map(Setting, names))

    def _check_media(self) -> None:
        from conan_faces.sources import find_sources

        for side, (path, _) in self.inputs.items():
            if path in self.media:
                found = find_sources(path)  # which refuses a missing one
                if self._has_both(side) and not (found.photos and found.videos):
                    lacks = "videos to search with" if found.photos else "photos to search among"
                    raise InputError(f"{path}: it has no {lacks}: give GALLERY as well", Setting("tracks", True))
                if side == "gallery" and not self.tracks and found.videos and not found.photos:
                    raise InputError(f"{path}: it has no photos to search among", Setting("tracks", True))

    def _embed(self, side: str, data: Path, models: FaceModels, stride: int) -> None:
        role = self._role(side)
        settings = {"role": role, "videos": side == "probes" or role == "probe", "need_faces": role == "gallery"}
        summary = embed_with_notes(self.path(side), data, models, stride=stride, exact_ids=True, **settings)
        self.damaged += [f"{name} ({reason})" for name, status, reason in summary.problems if status == "damaged"]
        self._read(side, data, DataOptions())

    def _read(self, side: str, data: Path, reading: DataOptions) -> None:
        has_both, role = self._has_both(side), self._role(side)
        dataset = reading.load(
            data,
            for_two_files=len(self.inputs) > 1,
            need_roles=False,
            default_role=None if has_both else role,
            media=self.aggregator.by_media,
        )
        if side == "gallery" and self.tracks and not len(dataset.with_role("probe")):
            dataset = _as_probes(dataset, self.path(side))
        needs_origins = side == "probes" or (side == "gallery" and (self.has_report or self.needs_default_threshold))
        origins = origins_of(data, reading) if needs_origins else None
        for name, own in ({"probes": "probe", "gallery": "gallery"} if has_both else {side: role}).items():
            self.templates[name], self.origins[name] = _with_role(dataset, own, self.path(side)), origins
        if (self.tracks or side == "strangers") and (others := len(dataset) - len(self.templates[side])):
            note(f"{self.path(side)}: templates left out, as their role is gallery: {others:,}")

    def _aggregate(self) -> None:
        """Makes vectors of the sides that were just read, and sets the threshold as soon as it can be set."""
        import numpy as np

        from conan_engine.matching.calibration import calibrate_on, choose_strangers

        parts = self.templates | self.vectors
        strangers, searched = parts.get("strangers"), parts.get(self.searched)
        if self.fpir is not None and strangers:  # too few are refused before the long work
            choose_strangers(strangers, searched or strangers.select(np.arange(0)), self.fpir, strangers.lengths > 0)
        named = [(self.path(side), part) for side, part in parts.items()]
        self.vectors = dict(zip(parts, _as_vectors(named, self.aggregator), strict=True))
        if self.aggregator.url and self.vectors:  # the server may get a new version while a later side is embedded
            self.aggregator = replace(self.aggregator, fingerprint=str(next(iter(self.vectors.values())).fingerprint))
        if self.fpir is not None and strangers and searched and not self.calibration:
            self.calibration = calibrate_on(self.vectors["strangers"], self.vectors[self.searched], self.fpir)
            for text in calibration_notes(self.calibration, strangers):
                note(text)


def _as_vectors(parts: list[tuple[Path, Dataset]], aggregator: AggregatorOptions) -> list[Dataset]:
    """Returns each file's templates with one vector each. Embeddings are aggregated, if there is a model or a server.

    The files must be of one extractor, and the model must have the fingerprint of every vectors file. Both are checked
    before any work is done.
    """
    from conan_engine.data.extractor import require_one_extractor
    from conan_engine.evaluation.vectors import require_vectors

    if aggregator.check_extractor:
        require_one_extractor({str(path): part.extractor_hash for path, part in parts})
    if not aggregator.is_given():
        for path, part in parts:
            require_vectors(part, path, Setting("model"), Setting("url"))
        return [part for _, part in parts]

    known = {str(path): part.fingerprint for path, part in parts if part.fingerprint is not None}
    if known:
        _require_fingerprint(known, aggregator.current_fingerprint(), aggregator)
    stored = []
    for path, part in parts:
        if part.fingerprint is None:
            try:
                part = _aggregated(part, aggregator)
            except InputError as error:
                if not isinstance(error, TemplateError) and Setting("check_extractor", False) not in error.settings:
                    raise  # the fault isn't this file's
                raise InputError(f"{path}: {error.message}", *error.settings) from None
            _require_fingerprint(known, part.fingerprint, aggregator)  # a server may have changed its model
            known[f"{path}, aggregated just now,"] = part.fingerprint or 0
        require_vectors(part, path)
        stored.append(part)
    return stored


def _require_fingerprint(known: dict[str, int], found: int | None, aggregator: AggregatorOptions) -> None:
    for name, fingerprint in known.items():
        if fingerprint != found:
            model = aggregator.model or f"the model at {aggregator.url}"
            can_pin = aggregator.url and len(set(known.values())) == 1
            raise InputError(
                f"vectors from different checkpoints can't be compared: {name} has the fingerprint {fingerprint}, "
                f"and {model} has {found}; aggregate every file with one model",
                *([Setting("fingerprint", fingerprint)] if can_pin else []),
            )


def _aggregated(dataset: Dataset, aggregator: AggregatorOptions) -> Dataset:
    """Returns the same templates, each with its vector as its one row."""
    import numpy as np

    from conan_engine.data.scratch import scratch_matrix

    out = scratch_matrix(len(dataset), dataset.dim)
    if is_from_embed(dataset) and not dataset.roles.any() and not dataset.with_faces().lengths.any():
        out[:], fingerprint = 0, aggregator.current_fingerprint()  # such as a video that shows nobody
    else:
        _, _, fingerprint = _pool(dataset, aggregator, out)
    rows = np.arange(len(dataset))
    return replace(
        dataset, matrix=out, row_indices=rows, lengths=np.ones_like(rows), media=None, fingerprint=fingerprint
    )


def _pool(part: Dataset, aggregator: AggregatorOptions, out: Floats | None = None) -> tuple[Floats, Floats, int]:
    """Aggregates templates, and keeps the misses. Only a gallery is pooled by media, so probes need no media ids."""
    by_media = aggregator.by_media and bool(part.roles.any())
    return aggregator.aggregate(part, by_media=by_media, keep_misses=True, out=out)


def _with_role(dataset: Dataset, role: str, path: Path) -> Dataset:
    if not len(indices := dataset.with_role(role)):
        hint = "; to search with photos, run `embed --role probe`" if role == "probe" and is_from_embed(dataset) else ""
        settings = [Setting("tracks", True)] if role == "gallery" else []
        raise InputError(f"{path}: it has no {role} template{hint}", *settings)
    return dataset.select(indices)


def _as_probes(dataset: Dataset, path: Path) -> Dataset:
    """Returns tracks that were labelled as a gallery, with the probe role. A vector's role can't be changed."""
    if dataset.fingerprint is not None:
        raise InputError(f"{path}: its vectors have the gallery role, but --tracks needs probes: give its embeddings")
    return replace(dataset, roles=0 * dataset.roles)
