"""The options with which every command reads a data file."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from conan_cli.options.groups import panel
from conan_engine.errors import InputError

if TYPE_CHECKING:
    from conan_engine.data import Dataset, Reading

DATA_HELP = (
    "Embeddings: a .npy, .npz, .pt or .safetensors matrix with its table, a CSV, Parquet or JSON table that holds "
    "them, or a folder of arrays or HDF5 files."
)

_option = panel("Reading data")
_file_option = panel("Reading data", metavar="FILE")


@dataclass(frozen=True)
class DataOptions:
    """The options that say how to read a data file."""

    table: Annotated[Path | None, _file_option("The table, if it isn't in the file or beside it.")] = None
    key: Annotated[
        str | None, _option("The embeddings' name, in a file of several arrays or columns.", metavar="NAME")
    ] = None
    column: Annotated[
        list[str] | None,
        _option("The file's name or position for a column, as in subject_id=person. Repeat it.", metavar="OURS=YOURS"),
    ] = None
    role: Annotated[str | None, _option("For templates that have none.", "--role", metavar="probe|gallery")] = None
    gallery_list: Annotated[
        list[Path] | None, _file_option("A table of gallery templates and their subjects. Repeat it.")
    ] = None
    probe_list: Annotated[list[Path] | None, _file_option("The same for probes.")] = None
    only_listed: Annotated[bool, _option("Leave out templates that no list names.", "--only-listed")] = False
    flip: Annotated[
        str | None, _option("For rows that hold a face's embedding, then its mirror image's.", metavar="sum|mean|first")
    ] = None
    weight_by_score: Annotated[
        bool, _option("Weight the IJB baseline's rows by detector score.", "--weight-by-score")
    ] = False
    scores: Annotated[Path | None, _file_option("Do so with the scores in this table.")] = None

    def load(self, path: Path, *, for_two_files: bool = False, **wanted: Any) -> "Dataset":
        """Calls `load_dataset` with `wanted`. `for_two_files` says that these options describe a second file too."""
        from conan_engine.data import load_dataset

        return load_dataset(path, self.table, replace(self.settings(), for_two_files=for_two_files), **wanted)

    def inputs(self, path: Path) -> list[Path]:
        """Returns every file that `load` may read."""
        from conan_engine.data.loading import input_files

        return input_files(path, self.table, self.settings())

    def given(self) -> list[str]:
        """Returns the names of the options that were given."""
        return [one.name for one in fields(self) if getattr(self, one.name) not in (one.default, [])]

    def for_other(self, table: Path | None) -> "DataOptions":
        """Returns the options for a second file of the same kind, without those that name the first one's files."""
        return replace(self, table=table, gallery_list=None, probe_list=None, only_listed=False, scores=None)

    def settings(self) -> "Reading":
        """Returns these options as the library takes them."""
        from conan_engine.data import Reading

        columns = {}
        for given in self.column or []:
            ours, _, yours = given.partition("=")
            if not yours.strip():
                raise InputError(f"--column takes two names, as in subject_id=person, not {given!r}")
            columns[ours.strip().casefold()] = yours
        return Reading(
            key=self.key,
            columns=columns,
            role=self.role and self.role.casefold(),
            gallery_lists=self.gallery_list or (),
            probe_lists=self.probe_list or (),
            only_listed=self.only_listed,
            flip=self.flip,
            weight_by_score=self.weight_by_score or self.scores is not None,
            scores=self.scores,
        )
