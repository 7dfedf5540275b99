"""What a run of `embed` found."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    """What became of a file, as the table's `status` column says it."""

    OK = "ok"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"  # a video of which only some frames could be read
    NO_FACE = "no face"
    AMBIGUOUS = "ambiguous"  # a photo in which, or in whose folder, it isn't clear who the person is
    UNLIKE = "unlike"  # a photo in which no face resembles the person's other photos
    SKIPPED = "skipped"  # a file that isn't a photo or a video, or that the settings leave out


class Problem(NamedTuple):
    """A file whose status isn't OK."""

    name: str  # its path within the folder
    status: Status
    reason: str = ""


@dataclass
class Summary:
    """The counts of a run, and the files that need a look."""

    photos: int = 0
    videos: int = 0
    people: int = 0
    tracks: int = 0
    rows: int = 0  # with the misses
    resumed: int = 0  # faces that an interrupted run had embedded
    has_marked_ids: bool = False  # whether an id got an apostrophe, which stops it running as a formula
    missed_people: list[str] = field(default_factory=list)  # those with no photo, or no face from any
    problems: list[Problem] = field(default_factory=list)
