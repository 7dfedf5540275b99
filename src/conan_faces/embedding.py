"""`embed`, which turns a folder of photos and videos into a data file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from conan_engine import __version__
from conan_engine.arguments import ROLES
from conan_engine.errors import InputError, Setting
from conan_engine.files import PathLike, check_writable
from conan_faces import simulation
from conan_faces.frames import Video
from conan_faces.landmarks import read_landmarks
from conan_faces.models import FaceModels
from conan_faces.photos import Photo, PhotoEmbedder
from conan_faces.sources import Source, Sources, check_people, find_sources, people_without_photos
from conan_faces.summary import Problem, Status, Summary
from conan_faces.table import DataWriter, Label, check_data_name, write_data
from conan_faces.video import track_faces
from conan_faces.workers import Workers, start_workers

Progress = Callable[[float], object]
"""Is told the share of the work that is done."""


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `embed`."""

    role: str = "gallery"  # of the photos' templates
    landmarks: PathLike | None = None  # a table to use instead of the detector
    aligned: bool = False  # whether the photos are aligned crops
    videos: bool = True  # whether to read the videos in a folder
    need_faces: bool = True  # whether to fail if the files can be read, but give no face
    stride: int = 1  # use every Nth frame
    simulate_range: bool = False
    tracks_per_person: int = 4
    seed: int = 0
    exact_ids: bool = False  # put no apostrophe before an id that a spreadsheet would run as a formula

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise InputError(f"the role must be probe or gallery, not {self.role!r}", Setting("role"))
        for name, least in (("stride", 1), ("tracks_per_person", 1), ("seed", 0)):
            if type(number := getattr(self, name)) is not int or number < least:
                raise InputError(f"it must be a whole number of at least {least}, not {number!r}", Setting(name))
        if self.aligned and self.landmarks:
            raise InputError("aligned crops need no landmarks", Setting("aligned", True), Setting("landmarks"))
        if self.simulate_range and self.role != Settings.role:
            raise InputError("a simulation gives both roles", Setting("simulate_range", True), Setting("role"))


def embed(
    path: PathLike, output: PathLike, models: FaceModels, progress: Progress | None = None, **settings: object
) -> Summary:
    """Writes the faces of a photo, a video or a folder of them to the matrix `output` and a table beside it.

    Each person's photos become a template, and so does each track in a video. After an interruption, the same call
    goes on from where it stopped. The keywords are the fields of `Settings`.
    """
    path, output, chosen = Path(path), Path(output), Settings(**settings)  # type: ignore[arg-type]
    check_data_name(output)
    check_writable(output)
    sources = _sources(path, chosen)
    if sources.videos or not (chosen.aligned or chosen.landmarks):
        _ = models.detector  # refuses a pack that has none, before any work
    recogniser, journal = models.recogniser, output.with_name(f"{output.name}.resume")
    key = ascii((__version__, str(path.resolve()), models.key, chosen.aligned))
    with (
        start_workers(journal, key, recogniser.dim) as workers,
        write_data(output, recogniser.dim, recogniser.file.hash, chosen.exact_ids) as writer,
    ):
        summary = _Run(sources, chosen, models, workers, writer, progress or (lambda share: None)).write_all()
        was_searched = any(one.status in (Status.NO_FACE, Status.AMBIGUOUS) for one in summary.problems)
        if not writer.faces and (chosen.need_faces or not was_searched):
            name, status, reason = next(one for one in summary.problems if one.status != Status.SKIPPED)
            raise InputError(f"{path}: no usable face was found in it ({name}: {reason or status})")
    return summary


