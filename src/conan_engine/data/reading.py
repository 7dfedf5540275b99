"""How to read a data file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from conan_engine.arguments import ROLES
from conan_engine.errors import InputError
from conan_engine.files import PathLike

ROW_COLUMNS = ("template_id", "subject_id", "role", "media_id", "score", "path")
COLUMNS = (*ROW_COLUMNS, "template_1", "template_2", "label")
FLIPS = ("sum", "mean", "first")


@dataclass(frozen=True)
class Reading:
    key: str | None = None  # the embeddings' name, in a file of several arrays
    columns: Mapping[str, str] = field(default_factory=dict)  # from a name in COLUMNS to the file's own
    role: str | None = None  # for templates that have none
    gallery_lists: Sequence[PathLike] = ()  # tables of template_id and subject_id, as IJB's 1:N lists are
    probe_lists: Sequence[PathLike] = ()
    only_listed: bool = False  # leave out the templates that no list names
    flip: str | None = None  # what to make of rows that hold a face's embedding and then its mirror image's
    weight_by_score: bool = False  # read the detector's scores
    scores: PathLike | None = None  # a table with them, if it is another one
    for_two_files: bool = False  # `columns` also describes a second file, so a folder may have no use for it

    def __post_init__(self) -> None:
        for what, given, known in (("role", self.role, ROLES), ("flip", self.flip, FLIPS)):
            if given not in (None, *known):
                raise InputError(f"{what} must be {' or '.join(known)}, not {given!r}")
        if unknown := [name for name in self.columns if name not in COLUMNS]:
            raise InputError(f"no column {unknown[0]!r} is ever read: choose from {', '.join(COLUMNS)}")
