"""Lists the photos and videos under a path, and whose photos they are."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from conan_engine.arguments import Floats
from conan_engine.data.folders import is_users_folder, names_under
from conan_engine.data.ids import canonical, fault_of_id, visible_form
from conan_engine.errors import InputError
from conan_faces.images import is_animated
from conan_faces.suffixes import PHOTO_SUFFIXES, VIDEO_SUFFIXES


class Source(NamedTuple):
    """A photo or a video."""

    path: Path
    name: str  # its path within the folder
    size: int
    modified: int
    landmarks: Floats | None = None  # [5, 2], if a list gave them; NaN if the list says that there is no face
    score: float = float("nan")  # the list's

    @classmethod
    def of(cls, root: Path, name: str) -> "Source":
        """Returns the file of this name. One that is missing is reported later, when it is read."""
        try:
            status = (root / name).stat()
        except OSError:
            return cls(root / name, name, 0, 0)
        return cls(root / name, name, status.st_size, status.st_mtime_ns)

    @property
    def person(self) -> str:
        """The name of its top folder, or without one, its own name without the suffix."""
        folder, separator, _ = self.name.partition("/")
        return canonical(folder if separator else self.path.stem).strip()

    @property
    def key(self) -> str:
        """Changes whenever the result of embedding this file may change."""
        given = None if self.landmarks is None else self.landmarks.tolist()
        return ascii((self.name, self.size, self.modified, given, self.score))


@dataclass
class Sources:
    """The files under a path."""

    photos: list[Source] = field(default_factory=list)  # sorted by person, or in the order of a list of landmarks
    videos: list[Source] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # the names of files of other kinds
    missed_people: list[str] = field(default_factory=list)  # those who were to be enrolled, but have no photo


def find_sources(path: Path) -> Sources:
    """Returns a single file, or the files at any depth of a folder, without hidden ones."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    root, names = (path, names_under(path)) if path.is_dir() else (path.parent, [path.name])
    found = Sources()
    for source in (Source.of(root, name) for name in sorted(names)):
        suffix = source.path.suffix.lower()
        if source.path.exists() and not source.path.is_file():  # reading a pipe or a device may never end
            found.others.append(source.name)
        elif suffix in VIDEO_SUFFIXES or (suffix == ".gif" and is_animated(source.path)):
            found.videos.append(source)
        elif suffix in PHOTO_SUFFIXES:
            found.photos.append(source)
        else:
            found.others.append(source.name)
    found.photos.sort(key=lambda photo: photo.person)
    return found


def people_without_photos(path: Path, found: Sources) -> list[str]:
    """Returns the people whose top folder has no photo.

    A folder with videos is left out, as it may hold a camera's footage and not one person.
    """
    folders = [one.name for one in path.iterdir() if one.is_dir() and is_users_folder(one.name)]
    with_videos = {video.name.partition("/")[0] for video in found.videos}
    people = {canonical(name).strip() for name in folders if name not in with_videos}
    return sorted(people - {photo.person for photo in found.photos})


def check_people(photos: list[Source], path: Path) -> None:
    """Refuses a person's name that the other commands wouldn't take as an id."""
    seen: dict[str, str] = {}
    for person, name in {photo.person: photo.name for photo in photos}.items():
        if fault := fault_of_id(person):
            raise InputError(f"{path}: rename {name.partition('/')[0]!r}: as an id, it {fault.partition(': ')[0]}")
        if (other := seen.setdefault(visible_form(person), person)) != person:
            raise InputError(f"{path}: rename {person!a} or {other!a}, as these two ids differ but look alike")