def _sources(path: Path, settings: Settings) -> Sources:
    """Returns the files to embed. All the others are in `others`."""
    found = find_sources(path)
    used = Sources(found.photos, found.videos if settings.videos else [])
    if settings.landmarks:
        used.photos = read_landmarks(Path(settings.landmarks), path if path.is_dir() else path.parent)
    if settings.landmarks or settings.aligned or settings.simulate_range:
        used.videos = []
    if not used.photos and not used.videos:
        raise InputError(f"{path}: it has no photos" + ("" if found.videos else " or videos"))
    names = {source.name for source in used.photos + used.videos}
    used.others = found.others + [one.name for one in found.photos + found.videos if one.name not in names]
    check_people(used.photos, path)
    if used.photos and settings.role == "gallery" and path.is_dir():
        used.missed_people = people_without_photos(path, found)
    if settings.simulate_range:
        used.photos = simulation.choose_photos(used.photos, settings.tracks_per_person)
    return used


class _Run:
    def __init__(
        self,
        sources: Sources,
        settings: Settings,
        models: FaceModels,
        workers: Workers,
        writer: DataWriter,
        progress: Progress,
    ) -> None:
        self._sources, self._settings, self._models = sources, settings, models
        self._workers, self._writer, self._progress = workers, writer, progress
        self._summary = Summary(len(sources.photos), len(sources.videos), len({one.person for one in sources.photos}))
        self._summary.problems += [Problem(name, Status.SKIPPED) for name in sources.others]
        self._done, self._total = 0, sum(one.size for one in sources.photos + sources.videos) or 1  # bytes

    def write_all(self) -> Summary:
        settings, people = self._settings, self._people()
        if settings.simulate_range:
            recipe = simulation.Simulation(self._models.recogniser, settings.tracks_per_person, settings.seed)
            for label, found in recipe.templates(people, self._workers):
                self._summary.tracks += label.role == "probe"
                self._writer.add(label, found)
        else:
            for photo in chain.from_iterable(people):
                self._write_photo(photo)
        for source in self._sources.videos:
            self._write_video(source)
        self._summary.rows, self._summary.resumed = self._writer.rows, self._workers.resumed
        self._summary.has_marked_ids = self._writer.has_marked_ids
        return self._summary

    def _people(self) -> Iterator[list[Photo]]:
        embedder = PhotoEmbedder(self._models, self._workers, self._settings.role, self._settings.aligned)
        missed = dict.fromkeys(source.person for source in self._sources.photos)
        for photos in embedder.by_person(self._sources.photos):
            for source, found, status, reason, others in photos:
                if status != Status.OK:
                    self._summary.problems.append(Problem(source.name, status, reason))
                if len(found.faces) or others:
                    missed.pop(source.person, None)
                self._done += source.size
            yield photos
            self._progress(self._done / self._total)
        self._summary.missed_people = [*missed, *self._sources.missed_people]

    def _write_photo(self, photo: Photo) -> None:
        source = photo.source
        label = Label(source.person, source.person, self._settings.role, source.name, source, photo.status)
        if len(photo.found.faces) or not photo.others:
            self._writer.add(label, photo.found)
        for number, face in enumerate(photo.others, 1):
            self._writer.add(label._replace(template_id=f"{source.name}#{number}", subject_id=""), face)

    def _write_video(self, source: Source) -> None:
        def progress() -> None:
            self._progress((self._done + video.position) / self._total)

        tracks, problem = 0, None
        try:
            video = Video(source.path)
        except InputError as error:
            problem = Problem(source.name, Status.UNREADABLE, error.message)
        else:
            faces = track_faces(video, source.key, self._settings.stride, self._models, self._workers, progress)
            for number, face in faces:
                self._writer.add(Label(f"{source.name}#{number}", "", "probe", source.name, source), face)
                tracks = max(tracks, number)
            if video.fault:
                problem = Problem(source.name, Status.DAMAGED if video.count else Status.UNREADABLE, video.fault)
        if not tracks:
            problem = problem or Problem(source.name, Status.NO_FACE, "no face stays long enough for a track")
            self._writer.add(Label(source.name, "", "probe", source.name, source, problem.status))
        self._summary.problems += [problem] if problem else []
        self._summary.tracks += tracks
        self._done += source.size
